"""group_norm."""

import functools
from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.standardization import call_with_default_weights
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import tracing_for_xla, unconverted
from tf_normops._stock.standardize import standardized
from tf_normops._stock.vectors import Groups, Vectors
from tf_normops._tensors import pull_back, size, with_shape
from tf_normops._types import TensorLike, Tensors


@unconverted
def group_norm(
    x: TensorLike,
    groups: int,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    axis: int = -1,
    epsilon: float | tf.Tensor = 1e-3,
    *,
    activation: str | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Group normalisation: `layer_norm` over each sample's groups of adjacent channels.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 2 or more. Its first axis holds the
            samples. A group's mean and variance are taken over all of the others.
        groups: It divides the number of channels. -1 makes each channel a group, which is instance
            normalisation.
        scale: Optional, of shape `(channels,)`. It has the dtype of `x`, or float32 beside a 16-bit
            `x`.
        offset: Optional, like `scale`.
        axis: The channel axis: -1 for NHWC, 1 for NCHW.
        epsilon: Finite and not negative.
        activation: None, "relu", "relu6", "silu" (or "swish") or "hard_silu" (or "hard_swish").
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`. A constant group gives exactly `offset`.

    >>> print(tf_normops.group_norm([[1.0, 3.0, 50.0, 10.0]], groups=2, epsilon=0).numpy().round(3))
    [[-1.  1.  1. -1.]]
    """
    function = "group_norm"
    x = arguments.float_tensor(function, "x", x)
    axis = arguments.channel_axis(function, axis, x.shape)
    groups = arguments.groups(function, groups, x.shape, axis)
    epsilon = arguments.epsilon_or_tensor(function, epsilon)
    scale = arguments.weight(function, "scale", scale, x, [axis])
    offset = arguments.weight(function, "offset", offset, x, [axis])
    attrs: dict[str, Any] = {"axis": axis, "groups": groups, "epsilon": epsilon}
    activation = arguments.activation(function, activation)
    return GROUP_NORM(x, scale, offset, activation=activation, name=name, **attrs)[0]


def _stock(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    *,
    axis: int,
    groups: int,
    epsilon: float | tf.Tensor,
    activation: str,
    target: Target,
) -> Tensors:
    values = x
    if x.shape.rank is None:
        shape = tf.shape(x)
        before = tf.reduce_prod(shape[1:axis])
        after = tf.reduce_prod(shape[axis:][1:])
        values = tf.reshape(x, [shape[0], before, shape[axis], after])
        axis = 2
    rank = values.shape.rank
    axis %= rank
    channels = size(values, axis)
    group_shape = [channels, 1] if groups == -1 else [groups, channels // groups]
    if rank == 2:  # where a group is a run of adjacent values
        values = tf.reshape(values, [size(values), *group_shape])
        vectors = Vectors([2])
        weight_shape = group_shape
    else:
        vectors = Groups(rank, axis, *group_shape)
        weight_shape = [channels] + [1] * (rank - 1 - axis)
    scale, offset = (None if w is None else tf.reshape(w, weight_shape) for w in (scale, offset))
    y = standardized(values, scale, offset, vectors, epsilon, target, activation).y
    if values is not x:
        y = tf.reshape(y, tf.shape(x))
    return [with_shape(y, x.shape)]


def _stock_gradient(
    x: tf.Tensor, scale: tf.Tensor, dy: tf.Tensor, *offset: tf.Tensor, **attrs: Any
) -> Tensors:
    inputs = [x, scale, *(offset or [tf.zeros_like(scale)])]
    return pull_back(functools.partial(_stock, **attrs), inputs, [dy])


def _gradient(op: tf.Operation, dy: tf.Tensor) -> Tensors:
    x, scale, offset = op.inputs
    return list(_GROUP_NORM_GRAD.raw(x, scale, dy, [offset], *attrs_of(op, *_ATTRS)))


def _has_static_counts(x: tf.Tensor, *_: object, **__: object) -> bool:
    """XLA pads an axis whose size depends on data, and the kernel would count the padding."""
    return not tracing_for_xla() or bool(x.shape[1:].is_fully_defined())


_ATTRS = ("axis", "groups", "epsilon", "activation")
GROUP_NORM = Op(
    "GroupNorm",
    _ATTRS,
    _stock,
    _gradient,
    float_attrs=("epsilon",),
    call_kernel=call_with_default_weights,
    kernel_takes=_has_static_counts,
)
_GROUP_NORM_GRAD = Op("GroupNormGrad", _ATTRS, _stock_gradient, float_attrs=("epsilon",))
