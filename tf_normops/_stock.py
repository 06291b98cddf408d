"""Each op in stock TensorFlow ops, for export, higher derivatives and devices without our kernels.

They compute 16-bit values in float32. docs/numerics.md says what they keep of the contract.
"""

from typing import Any

import tensorflow as tf

from tf_normops._arguments import COMPUTE_DTYPES


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, COMPUTE_DTYPES[x.dtype])


def _unit_and_norm(
    x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """x / d and d, in the compute type."""
    wide = _widened(x)
    least_norm = epsilon if mode == "max_norm" else epsilon**0.5
    if not tf.is_tensor(least_norm):
        least_norm = tf.constant(min(least_norm, float(wide.dtype.max)), wide.dtype)
    least_norm = tf.cast(least_norm, wide.dtype)

    # In units of the largest element no square overflows, in the value or in any derivative. The
    # result does not depend on the unit, so no gradient need flow through it.
    peak = tf.stop_gradient(tf.reduce_max(tf.abs(wide), axes, keepdims=True))
    size = tf.stop_gradient(tf.maximum(peak, least_norm))
    unit = tf.where(size > 0, size, tf.ones_like(size))
    scaled = wide / unit
    least = tf.where(size > 0, least_norm / unit, tf.ones_like(size))
    # `*` and not tf.square, or LiteRT's converter would swap in a builtin with its own epsilon.
    squares = tf.reduce_sum(scaled * scaled, axes, keepdims=True)
    square = (
        squares + least * least if mode == "add_squared" else tf.maximum(squares, least * least)
    )

    no_gradient = (peak <= 0) & (least_norm <= 1 / float(x.dtype.max))
    inverse = tf.where(no_gradient, tf.zeros_like(square), tf.math.rsqrt(square))
    return scaled * inverse, tf.sqrt(square) * size


def l2_normalize(
    x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str
) -> tuple[tf.Tensor, tf.Tensor]:
    unit, norm = _unit_and_norm(x, axes, epsilon, mode)
    return tf.cast(unit, x.dtype), norm


def is_litert_builtin(x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str) -> bool:
    """Whether this is just what L2_NORMALIZATION computes, on a tensor that it accepts."""
    if tf.is_tensor(axes) or tf.is_tensor(epsilon) or x.shape.rank not in (1, 2, 3, 4):
        return False
    defaults = epsilon == 1e-12 and mode == "max_squared" and axes in ([-1], [x.shape.rank - 1])
    return bool(defaults and x.dtype == tf.float32)


def cross_channel_norm(
    x: tf.Tensor, scale: tf.Tensor, axis: int | tf.Tensor, epsilon: float | tf.Tensor, mode: str
) -> tf.Tensor:
    unit, _ = _unit_and_norm(x, axis, epsilon, mode)
    if x.shape.rank is not None and isinstance(axis, int):
        shape = [-1] + [1] * (x.shape.rank - 1 - axis % x.shape.rank)
    else:
        later_axes = tf.rank(x) - 1 - axis % tf.rank(x)
        shape = tf.concat([[-1], tf.ones([later_axes], tf.int32)], 0)
    return tf.cast(unit * tf.reshape(scale, shape), x.dtype)


def _as_rows(x: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return x
    if x.shape[1:].is_fully_defined() and (length := x.shape[1:].num_elements()):
        return tf.reshape(x, [-1, length])
    shape = tf.shape(x, tf.int64)
    return tf.reshape(x, [shape[0], tf.reduce_prod(shape[1:])])


def squared_l2_distance(x: tf.Tensor, y: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The distances in `dtype`, and the difference."""
    difference = _as_rows(_widened(x)) - _as_rows(_widened(y))
    distances = tf.reduce_sum(difference * difference, 1, keepdims=True)
    return tf.cast(distances, dtype), tf.cast(difference, x.dtype)
