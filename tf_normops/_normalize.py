"""l2_normalize and cross_channel_norm."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_normops import _arguments, _stock
from tf_normops._arguments import COMPUTE_DTYPES, EPSILON_MODES
from tf_normops._library import ops
from tf_normops._portable import in_portable_scope, use_stock_ops
from tf_normops._private_api import eager_floats, unconverted

Axes: TypeAlias = list[int] | tf.Tensor | None


def _is_routine(rank: int, axis: Any, epsilon: Any, mode: Any) -> bool:
    """Whether these would pass every check as they are, so that an eager call can skip those."""
    plain = type(axis) is int and type(epsilon) is float and type(mode) is str
    return plain and -rank <= axis < rank and 0 <= epsilon < math.inf and mode in EPSILON_MODES


@unconverted
def l2_normalize(
    x: Any,
    axis: int | Sequence[int] | tf.Tensor | None = -1,
    epsilon: float | tf.Tensor = 1e-12,
    *,
    epsilon_mode: str = "max_squared",
    return_norm: bool = False,
    name: str | None = None,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Divides each vector along `axis` by its Euclidean norm: `y = x / d`.

    Args:
        x: float16, bfloat16, float32, float64, complex64 or complex128, of any rank.
        axis: An int, a sequence of ints, or None for all. Unlike `tf.math.l2_normalize`, the
            default is the last axis.
        epsilon: Keeps `d` from 0. Finite and not negative.
        epsilon_mode: With `S = sum(x²)`, `d` is `sqrt(max(S, epsilon))` for "max_squared",
            `max(sqrt(S), epsilon)` for "max_norm" and `sqrt(S + epsilon)` for "add_squared".
        return_norm: Whether to return `d` too.
        name: A name for the operation.

    Returns:
        `y`, or `(y, d)`. `d` keeps the reduced axes as 1, is real, and is float32 for 16-bit `x`.
    """
    eager = eager_floats(x)
    if eager and not return_norm and _is_routine(len(eager[1]), axis, epsilon, epsilon_mode):
        return ops.normops_l2_normalize(x, axis, 1, repr(epsilon), epsilon_mode, [], name)[0]

    function = "l2_normalize"
    x = _arguments.tensor(function, x)
    mode = _arguments.epsilon_mode(function, epsilon_mode)
    epsilon = _arguments.epsilon_or_tensor(function, epsilon)
    axes: Axes
    if type(axis) is int:
        axes = [_arguments.axis(function, axis, x.shape)]
    elif _arguments.is_variable(axis):
        axes = _arguments.axis_tensor(function, axis)
    else:
        axes = _arguments.axes(function, axis, x.shape)

    if x.dtype in COMPUTE_DTYPES or not x.dtype.is_complex:
        x = _arguments.float_tensor(function, "x", x)
        y, norms = _normalize_real(x, axes, epsilon, mode, return_norm, name)
    else:
        with tf.name_scope(name or function):
            # The real and imaginary parts are one more axis to normalise over.
            parts = tf.stack([tf.math.real(x), tf.math.imag(x)], -1)
            y, norms = _normalize_real(
                parts, _with_last_axis(axes, x), epsilon, mode, return_norm, None
            )
            y, norms = tf.complex(y[..., 0], y[..., 1]), [norm[..., 0] for norm in norms]
    return (y, norms[0]) if return_norm else y


def _with_last_axis(axes: Axes, x: tf.Tensor) -> Axes:
    """The same axes of x once it has a new last axis, and that one."""
    if axes is None:
        return None
    if not isinstance(axes, list):
        return tf.concat([tf.reshape(axes - tf.cast(axes < 0, tf.int32), [-1]), [-1]], 0)
    if x.shape.rank is None:
        return sorted([*(axis - (axis < 0) for axis in axes), -1])
    return [*(axis % x.shape.rank for axis in axes), x.shape.rank]


def _normalize_real(
    x: tf.Tensor,
    axes: Axes,
    epsilon: float | tf.Tensor,
    mode: str,
    with_norm: bool,
    name: str | None,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """y, and a list of the norm if that is wanted."""
    function = "l2_normalize"
    if not isinstance(epsilon, float) or isinstance(axes, tf.Tensor) or use_stock_ops():
        with tf.name_scope(name or function):
            if (
                in_portable_scope()
                and not with_norm
                and _stock.is_litert_builtin(x, axes, epsilon, mode)
            ):
                return tf.math.l2_normalize(x, -1, epsilon), []
            y, norm = _stock.l2_normalize(x, axes, epsilon, mode)
            return y, [norm] if with_norm else []

    attrs = repr(epsilon), mode, [COMPUTE_DTYPES[x.dtype]] if with_norm else []
    if axes is None:
        y, norms = ops.normops_l2_normalize(x, 0, -1, *attrs, name=name)
    elif _adjacent(axes):
        y, norms = ops.normops_l2_normalize(x, axes[0] if axes else 0, len(axes), *attrs, name=name)
    else:
        with tf.name_scope(name or function):
            order = _order_with_axes_last(x, axes)
            y, norms = ops.normops_l2_normalize(tf.transpose(x, order), -len(axes), -1, *attrs)
            back = tf.math.invert_permutation(order)
            y, norms = tf.transpose(y, back), [tf.transpose(norm, back) for norm in norms]
            y.set_shape(x.shape)
    return y, norms


def _adjacent(axes: list[int]) -> bool:
    """Whether ascending axes follow one another, whatever the rank."""
    return len(axes) < 2 or (axes[-1] - axes[0] == len(axes) - 1 and not axes[0] < 0 <= axes[-1])


def _order_with_axes_last(x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    if x.shape.rank is not None:
        return tf.constant([i for i in range(x.shape.rank) if i not in axes] + axes)
    rank = tf.rank(x)
    last = tf.stack([axis + rank if axis < 0 else axis for axis in axes])
    first = tf.raw_ops.ListDiff(x=tf.range(rank), y=last).out
    valid = tf.debugging.Assert(
        tf.size(first) + len(axes) == rank,
        [f"l2_normalize: axis is {axes}, but must name distinct axes of x with shape", tf.shape(x)],
        summarize=-1,
    )
    with tf.control_dependencies([valid]):
        return tf.concat([first, last], 0)


@unconverted
def cross_channel_norm(
    x: Any,
    scale: Any,
    axis: int | tf.Tensor = -1,
    epsilon: float | tf.Tensor = 1e-6,
    *,
    epsilon_mode: str = "add_squared",
    name: str | None = None,
) -> tf.Tensor:
    """SSD's normalisation of each position across channels: `y = scale * x / d`.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 1 or more.
        scale: Of shape `(channels,)`, or `()` for one shared value. It has the dtype of `x`, or
            float32 beside a 16-bit `x`.
        axis: The channel axis: -1 for NHWC, 1 for NCHW.
        epsilon: As in `l2_normalize`.
        epsilon_mode: As in `l2_normalize`.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    eager = eager_floats(x)
    if (
        eager
        and _is_routine(len(eager[1]), axis, epsilon, epsilon_mode)
        and eager_floats(scale) == (COMPUTE_DTYPES[eager[0]], (eager[1][axis],))
    ):
        return ops.normops_cross_channel_norm(x, scale, axis, repr(epsilon), epsilon_mode, name)

    function = "cross_channel_norm"
    x = _arguments.float_tensor(function, "x", x)
    shape = x.shape
    axis = _arguments.axis_or_tensor(function, axis, shape)
    epsilon = _arguments.epsilon_or_tensor(function, epsilon)
    mode = _arguments.epsilon_mode(function, epsilon_mode)

    compute_dtype = COMPUTE_DTYPES[x.dtype]
    scale = _arguments.float_tensor(function, "scale", scale, compute_dtype)
    if scale.dtype != compute_dtype:
        if scale.dtype != x.dtype:
            allowed = " or ".join(dict.fromkeys([x.dtype.name, compute_dtype.name]))
            raise TypeError(
                f"{function}: scale has dtype {scale.dtype.name}, but beside {x.dtype.name} x it "
                f"must be {allowed}"
            )
        scale = tf.cast(scale, compute_dtype)
    channels = shape[axis] if shape.rank is not None and isinstance(axis, int) else None
    given = scale.shape
    if given.rank and (given.rank > 1 or len({given[0], channels} - {None}) > 1):
        raise ValueError(
            f"{function}: scale has shape {given}, but must have shape () or ({channels},), "
            f"to match axis {axis} of x with shape {shape}"
        )
    if not isinstance(epsilon, float) or not isinstance(axis, int) or use_stock_ops():
        with tf.name_scope(name or function):
            return _stock.cross_channel_norm(x, scale, axis, epsilon, mode)
    return ops.normops_cross_channel_norm(x, scale, axis, repr(epsilon), mode, name=name)
