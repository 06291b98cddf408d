"""cross_channel_norm."""

from collections.abc import Sequence

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.l2_normalize import TRIAL_EPSILON, is_routine
from tf_normops._runtime.eager import eager_float_spec
from tf_normops._runtime.gradients import attrs_of, requested
from tf_normops._runtime.op import Op, gradient_op, optional_gradients
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.normalize import unit_and_norm
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Gradients, TensorLike, Tensors


@unconverted
def cross_channel_norm(
    x: TensorLike,
    scale: TensorLike,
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

    >>> print(tf_normops.cross_channel_norm([[3.0, 4.0]], scale=[10.0, 20.0], epsilon=0).numpy())
    [[ 6. 16.]]
    """
    eager = CROSS_CHANNEL_NORM.eager_floats(x)
    if (
        eager
        and is_routine(len(eager[1]), axis, epsilon, epsilon_mode)
        and eager_float_spec(scale) == (COMPUTE_DTYPES[eager[0]], (eager[1][axis],))
    ):
        return CROSS_CHANNEL_NORM.raw(x, scale, axis, repr(epsilon), epsilon_mode, name)

    function = "cross_channel_norm"
    x = arguments.float_tensor(function, "x", x)
    shape = x.shape
    axis = arguments.axis_or_tensor(function, axis, shape)
    epsilon = arguments.epsilon_or_tensor(function, epsilon)
    mode = arguments.epsilon_mode(function, epsilon_mode)

    scale = arguments.in_compute_type_of(x, function, "scale", scale)
    if shape.rank is not None and isinstance(axis, int):
        channels = shape[axis]
    else:
        channels = None
    given = scale.shape
    if given.rank and (given.rank > 1 or len({given[0], channels} - {None}) > 1):
        raise ValueError(
            f"{function}: scale has shape {given}, but must have shape () or ({channels},), "
            f"to match axis {axis} of x with shape {shape}"
        )
    return CROSS_CHANNEL_NORM(x, scale, axis=axis, epsilon=epsilon, epsilon_mode=mode, name=name)[0]


def _stock(
    x: tf.Tensor,
    scale: tf.Tensor,
    *,
    axis: int | tf.Tensor,
    epsilon: float | tf.Tensor,
    epsilon_mode: str,
    target: Target,
) -> Tensors:
    unit, _ = unit_and_norm(x, axis, epsilon, epsilon_mode, target)
    if x.shape.rank is not None and isinstance(axis, int):
        shape = [-1] + [1] * (x.shape.rank - 1 - axis % x.shape.rank)
    else:
        later_axes = tf.rank(x) - 1 - axis % tf.rank(x)
        shape = tf.concat([[-1], tf.ones([later_axes], tf.int32)], 0)
    return [tf.cast(unit * tf.reshape(scale, shape), x.dtype)]


def _gradient(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    attrs = attrs_of(op, *CROSS_CHANNEL_NORM.attrs)
    return optional_gradients(_GRAD.raw(*op.inputs, dy, *attrs, *requested(op, 0, 1)))


def _batched_inputs(_: tf.Operation, varies: list[bool]) -> Sequence[int] | None:
    """The kernels have one scale for all examples."""
    if varies[1]:
        return None
    return range(0, len(varies), 2)


def _batched_gradient_inputs(op: tf.Operation, varies: list[bool]) -> Sequence[int] | None:
    """They would sum the scale's gradient over the examples, too."""
    if op.get_attr("num_dscale"):
        return None
    return _batched_inputs(op, varies)


CROSS_CHANNEL_NORM = Op(
    "CrossChannelNorm",
    ("axis", "epsilon", "epsilon_mode"),
    _stock,
    _gradient,
    _batched_inputs,
    float_attrs=("epsilon",),
    gpu_trial=([(2, 6, 20), (6,)], {"axis": 1} | TRIAL_EPSILON),
)
_GRAD = gradient_op(CROSS_CHANNEL_NORM, 2, ("num_dx", "num_dscale"), _batched_gradient_inputs)
