"""Layer, RMS and group normalisation in stock ops. The weights broadcast against x."""

import math

import numpy as np
import tensorflow as tf

from tf_normops._runtime.scopes import is_export
from tf_normops._tensors import in_compute_type, maximum, size


def standardized(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    axes: list[int],
    epsilon: float | tf.Tensor,
    scale_spans_axes: bool = True,
) -> tf.Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`

    A scale that does not span the axes is first multiplied into the inverse, which saves a pass.
    """
    values = in_compute_type(x)
    if _takes_keras_formula(values, epsilon):
        mean = tf.reduce_mean(values, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(values, mean), axes, keepdims=True)
        inverse = tf.math.rsqrt(variance + epsilon)
        y = (values - mean) * _scaled(inverse, scale)
    else:
        # About one of the values, a large mean costs no digits, and a constant vector is exactly 0.
        # It is taken from x itself, or XLA would store a widened copy of x to slice it from.
        pivot = in_compute_type(tf.stop_gradient(_first_along(x, axes)))
        shifted = values - pivot
        mean = _mean(shifted, axes)
        centered = shifted - mean
        inverse = _inverse_root(_variance(shifted, mean, axes), epsilon)
        if scale_spans_axes:
            y = _scaled(centered * inverse, scale)
        else:
            y = centered * _scaled(inverse, scale)
    if offset is not None:
        y += offset
    return tf.cast(y, x.dtype)


def rms_normalized(
    x: tf.Tensor, scale: tf.Tensor | None, axes: list[int], epsilon: float | tf.Tensor
) -> tf.Tensor:
    """`x / sqrt(mean(x²) + epsilon) * scale`"""
    values = in_compute_type(x)
    if _takes_keras_formula(values, epsilon):
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(values), axes, keepdims=True) + epsilon)
    else:
        inverse = _inverse_root(_mean(tf.square(values), axes), epsilon)
    return tf.cast(_scaled(values * inverse, scale), x.dtype)


def _takes_keras_formula(values: tf.Tensor, epsilon: float | tf.Tensor) -> bool:
    """An export does, since runtimes have fast ops for it and LiteRT can quantise it."""
    return is_export() and values.dtype == tf.float32 and _is_floor(epsilon, values.dtype)


def _is_floor(epsilon: float | tf.Tensor, dtype: tf.DType) -> bool:
    """Whether it is sure to keep a square from 0."""
    return not tf.is_tensor(epsilon) and bool(epsilon >= np.finfo(dtype.as_numpy_dtype).tiny)


def _scaled(values: tf.Tensor, scale: tf.Tensor | None) -> tf.Tensor:
    if scale is None:
        return values
    return values * scale


def _first_along(values: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """The axes have one sign. They are kept, with a size of 1."""
    slices = [slice(None)] * (max(axes) + 1 if axes[0] >= 0 else -min(axes))
    for axis in axes:
        slices[axis] = slice(1)
    if axes[0] >= 0:
        return values[tuple(slices)]
    return values[(..., *slices)]


def _mean(values: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """Unlike tf.reduce_mean, it gives 0 for no values, and its gradient divides a small tensor."""
    count = math.prod(tf.cast(size(values, axis), values.dtype) for axis in axes)
    return tf.reduce_sum(values, axes, keepdims=True) / maximum(count, 1)


def _variance(values: tf.Tensor, mean: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """About a constant mean, which saves the gradient a pass over the values.

    The second term is 0, and so is its gradient. It keeps the higher derivatives right.
    """
    constant = tf.stop_gradient(mean)
    return _mean(tf.square(values - constant), axes) - tf.square(mean - constant)


def _inverse_root(square: tf.Tensor, epsilon: float | tf.Tensor) -> tf.Tensor:
    """It is 0 for 0 without an epsilon. For a square that has overflowed it is NaN, and not 0."""
    if tf.is_tensor(epsilon):
        epsilon = tf.cast(epsilon, square.dtype)
    square += epsilon
    if _is_floor(epsilon, square.dtype):
        inverse = tf.math.rsqrt(square)
    else:
        is_zero = tf.equal(square, 0)
        inverse = tf.where(is_zero, square, tf.math.rsqrt(square + tf.cast(is_zero, square.dtype)))
    return tf.where(square < math.inf, inverse, math.nan)
