"""The scales, offsets and given moments of the normalisations."""

import reprlib

import tensorflow as tf

from tf_normops._arguments.tensors import float_tensor
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import TensorLike, Tensors


def in_compute_type_of(x: tf.Tensor, function: str, argument: str, value: TensorLike) -> tf.Tensor:
    """It may also come in the type of x."""
    compute_dtype = COMPUTE_DTYPES[x.dtype]
    tensor = float_tensor(function, argument, value, compute_dtype)
    if tensor.dtype == compute_dtype:
        return tensor
    if tensor.dtype != x.dtype:
        allowed = " or ".join(dict.fromkeys([x.dtype.name, compute_dtype.name]))
        raise TypeError(
            f"{function}: {argument} has dtype {tensor.dtype.name}, but beside {x.dtype.name} x it "
            f"must be {allowed}"
        )
    return tf.cast(tensor, compute_dtype)


def weight(
    function: str, argument: str, value: TensorLike | None, x: tf.Tensor, axes: list[int]
) -> tf.Tensor | None:
    """An optional weight that spans these axes of x, in the compute type."""
    if value is None:
        return None
    tensor = in_compute_type_of(x, function, argument, value)
    expected = tuple(x.shape[axis] for axis in axes)
    if not tensor.shape.is_compatible_with(expected):
        which = f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
        raise ValueError(
            f"{function}: {argument} has shape {tensor.shape}, but must have shape {expected}, "
            f"to match {which} of x with shape {x.shape}"
        )
    return tensor


def moments(function: str, value: object, x: tf.Tensor, axis: int) -> Tensors:
    """A mean and a variance, each like a weight."""
    if not isinstance(value, list | tuple) or len(value) != 2 or any(v is None for v in value):
        raise TypeError(
            f"{function}: moments is {reprlib.repr(value)}, but must be a pair (mean, variance)"
        )
    return [
        weight(function, *item, x, [axis]) for item in zip(("mean", "variance"), value, strict=True)
    ]
