"""l2_normalize."""

import math
from typing import TypeAlias

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.adjacent_axes import over_adjacent_axes
from tf_normops._runtime.batching import every_input
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Op, gradient_op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.normalize import unit_and_norm
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type
from tf_normops._types import Axes, TensorLike, Tensors

TRIAL_EPSILON = {"epsilon": 1e-6, "epsilon_mode": "add_squared"}

# As checked: a list, unless only a run will tell them, or they are all.
_CheckedAxes: TypeAlias = list[int] | tf.Tensor | None


def is_routine(rank: int, axis: object, epsilon: object, mode: object) -> bool:
    """Whether these would pass every check as they are, so that an eager call can skip those."""
    if type(axis) is not int or type(epsilon) is not float or type(mode) is not str:
        return False
    return -rank <= axis < rank and 0 <= epsilon < math.inf and mode in arguments.EPSILON_MODES


@unconverted
def l2_normalize(
    x: TensorLike,
    axis: Axes = -1,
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

    >>> x = tf.constant([[300, 400], [0, 0]], tf.float16)
    >>> print(tf_normops.l2_normalize(x).numpy())
    [[0.6 0.8]
     [0.  0. ]]
    """
    eager = L2_NORMALIZE.eager_floats(x)
    if eager and not return_norm and is_routine(len(eager[1]), axis, epsilon, epsilon_mode):
        return L2_NORMALIZE.raw(x, axis, 1, repr(epsilon), epsilon_mode, [], name)[0]

    function = "l2_normalize"
    x = arguments.tensor(function, "x", x)
    mode = arguments.epsilon_mode(function, epsilon_mode)
    epsilon = arguments.epsilon_or_tensor(function, epsilon)
    axes: _CheckedAxes
    if type(axis) is int:
        axes = [arguments.axis(function, axis, x.shape)]
    elif arguments.is_variable(axis):
        axes = arguments.axis_tensor(function, axis)
    else:
        axes = arguments.axes(function, axis, x.shape)

    if x.dtype in COMPUTE_DTYPES or not x.dtype.is_complex:
        x = arguments.float_tensor(function, "x", x)
        y, *norms = _normalize_real(x, axes, epsilon, mode, return_norm, name)
    else:
        with tf.name_scope(name or function):
            # The real and imaginary parts are one more axis to normalise over.
            parts = tf.stack([tf.math.real(x), tf.math.imag(x)], -1)
            y, *norms = _normalize_real(
                parts, _with_last_axis(axes, x), epsilon, mode, return_norm, None
            )
            y = tf.complex(y[..., 0], y[..., 1])
            norms = [norm[..., 0] for norm in norms]
    return (y, norms[0]) if return_norm else y


def _with_last_axis(axes: _CheckedAxes, x: tf.Tensor) -> _CheckedAxes:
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
    axes: _CheckedAxes,
    epsilon: float | tf.Tensor,
    mode: str,
    with_norm: bool,
    name: str | None,
) -> Tensors:
    """y, and then the norm if that is asked for."""

    def normalize(
        x: tf.Tensor, axis: int | tf.Tensor, count: int, name: str | None = name
    ) -> Tensors:
        norms = [COMPUTE_DTYPES[x.dtype]] * bool(with_norm)
        return L2_NORMALIZE(
            x, axis=axis, num_axes=count, Tnorm=norms, epsilon=epsilon, epsilon_mode=mode, name=name
        )

    if axes is None:
        return normalize(x, 0, -1)
    if not isinstance(axes, list):
        return normalize(x, axes, -1)
    return over_adjacent_axes(
        "l2_normalize", lambda x, axis, name: normalize(x, axis, len(axes), name), x, axes, name
    )


def directions(x: tf.Tensor) -> tf.Tensor:
    """The rows at unit length, in the compute type. A zero row stays 0, with gradient 0."""
    return L2_NORMALIZE(
        in_compute_type(x), axis=-1, num_axes=1, Tnorm=[], epsilon=0.0, epsilon_mode="max_norm"
    )[0]


def _stock(
    x: tf.Tensor,
    *,
    axis: int | tf.Tensor,
    num_axes: int,
    epsilon: float | tf.Tensor,
    epsilon_mode: str,
    Tnorm: list[tf.DType],
    target: Target,
) -> Tensors:
    """An `axis` that is a tensor names all of the axes itself."""
    if not isinstance(axis, int):
        axes = axis
    elif num_axes >= 0:
        axes = list(range(axis, axis + num_axes))
    elif axis < 0:  # here and below, all axes from this one on
        axes = list(range(axis, 0))
    elif axis > 0:
        axes = tf.range(axis, tf.rank(x))
    else:
        axes = None
    unit, norm = unit_and_norm(x, axes, epsilon, epsilon_mode, target)
    return [tf.cast(unit, x.dtype), norm][: 1 + len(Tnorm)]


def _gradient(op: tf.Operation, dy: tf.Tensor, *dnorm: tf.Tensor) -> tf.Tensor:
    attrs = attrs_of(op, "axis", "num_axes", "epsilon", "epsilon_mode")
    return L2_NORMALIZE_GRAD.raw(op.inputs[0], dy, dnorm, *attrs)


L2_NORMALIZE = Op(
    "L2Normalize",
    ("axis", "num_axes", "epsilon", "epsilon_mode", "Tnorm"),
    _stock,
    _gradient,
    batched_inputs=every_input,
    float_attrs=("epsilon",),
    gpu_trial=([(5, 48)], {"axis": -1, "num_axes": 1, "Tnorm": []} | TRIAL_EPSILON),
)
L2_NORMALIZE_GRAD = gradient_op(L2_NORMALIZE, inputs=1, batched_inputs=every_input)
