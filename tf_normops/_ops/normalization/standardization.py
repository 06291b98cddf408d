"""What the records of layer, RMS and group normalisation have in common."""

from typing import Any

import tensorflow as tf

from tf_normops._runtime.op import Kernel
from tf_normops._tensors import COMPUTE_DTYPES, size
from tf_normops._types import Tensors


def call_with_default_weights(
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
