"""Stock TensorFlow: the line that a user would write, in the input's own dtype."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from benchmarks.common.cases import CROSS_CHANNEL_NORM, L2_NORMALIZE, Case
from benchmarks.common.timing import Runner

tf.get_logger().setLevel("ERROR")  # every case is a new trace, which TensorFlow would warn of


def to_numpy(tensor: tf.Tensor) -> np.ndarray:
    return tensor.numpy()


def tensors(case: Case) -> list[tf.Tensor]:
    return [tf.cast(values, dtype) for values, dtype in case.arguments()]


def step(function: Callable[..., tf.Tensor], backward: bool) -> Callable[..., list[tf.Tensor]]:
    def run(output_gradient: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        if not backward:
            return [function(*inputs)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        return [output, *tape.gradient(output, inputs, output_gradient)]

    return run


def in_each_mode(
    run: Callable[..., object], arguments: list[tf.Tensor], prefix: str
) -> dict[str, list[Runner]]:
    modes = {"eager": run, "graph": tf.function(run), "XLA": tf.function(run, jit_compile=True)}
    return {f"{prefix} {mode}": [partial(call, *arguments)] for mode, call in modes.items()}


def formula(case: Case) -> Callable[..., tf.Tensor]:
    def cross_channel_norm(x: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        scale = tf.reshape(tf.cast(scale, x.dtype), case.scale_shape)
        return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), case.axis, True) + 1e-6) * scale

    def squared_l2_distance(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        squares = tf.reshape(tf.math.squared_difference(x, y), [case.shape[0], -1])
        return tf.reduce_sum(squares, 1, keepdims=True)

    if case.op == L2_NORMALIZE:
        return lambda x: tf.math.l2_normalize(x, case.axis)
    return cross_channel_norm if case.op == CROSS_CHANNEL_NORM else squared_l2_distance


def formulations(case: Case, backward: bool) -> dict[str, list[Runner]]:
    return in_each_mode(step(formula(case), backward), tensors(case), "TF")


def truth(case: Case) -> list[np.ndarray]:
    """The output and the gradients, in float64."""
    arguments = [tf.cast(tensor, tf.float64) for tensor in tensors(case)]
    return [result.numpy() for result in step(formula(case), True)(*arguments)]
