"""Layer, RMS and group normalisation with their gradients, beside Keras's layers and PyTorch.

With the argument "memory", it measures a training step's peak instead.
"""

import math
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common.steps import layer_step, peak_growth
from benchmarks.common.table import Table, check_agreement, chosen
from benchmarks.common.timing import THREADS, Runner

EPSILON = 1e-3
RIVALS = ("Keras", "Keras XLA", "ours XLA", "PyTorch", "torch.compile", "ReLU")


class Case(NamedTuple):
    kind: str  # "Layer", "RMS" or "Group"
    shape: tuple[int, ...]
    dtype: str
    groups: int | None = None
    axis: int = -1

    def __str__(self) -> str:
        name = f"{self.kind.lower()}, {self.dtype}, {' x '.join(map(str, self.shape))}"
        if self.groups is None:
            return name
        layout = "last" if self.axis == -1 else "first"
        return f"{name}, channels {layout}, {self.shape[self.axis] // self.groups} to a group"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * tf.as_dtype(self.dtype).size


def cases() -> Iterator[Case]:
    for dtype, factor in (("float32", 1), ("bfloat16", 2)):
        for kind in ("Layer", "RMS"):
            for rows, length in [(20_000, 64), (45_000, 100), (6000, 384), (7000, 1024)]:
                yield Case(kind, (rows * factor, length), dtype)
        images = [(16, 32, 64, 32), (12, 56, 128, 4), (24, 14, 512, 32), (6, 120, 80, 80)]
        for samples, side, channels, groups in images:
            yield Case("Group", (samples * factor, side, side, channels), dtype, groups)
            yield Case("Group", (samples * factor, channels, side, side), dtype, groups, axis=1)


def layer_of(module: Any, case: Case) -> keras.Layer:
    options = {} if case.groups is None else {"groups": case.groups}
    policy = "float32" if case.dtype == "float32" else f"mixed_{case.dtype}"
    layer_class = getattr(module, f"{case.kind}Normalization")
    layer = layer_class(axis=case.axis, epsilon=EPSILON, dtype=policy, **options)
    layer.build(case.shape)
    return layer


def torch_runners(case: Case, x: np.ndarray, dy: np.ndarray) -> dict[str, Runner]:
    import torch  # after `table`, which sets how its threads wait

    torch.set_num_threads(THREADS)
    torch.compiler.reset()  # or it would run out of recompilations, and run eagerly
    functional, dtype = torch.nn.functional, getattr(torch, case.dtype)
    channels = case.shape[case.axis]
    x_tensor, dy_tensor = (torch.tensor(array).to(dtype) for array in (x, dy))
    # Its fused RMS norm takes a weight only in the type of x.
    weight_dtype = dtype if case.kind == "RMS" else torch.float32
    inputs = [x_tensor, torch.ones(channels, dtype=weight_dtype)]
    if case.kind != "RMS":
        inputs.append(torch.zeros(channels))
    for tensor in inputs:
        tensor.requires_grad_()

    def normalize(x: Any, *weights: Any) -> Any:
        if case.kind == "Layer":
            return functional.layer_norm(x, [channels], *weights, EPSILON)
        if case.kind == "RMS":
            return functional.rms_norm(x, [channels], *weights, EPSILON)
        # These are views, by which it finds its kernel for channels that come last.
        y = functional.group_norm(x.movedim(case.axis, 1), case.groups, *weights, EPSILON)
        return y.movedim(1, case.axis)

    def step(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(*inputs), inputs, dy_tensor)[0]

    compiled = torch.compile(normalize, dynamic=False, fullgraph=True)
    return {"PyTorch": partial(step, normalize), "torch.compile": partial(step, compiled)}


def time_case(table: Table, case: Case) -> None:
    arrays = np.random.default_rng(0).standard_normal((2, *case.shape), np.float32)
    x, dy = (tf.cast(array, case.dtype) for array in arrays)
    ours, theirs = layer_of(tf_normops.layers, case), layer_of(keras.layers, case)
    runners = {
        "ours": layer_step(ours, x, dy),
        "Keras": layer_step(theirs, x, dy),
        "Keras XLA": layer_step(theirs, x, dy, jit_compile=True),
        "ours XLA": layer_step(ours, x, dy, jit_compile=True),
        **torch_runners(case, *arrays),
    }
    check_agreement(runners, 1e-4 if case.dtype == "float32" else 2e-2)
    runners["ReLU"] = layer_step(tf.nn.relu, *(tf.random.normal([case.bytes // 4]) for _ in "xy"))
    table.add(f"{case}, {case.bytes / 2**20:.0f} MiB", runners, rounds=5)


def report_memory(case: Case, depth: int = 8) -> None:
    x = tf.random.normal(case.shape)
    peaks = []
    for module in (tf_normops.layers, keras.layers):
        stack = keras.Sequential([layer_of(module, case) for _ in range(depth)])
        stack.build(case.shape)
        peaks.append(peak_growth(layer_step(stack, x, x))[0] / case.bytes)
    print(
        f"{depth} of {case}: ours peaks at {peaks[0]:.1f} inputs, and Keras's at {peaks[1]:.1f}",
        flush=True,
    )


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        stacked = [
            Case("Layer", (6000, 384), "float32"),
            Case("RMS", (6000, 384), "float32"),
            Case("Group", (12, 56, 56, 64), "float32", groups=32),
        ]
        # Each gets a new process, since memory that an earlier case has freed would hide its own.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.map(report_memory, stacked, chunksize=1)
        return
    table = Table("Normalisation and its gradients", *RIVALS)
    for case in filter(lambda case: chosen(str(case)), cases()):
        time_case(table, case)


if __name__ == "__main__":
    main()
