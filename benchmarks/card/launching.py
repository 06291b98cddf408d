"""Runs the CUDA back end on PyTorch's tensors, and times it."""

import time
from collections.abc import Callable
from functools import partial

import torch
from binding import Library

from benchmarks.common.timing import Runner, take_turns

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


def milliseconds(rivals: list[Runner], device: str) -> list[float]:
    """The median call of each, over rounds in which each queues about 10 ms of calls."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    def batch(run: Runner, calls: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        finish()
        return (time.perf_counter() - start) / calls

    for run in rivals:
        run()  # it may compile
    turns = {
        str(i): partial(batch, run, max(1, round(0.01 / batch(run, 1))))
        for i, run in enumerate(rivals)
    }
    return [timing.median * 1e3 for timing in take_turns(turns, ROUNDS).values()]
