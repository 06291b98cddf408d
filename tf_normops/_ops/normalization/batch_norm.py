"""batch_norm."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Kernel, Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import tracing_for_xla, unconverted
from tf_normops._stock.standardize import activated, inverse_deviation, standardized
from tf_normops._stock.vectors import Channels, scaled
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type, pull_back, size, with_shape
from tf_normops._types import Gradients, TensorLike, Tensors


@unconverted
def batch_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    axis: int = -1,
    epsilon: float | tf.Tensor = 1e-3,
    *,
    moments: tuple[TensorLike, TensorLike] | None = None,
    activation: str | None = None,
    return_moments: bool = False,
    name: str | None = None,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Batch normalisation: `activation((x - mean) / sqrt(variance + epsilon) * scale + offset)`.

    For a layer, take Keras's `BatchNormalization` and call `fuse`.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 2 or more.
        scale: Optional, of shape `(channels,)`. It has the dtype of `x`, or float32 beside a 16-bit
            `x`.
        offset: Optional, like `scale`.
        axis: The channel axis: -1 for NHWC, 1 for NCHW.
        epsilon: Finite and not negative.
        moments: `(mean, variance)`, each like `scale`, for inference or a frozen layer. Without
            them, each channel's own are taken over all other axes, and the gradient passes through
            those. That variance divides by the number of values.
        activation: None, "relu", "relu6", "silu" (or "swish") or "hard_silu" (or "hard_swish").
        return_moments: Whether to return the mean and the variance too, as for moving averages.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`, or `(that, mean, variance)`. The moments are
        float32 beside a 16-bit `x`, and no gradient passes through the ones that are returned.

    >>> x = [[1.0, 50.0], [3.0, 10.0]]
    >>> y, mean, variance = tf_normops.batch_norm(x, activation="relu", return_moments=True)
    >>> print(y.numpy().round(2).tolist(), mean.numpy(), variance.numpy())
    [[0.0, 1.0], [1.0, 0.0]] [ 2. 30.] [  1. 400.]
    """
    function = "batch_norm"
    x = arguments.float_tensor(function, "x", x)
    if x.shape.rank in (0, 1):
        raise ValueError(f"{function}: x has shape {x.shape}, but must have rank 2 or more")
    axis = arguments.axis(function, axis, x.shape)
    attrs: dict[str, Any] = {
        "axis": axis,
        "epsilon": arguments.epsilon_or_tensor(function, epsilon),
    }
    activation = arguments.activation(function, activation)
    scale = arguments.weight(function, "scale", scale, x, [axis])
    offset = arguments.weight(function, "offset", offset, x, [axis])

    if moments is not None:
        found = arguments.moments(function, moments, x, axis)
        (y,) = BATCH_NORM(x, scale, offset, *found, activation=activation, name=name, **attrs)
    elif BATCH_MOMENTS.runs_by_kernel([x], attrs):
        found = BATCH_MOMENTS(tf.stop_gradient(x), Tscale=COMPUTE_DTYPES[x.dtype], **attrs)
        (y,) = BATCH_NORM(x, scale, offset, *found, activation=activation, name=name, **attrs)
    else:
        with tf.name_scope(name or function):
            y, *found = _by_own_moments(
                x, scale, offset, activation=activation, target=current_target(), **attrs
            )
    if return_moments:
        return y, tf.stop_gradient(found[0]), tf.stop_gradient(found[1])
    return y


class _ChannelView:
    """x with a known rank, and weights that broadcast against it."""

    def __init__(self, x: tf.Tensor, axis: int) -> None:
        self._x = self.values = x
        if x.shape.rank is None:
            shape = tf.shape(x)
            before, after = tf.reduce_prod(shape[:axis]), tf.reduce_prod(shape[axis:][1:])
            self.values = tf.reshape(x, [before, shape[axis], after])
            axis = 1
        self._rank = self.values.shape.rank
        self._axis = axis % self._rank

    def vectors(self) -> Channels:
        return Channels([axis for axis in range(self._rank) if axis != self._axis])

    def along(self, weight: tf.Tensor | None) -> tf.Tensor | None:
        if weight is None:
            return None
        later_axes = self._rank - 1 - self._axis
        return tf.reshape(weight, [size(self.values, self._axis)] + [1] * later_axes)

    def per_channel(self, moment: tf.Tensor) -> tf.Tensor:
        return tf.reshape(moment, [size(self.values, self._axis)])

    def restored(self, y: tf.Tensor) -> tf.Tensor:
        if self.values is not self._x:
            y = tf.reshape(y, tf.shape(self._x))
        return with_shape(y, self._x.shape)


def _by_own_moments(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    *,
    axis: int,
    epsilon: float | tf.Tensor,
    activation: str,
    target: Target,
) -> Tensors:
    """y, the mean and the variance, in stock ops."""
    view = _ChannelView(x, axis)
    weights = view.along(scale), view.along(offset)
    found = standardized(view.values, *weights, view.vectors(), epsilon, target, activation)
    return [view.restored(found.y), *map(view.per_channel, found.moments())]


def _stock(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *measured: tf.Tensor,
    axis: int,
    epsilon: float | tf.Tensor,
    activation: str,
    target: Target,
) -> Tensors:
    if measured:
        y, *_ = _by_own_moments(
            x, scale, offset, axis=axis, epsilon=epsilon, activation=activation, target=target
        )
        return [y]
    view = _ChannelView(x, axis)
    slope = scaled(inverse_deviation(variance, epsilon), scale)
    y = (in_compute_type(view.values) - view.along(mean)) * view.along(slope)
    return [view.restored(activated(y, view.along(offset), activation, x.dtype))]


def _stock_moments(x: tf.Tensor, **attrs: Any) -> Tensors:
    """Only a kernel reads the third output, so it is left out."""
    return _by_own_moments(x, None, None, activation="", **attrs)[1:]


def _stock_gradient(
    x: tf.Tensor, scale: tf.Tensor, dy: tf.Tensor, *others: tf.Tensor, **attrs: Any
) -> Gradients:
    return pull_back(functools.partial(_stock, **attrs), [x, scale, *others], [dy])[:5]


def _gradient(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    x, scale, offset, mean, variance, *measured = op.inputs
    inputs = x, scale, dy, offset, mean, variance, measured
    gradients = list(_BATCH_NORM_GRAD.raw(*inputs, *attrs_of(op, *_ATTRS)))
    if measured:
        return [*gradients[:3], None, None, None]
    return gradients


def _call_kernel(
    kernel: Kernel,
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *measured: tf.Tensor,
    **attrs: Any,
) -> Tensors:
    scale = tf.ones_like(mean) if scale is None else scale
    offset = tf.zeros_like(mean) if offset is None else offset
    return kernel(x, scale, offset, mean, variance, list(measured), **attrs)


# XLA pads an axis whose size depends on data, and the kernels would count the padding.
def _has_static_shape(x: tf.Tensor, **_: Any) -> bool:
    return not tracing_for_xla() or bool(x.shape.is_fully_defined())


def _has_static_channels(x: tf.Tensor, *_: tf.Tensor | None, **attrs: Any) -> bool:
    return not tracing_for_xla() or x.shape[attrs["axis"]] is not None


def _batched_inputs(_: tf.Operation, varies: list[bool]) -> Sequence[int] | None:
    """The kernel has one set of weights and moments. Measured ones vary wherever x does."""
    return None if any(varies[1:]) else [0]


_ATTRS = ("axis", "epsilon", "activation")
BATCH_MOMENTS = Op(
    "BatchMoments",
    ("axis", "epsilon"),
    _stock_moments,
    lambda *_: None,
    float_attrs=("epsilon",),
    kernel_takes=_has_static_shape,
)
BATCH_NORM = Op(
    "BatchNorm",
    _ATTRS,
    _stock,
    _gradient,
    _batched_inputs,
    float_attrs=("epsilon",),
    call_kernel=_call_kernel,
    kernel_takes=_has_static_channels,
)
_BATCH_NORM_GRAD = Op("BatchNormGrad", _ATTRS, _stock_gradient, float_attrs=("epsilon",))
