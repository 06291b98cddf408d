"""tf_normops, and two controls that show what memory and TensorFlow allow."""

from collections.abc import Callable

import tensorflow as tf

import tf_normops
from benchmarks.common.cases import DISTANCE, Case
from benchmarks.common.rivals.stock import in_each_mode, step, tensors
from benchmarks.common.rivals.stock import to_numpy as to_numpy
from benchmarks.common.timing import Runner


def function(case: Case) -> Callable[..., tf.Tensor]:
    public = getattr(tf_normops, case.op)
    return public if case.op == DISTANCE else lambda *inputs: public(*inputs, case.axis)


def copy(x: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.Snapshot(input=x)


def relu(case: Case, backward: bool) -> list[Runner]:
    """An op and a gradient op that move a normalisation's bytes, and do next to nothing to them."""
    arguments = [tf.random.normal([case.bytes // 4]) for _ in range(2)]
    return in_each_mode(step(tf.nn.relu, backward), arguments, "ReLU")["ReLU graph"]


def formulations(case: Case, backward: bool) -> dict[str, list[Runner]]:
    arguments = tensors(case)
    columns = in_each_mode(step(function(case), backward), arguments, "ours")
    return columns | {"copy": [lambda: [copy(arguments[1])]], "ReLU": relu(case, backward)}
