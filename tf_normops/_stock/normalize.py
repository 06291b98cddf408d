"""Normalisation that keeps the range of its input."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_normops._runtime.scopes import current_scope
from tf_normops._runtime.targets import Target
from tf_normops._tensors import in_compute_type, size
from tf_normops._types import Axes

# LiteRT's L2_NORMALIZATION divides by the root of the larger of a squared norm and this floor.
BUILTIN_FLOOR = 1e-12
# An export takes the plain line for floors in this range, in which no square that matters is lost.
_PLAIN_FLOORS = 1e-25, 1e6
# An epsilon up to this, added to a square of 1 or more, changes only the last digits.
_NEGLIGIBLE_EPSILON = 1e-6


def takes_plain_line(x: tf.Tensor, epsilon: float | tf.Tensor, mode: str, target: Target) -> bool:
    """Whether this is an export, which gives up the ends of the range for speed and for int8."""
    if not target.is_export or x.dtype != tf.float32 or tf.is_tensor(epsilon):
        return False
    return _PLAIN_FLOORS[0] <= _floor(epsilon, mode) <= _PLAIN_FLOORS[1]


def _floor(epsilon: float, mode: str) -> float:
    if mode == "max_norm":
        return epsilon * epsilon
    return epsilon


def _plain_line(x: tf.Tensor, axes: Axes, epsilon: float, mode: str) -> tuple[tf.Tensor, tf.Tensor]:
    floor = _floor(epsilon, mode)
    rank = x.shape.rank
    # With tf.square, LiteRT's converter would swap in its builtin even where that is wrong.
    squares = tf.reduce_sum(x * x, axes, keepdims=True)
    if mode == "add_squared":
        square = squares + floor
    else:
        square = tf.maximum(squares, floor)
    fits_builtin = (
        rank in (1, 2, 3, 4)
        and not tf.is_tensor(axes)
        and np.ravel(np.asarray(axes)).tolist() in ([-1], [rank - 1])
    )
    if fits_builtin:
        unit = _for_the_builtin(x, floor, mode)
    elif rank and not tf.is_tensor(axes) and current_scope().exporter.calibrates:
        unit = _on_rows(x, axes, lambda rows: _for_the_builtin(rows, floor, mode))
    else:
        unit = x * tf.math.rsqrt(square)
    return unit, tf.sqrt(square)


def _on_rows(x: tf.Tensor, axes: Axes, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies a function of rows to the vectors along these axes, at the cost of two transposes."""
    every_axis = np.arange(x.shape.rank)
    along = every_axis if axes is None else every_axis[np.ravel(np.asarray(axes, int))]
    order = np.concatenate([np.setdiff1d(every_axis, along), along])
    moved = tf.transpose(x, order)
    rows = tf.reshape(moved, [-1, math.prod(size(x, int(axis)) for axis in along)])
    return tf.transpose(tf.reshape(function(rows), tf.shape(moved)), np.argsort(order))


def _for_the_builtin(x: tf.Tensor, floor: float, mode: str) -> tf.Tensor:
    """Along the last axis, in a form that LiteRT's converter turns into its L2_NORMALIZATION.

    In int8, only that stays accurate once a zero vector is among the calibration samples.
    """
    if mode != "add_squared":  # x is scaled so that the builtin's floor becomes ours
        if floor == BUILTIN_FLOOR:
            scaled = x
        else:
            scaled = x * math.sqrt(BUILTIN_FLOOR / floor)
        return tf.math.l2_normalize(scaled, -1, BUILTIN_FLOOR)
    # LiteRT replaces so small an epsilon with its own floor. The other runtimes keep it.
    if floor <= _NEGLIGIBLE_EPSILON:
        return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True) + floor)
    one_more = [[0, 0]] * (x.shape.rank - 1) + [[0, 1]]
    padded = tf.pad(x, one_more, constant_values=math.sqrt(floor))
    return tf.math.l2_normalize(padded, -1, BUILTIN_FLOOR)[..., :-1]


def unit_and_norm(
    x: tf.Tensor, axes: Axes, epsilon: float | tf.Tensor, mode: str, target: Target
) -> tuple[tf.Tensor, tf.Tensor]:
    """x / d and d from stock ops, in the compute type."""
    if takes_plain_line(x, epsilon, mode, target):
        return _plain_line(x, axes, epsilon, mode)
    if not tf.is_tensor(epsilon) and epsilon == 0:
        return direction_and_length(x, axes)
    values = in_compute_type(x)
    min_norm = epsilon if mode == "max_norm" else epsilon**0.5
    if not tf.is_tensor(min_norm):
        min_norm = tf.constant(min(min_norm, float(values.dtype.max)), values.dtype)
    min_norm = tf.cast(min_norm, values.dtype)

    peak = _peak(values, axes)
    magnitude = tf.stop_gradient(tf.maximum(peak, min_norm))
    nonzero = magnitude > 0
    factor, unit = _rescaling(tf.where(nonzero, magnitude, 1))
    scaled = values * factor
    floor = tf.where(nonzero, min_norm / unit, 1)
    # With tf.square, LiteRT's converter would swap in a builtin that has its own epsilon.
    squares = tf.reduce_sum(scaled * scaled, axes, keepdims=True)
    if mode == "add_squared":
        square = squares + floor * floor
    else:
        square = tf.maximum(squares, floor * floor)

    no_gradient = (peak <= 0) & (min_norm <= 1 / float(x.dtype.max))
    # A root and a division are exactly rounded. TensorFlow's rsqrt is not, and gives identical
    # vectors different bits by their place in the tensor.
    norm = tf.sqrt(square)
    divisor = tf.where(no_gradient, tf.constant(math.inf, norm.dtype), norm)
    return scaled / divisor, norm * (unit * tf.cast(nonzero, unit.dtype))


def direction_and_length(x: tf.Tensor, axes: Axes = -1) -> tuple[tf.Tensor, tf.Tensor]:
    """`unit_and_norm` with no epsilon, in fewer ops. A zero vector stays 0, with gradient 0."""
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


def _peak(values: tf.Tensor, axes: Axes) -> tf.Tensor:
    return tf.stop_gradient(tf.reduce_max(tf.abs(values), axes, keepdims=True))


def _rescaling(magnitude: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A factor that brings a vector of this magnitude near 1, and its inverse.

    In that unit no square overflows, in the value or in any derivative. The result does not depend
    on the unit, so no gradient need flow through it. It is a factor and not a divisor, because XLA
    would merge two divisions and so overflow.
    """
    # The largest element becomes 4 and not 1, since 1 / magnitude might underflow.
    magnitude = tf.maximum(magnitude, 8 * np.finfo(magnitude.dtype.as_numpy_dtype).tiny)
    return 4 / magnitude, magnitude / 4
