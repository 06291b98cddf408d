"""tf_normops, and a threaded copy as the measure of what memory allows."""

from collections.abc import Callable

import tensorflow as tf

import tf_normops
from benchmarks.cases import DISTANCE, Case
from benchmarks.rivals.stock import in_each_mode, step, tensors
from benchmarks.rivals.stock import to_numpy as to_numpy
from benchmarks.timing import Runner


def function(case: Case) -> Callable[..., tf.Tensor]:
    public = getattr(tf_normops, case.op)
    return public if case.op == DISTANCE else lambda *inputs: public(*inputs, case.axis)


def copy(x: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.Snapshot(input=x)


def formulations(case: Case, backward: bool) -> dict[str, list[Runner]]:
    arguments = tensors(case)
    columns = in_each_mode(step(function(case), backward), arguments, "ours")
    return columns | {"copy": [lambda: [copy(arguments[1])]]}
