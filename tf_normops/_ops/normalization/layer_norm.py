"""layer_norm and rms_norm."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.adjacent_axes import over_adjacent_axes
from tf_normops._ops.normalization.standardization import call_with_default_weights
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import tracing_for_xla, unconverted
from tf_normops._stock.standardize import rms_normalized, standardized
from tf_normops._stock.vectors import Vectors
from tf_normops._tensors import pull_back, size
from tf_normops._types import TensorLike, Tensors


@unconverted
def layer_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    axis: int | Sequence[int] = -1,
    epsilon: float | tf.Tensor = 1e-3,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Layer normalisation: `(x - mean) / sqrt(variance + epsilon) * scale + offset`.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 1 or more.
        scale: Optional, with the sizes of `axis` in ascending order. It has the dtype of `x`, or
            float32 beside a 16-bit `x`.
        offset: Optional, like `scale`.
        axis: The axis or axes that the mean and the variance are taken over.
        epsilon: Finite and not negative.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`. A constant vector gives exactly `offset`.

    >>> print(tf_normops.layer_norm([[1.0, 3.0], [10.1, 10.1]], epsilon=1e-12).numpy())
    [[-1.  1.]
     [ 0.  0.]]
    """
    weights = {"scale": scale, "offset": offset}
    return _over_axes("layer_norm", LAYER_NORM, x, weights, axis, epsilon, name)


@unconverted
def rms_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    axis: int | Sequence[int] = -1,
    epsilon: float | tf.Tensor = 1e-6,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """Root mean square normalisation: `x / sqrt(mean(x²) + epsilon) * scale`.

    The arguments and the result are as in `layer_norm`.

    >>> print(tf_normops.rms_norm([[1.0, 7.0]], scale=[10.0, 5.0]).numpy().round(3))
    [[2. 7.]]
    """
    return _over_axes("rms_norm", RMS_NORM, x, {"scale": scale}, axis, epsilon, name)


def _over_axes(
    function: str,
    op: Op,
    x: TensorLike,
    weights: dict[str, TensorLike | None],
    axis: int | Sequence[int],
    epsilon: float | tf.Tensor,
    name: str | None,
) -> tf.Tensor:
    x = arguments.float_tensor(function, "x", x)
    axes = arguments.some_axes(function, axis, x.shape)
    epsilon = arguments.epsilon_or_tensor(function, epsilon)
    checked = [arguments.weight(function, *item, x, axes) for item in weights.items()]

    def normalize(x: tf.Tensor, first_axis: int, name: str | None) -> Tensors:
        return op(x, *checked, axis=first_axis, num_axes=len(axes), epsilon=epsilon, name=name)

    return over_adjacent_axes(function, normalize, x, axes, name)[0]


def _stock_layer_norm(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    *,
    axis: int,
    num_axes: int,
    epsilon: float | tf.Tensor,
    target: Target,
) -> Tensors:
    axes = list(range(axis, axis + num_axes))
    weights = _along(axes, x, scale), _along(axes, x, offset)
    return [standardized(x, *weights, Vectors(axes), epsilon, target).y]


def _stock_rms_norm(
    x: tf.Tensor,
    scale: tf.Tensor | None,
    *,
    axis: int,
    num_axes: int,
    epsilon: float | tf.Tensor,
    target: Target,
) -> Tensors:
    axes = list(range(axis, axis + num_axes))
    return [rms_normalized(x, _along(axes, x, scale), Vectors(axes), epsilon, target)]


def _along(axes: list[int], x: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor | None:
    """The weight in a shape that broadcasts along these axes of x."""
    if weight is None:
        return None
    sizes = [size(x, axis) for axis in axes]
    if x.shape.rank is None:
        later_axes = tf.rank(x) - 1 - axes[-1] % tf.rank(x)
        return tf.reshape(weight, tf.concat([sizes, tf.ones([later_axes], tf.int32)], 0))
    later_axes = x.shape.rank - 1 - axes[-1] % x.shape.rank
    return tf.reshape(weight, sizes + [1] * later_axes)


def _batched_inputs(_: tf.Operation, varies: list[bool]) -> Sequence[int] | None:
    """The kernels have one set of weights for all examples."""
    return None if any(varies[1:]) else [0]


def _has_static_counts(x: tf.Tensor, *_: object, axis: int, num_axes: int, **__: object) -> bool:
    """XLA pads an axis whose size depends on data, and the kernel would count the padding."""
    if not tracing_for_xla():
        return True
    return x.shape.rank is not None and bool(x.shape[axis:][:num_axes].is_fully_defined())


def _record(name: str, stock: Callable[..., Tensors], has_offset: bool) -> Op:
    """Its gradient op gets one too."""
    attrs = ("axis", "num_axes", "epsilon")

    def stock_gradient(x: tf.Tensor, scale: tf.Tensor, dy: tf.Tensor, **attrs: Any) -> Tensors:
        # No gradient depends on the offset, so the gradient op does not take it.
        inputs = [x, scale, tf.zeros_like(scale)] if has_offset else [x, scale]
        return pull_back(functools.partial(stock, **attrs), inputs, [dy])

    gradient_op = Op(f"{name}Grad", attrs, stock_gradient, float_attrs=("epsilon",))

    def gradient(op: tf.Operation, dy: tf.Tensor) -> Tensors:
        return list(gradient_op.raw(op.inputs[0], op.inputs[1], dy, *attrs_of(op, *attrs)))

    return Op(
        name,
        attrs,
        stock,
        gradient,
        _batched_inputs,
        float_attrs=("epsilon",),
        call_kernel=call_with_default_weights,
        kernel_takes=_has_static_counts,
    )


LAYER_NORM = _record("LayerNorm", _stock_layer_norm, has_offset=True)
RMS_NORM = _record("RmsNorm", _stock_rms_norm, has_offset=False)
