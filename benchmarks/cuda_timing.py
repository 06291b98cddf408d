"""Runs the CUDA back end on PyTorch's tensors, and times it."""

import statistics
import time
from collections.abc import Callable

import torch
from binding import Library

ROUNDS = 5


def device_of(library: Library) -> str:
    return "cuda" if library.emulator is None else "cpu"


def launcher(library: Library, name: str, fields: dict[str, object]) -> Callable[[], None]:
    """A function that queues one op. Tensors among the fields stand for their memory."""
    # It holds on to the tensors, and to the scratch of each size.
    held: dict[object, torch.Tensor] = {k: v for k, v in fields.items() if torch.is_tensor(v)}

    def allocate(size: int) -> int:
        if size not in held:
            held[size] = torch.empty(size, dtype=torch.uint8, device=device_of(library))
        return held[size].data_ptr()

    return library.launcher(name, fields | {k: v.data_ptr() for k, v in held.items()}, allocate)


def milliseconds(rivals: list[Callable[[], object]], device: str) -> list[float]:
    """The median call of each, over rounds in which each queues about 10 ms of calls."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    def batch(run: Callable[[], object], calls: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        finish()
        return (time.perf_counter() - start) * 1e3 / calls

    for run in rivals:
        run()  # it may compile
    batches = [(run, max(1, round(10 / batch(run, 1)))) for run in rivals]
    rounds = [[batch(*turn) for turn in batches] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
