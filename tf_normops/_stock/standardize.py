"""Layer, RMS, group and batch normalisation in stock ops. The weights broadcast against x."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._runtime.gradients import with_gradient
from tf_normops._runtime.targets import Target
from tf_normops._stock.activations import ACTIVATIONS
from tf_normops._stock.vectors import Vectors, scaled
from tf_normops._tensors import in_compute_type
from tf_normops._types import Tensors


class Standardized(NamedTuple):
    y: tf.Tensor
    # Gives the mean and the variance. It is a function so that no op is made for them unasked.
    moments: Callable[[], Tensors]


def standardized(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    vectors: Vectors,
    epsilon: float | tf.Tensor,
    target: Target,
    activation: str = "",
) -> Standardized:
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + offset)`"""
    values = in_compute_type(x)
    # About a pivot, a large mean costs the sum no digits, and a constant vector's mean is exact.
    pivot = _pivot(x, vectors)
    if _takes_plain_ops(values, epsilon, target):
        mean = pivot + vectors.reduced(values - pivot, tf.reduce_mean)
        centered = values - mean
        squares = tf.square(centered)
        inverse_root = functools.partial(_plain_inverse_root, epsilon=epsilon)
        y = centered * vectors.factors(squares, inverse_root, scale)

        def moments() -> Tensors:
            return [mean, vectors.reduced(squares, tf.reduce_mean)]
    else:
        centre = tf.stop_gradient(pivot + vectors.mean(values - pivot))
        y, moments = _normalized(values, centre, scale, vectors, epsilon)
    return Standardized(activated(y, offset, activation, x.dtype), moments)


def activated(
    y: tf.Tensor, offset: tf.Tensor | None, activation: str, dtype: tf.DType
) -> tf.Tensor:
    """The last steps of a normalisation, from the scaled values on."""
    if offset is not None:
        y += offset
    return tf.cast(ACTIVATIONS[activation](y), dtype)


def inverse_deviation(variance: tf.Tensor, epsilon: float | tf.Tensor) -> tf.Tensor:
    """It is 0 for a variance of 0 without an epsilon."""
    if tf.is_tensor(epsilon):
        epsilon = tf.cast(epsilon, variance.dtype)
    square = variance + epsilon
    if _is_floor(epsilon, square.dtype):
        return tf.math.rsqrt(square)
    is_zero = tf.equal(square, 0)
    return tf.where(is_zero, square, tf.math.rsqrt(square + tf.cast(is_zero, square.dtype)))


def rms_normalized(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    vectors: Vectors,
    epsilon: float | tf.Tensor,
    target: Target,
) -> tf.Tensor:
    """`x / sqrt(mean(x²) + epsilon) * scale`"""
    values = in_compute_type(x)
    if _takes_plain_ops(values, epsilon, target):
        inverse = _plain_inverse_root(vectors.reduced(tf.square(values), tf.reduce_mean), epsilon)
        y = scaled(values * inverse, scale)
    else:
        y = _normalized(values, None, scale, vectors, epsilon).y
    return tf.cast(y, x.dtype)


def _normalized(
    values: tf.Tensor,
    centre: tf.Tensor | None,
    scale: tf.Tensor | None,
    vectors: Vectors,
    epsilon: float | tf.Tensor,
) -> Standardized:
    """About the mean, which is near `centre`; or about 0 if there is no centre.

    TensorFlow's own gradient would pass through `dy * deviation` and `dy / deviation²`, either of
    which may underflow where the result does not. This one stays near `dy` or the result.
    """
    if tf.is_tensor(epsilon):
        epsilon = tf.cast(epsilon, values.dtype)
    if centre is None:
        shifted = centered = values
        variance = vectors.mean(tf.square(values))
    else:
        # The centre is rounded, and lacks more digits if the pivot was far off. So the pass that
        # takes the variance also takes the rest of the mean. Its operands are swapped so that XLA
        # does not store `shifted`.
        shifted = values - centre
        rest = vectors.mean(shifted)
        variance = vectors.mean(tf.math.squared_difference(centre, values)) - tf.square(rest)
        centered = shifted - rest
    # A square that has overflowed gives NaN, and not 0.
    inverse = tf.where(variance < math.inf, inverse_deviation(variance, epsilon), math.nan)

    def gradient(dy: tf.Tensor) -> Tensors:
        dy = tf.convert_to_tensor(dy)
        count = vectors.count(values)
        # The inverse is split in two, of which the first keeps the products from underflowing. Its
        # upper bound will do for that, and lets XLA sum them without waiting for the variance.
        if _is_floor(epsilon, values.dtype):
            first = epsilon**-0.5
            second = inverse / first
        else:
            first = inverse
            second = 1.0
        products = vectors.within_channels(dy * (shifted * first))
        residual = scaled(dy, scale)
        if centre is not None:
            sums = vectors.within_channels(dy)
            products -= sums * (rest * first)
            residual -= vectors.across_channels(scaled(sums, scale)) / count
        projection = vectors.across_channels(scaled(products, scale)) * second / count
        gradients = [(residual - centered * (projection * inverse)) * inverse]
        if scale is not None:
            gradients.append(_summed_like(products * second, scale))
        if tf.is_tensor(epsilon):
            gradients.append(_summed_like(scaled(products, scale) * inverse**2, epsilon) / -2)
        return gradients

    inputs = [item for item in (values, scale, epsilon) if tf.is_tensor(item)]
    (y,) = with_gradient([centered * scaled(inverse, scale)], inputs, gradient)
    return Standardized(
        y, lambda: [centre + rest, tf.where(variance < 0, tf.zeros_like(variance), variance)]
    )


def _takes_plain_ops(values: tf.Tensor, epsilon: float | tf.Tensor, target: Target) -> bool:
    """An export does, since runtimes have fast ones and LiteRT can quantise them."""
    return target.is_export and values.dtype == tf.float32 and _is_floor(epsilon, values.dtype)


def _is_floor(epsilon: float | tf.Tensor, dtype: tf.DType) -> bool:
    """Whether it is sure to keep a square from 0."""
    return not tf.is_tensor(epsilon) and bool(epsilon >= np.finfo(dtype.as_numpy_dtype).tiny)


def _pivot(x: tf.Tensor, vectors: Vectors) -> tf.Tensor:
    """The median of three of each vector's values, which no single outlier can be.

    They are taken from x itself, or XLA would store a widened copy of x to slice them from.
    """
    x = tf.stop_gradient(x)
    a, b, c = (in_compute_type(vectors.probe(x, number)) for number in range(3))
    # By differences, since LiteRT would give x itself the int8 range of a minimum of its values.
    b -= a
    c -= a
    return a + tf.maximum(tf.minimum(b, c), tf.minimum(tf.maximum(b, c), 0))


def _summed_like(terms: tf.Tensor, operand: tf.Tensor) -> tf.Tensor:
    """The gradient of an operand that was broadcast."""
    shape = tf.shape(operand)
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(terms))
    return tf.reshape(tf.reduce_sum(terms, axes), shape)


def _plain_inverse_root(square: tf.Tensor, epsilon: float) -> tf.Tensor:
    square += epsilon
    if np.float16(min(epsilon, 1)) == 0:  # as it then is in an export with float16 weights
        square += tf.cast(square <= 0, square.dtype)
    return tf.math.rsqrt(square)
