"""Normalisation that keeps the range of its input."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._tensors import in_compute_type


def unit_and_norm(
    x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """x / d and d from stock ops, in the compute type."""
    if not tf.is_tensor(epsilon) and epsilon == 0:
        return direction_and_length(x, axes)
    values = in_compute_type(x)
    least_norm = epsilon if mode == "max_norm" else epsilon**0.5
    if not tf.is_tensor(least_norm):
        least_norm = tf.constant(min(least_norm, float(values.dtype.max)), values.dtype)
    least_norm = tf.cast(least_norm, values.dtype)

    peak = _peak(values, axes)
    size = tf.stop_gradient(tf.maximum(peak, least_norm))
    nonzero = size > 0
    factor, unit = _rescaling(tf.where(nonzero, size, 1))
    scaled, least = values * factor, tf.where(nonzero, least_norm / unit, 1)
    # `*` and not tf.square, or LiteRT's converter would swap in a builtin with its own epsilon.
    squares = tf.reduce_sum(scaled * scaled, axes, keepdims=True)
    square = (
        squares + least * least if mode == "add_squared" else tf.maximum(squares, least * least)
    )

    no_gradient = (peak <= 0) & (least_norm <= 1 / float(x.dtype.max))
    # A root and a division are exactly rounded. TensorFlow's rsqrt is not, and gives identical
    # vectors different bits by their place in the tensor.
    norm = tf.sqrt(square)
    divisor = tf.where(no_gradient, tf.constant(math.inf, norm.dtype), norm)
    return scaled / divisor, norm * (unit * tf.cast(nonzero, unit.dtype))


def direction_and_length(x: tf.Tensor, axes: Any = -1) -> tuple[tf.Tensor, tf.Tensor]:
    """The same with no epsilon, in fewer ops. A zero vector stays 0, with gradient 0."""
    values = in_compute_type(x)
    peak = _peak(values, axes)
    zero = peak <= 0
    factor, unit = (
        tf.stop_gradient(tf.where(zero, tf.zeros([], peak.dtype), part))
        for part in _rescaling(peak)
    )
    scaled = values * factor
    norm = tf.sqrt(tf.reduce_sum(scaled * scaled, axes, keepdims=True) + tf.cast(zero, peak.dtype))
    return scaled / norm, norm * unit


def _peak(values: tf.Tensor, axes: Any) -> tf.Tensor:
    return tf.stop_gradient(tf.reduce_max(tf.abs(values), axes, keepdims=True))


def _rescaling(size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A factor that brings a vector of this size near 1, and its inverse.

    In that unit no square overflows, in the value or in any derivative. The result does not depend
    on the unit, so no gradient need flow through it. It is a factor and not a divisor, because XLA
    would merge two divisions and so overflow.
    """
    # The largest element becomes 4 and not 1, since 1 / size might underflow.
    size = tf.maximum(size, 8 * np.finfo(size.dtype.as_numpy_dtype).tiny)
    return 4 / size, size / 4
