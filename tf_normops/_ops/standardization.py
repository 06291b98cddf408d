"""What the records of layer, RMS and group normalisation have in common."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_normops._runtime import batching
from tf_normops._runtime.op import Kernel, Op
from tf_normops._runtime.private_api import attrs_of, tracing_for_xla
from tf_normops._tensors import COMPUTE_DTYPES, pull_back, size
from tf_normops._types import Tensors


def standardization_op(
    name: str,
    attrs: tuple[str, ...],
    stock: Callable[..., Tensors],
    has_offset: bool,
    batched_inputs: batching.Rule | None = None,
) -> Op:
    """The record of an op on x, a scale and perhaps an offset. Its gradient op gets one too."""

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
        batched_inputs,
        float_attrs=("epsilon",),
        call_kernel=_with_default_weights,
        kernel_takes=_has_static_counts,
    )


def _has_static_counts(x: tf.Tensor, *_: tf.Tensor | None, **attrs: Any) -> bool:
    """XLA pads an axis whose size depends on data, and the kernel would count the padding."""
    if not tracing_for_xla():
        return True
    if x.shape.rank is None:
        return False
    if "groups" in attrs:
        averaged = x.shape[1:]
    else:
        averaged = x.shape[attrs["axis"] :][: attrs["num_axes"]]
    return bool(averaged.is_fully_defined())


def _with_default_weights(
    kernel: Kernel, x: tf.Tensor, *weights: tf.Tensor | None, **attrs: Any
) -> Tensors:
    """A scale of ones and an offset of zeros, where they are None."""
    axes = range(attrs["axis"], attrs["axis"] + attrs.get("num_axes", 1))
    filled = []
    for weight, default in zip(weights, (tf.ones, tf.zeros), strict=False):
        if weight is None:
            weight = default([size(x, axis) for axis in axes], COMPUTE_DTYPES[x.dtype])
        filled.append(weight)
    return kernel(x, *filled, **attrs)
