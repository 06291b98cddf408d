"""Large tensors that are filled in place, and variables that change together."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._runtime.private_api import call_unchecked, unconverted
from tf_normops._tensors import Tensors

_ALIGNMENT = 64  # which TensorFlow's kernels rely on


def zeros(shape: Sequence[int], dtype: tf.DType) -> Any:
    """An array that `as_tensor` need not copy.

    Unlike TensorFlow's own memory, the part that is never written takes none, and all of it goes
    back to the system when it is freed.
    """
    return _aligned(np.zeros, shape, np.dtype(dtype.as_numpy_dtype))


def copy_of(array: np.ndarray) -> Any:
    """Like `zeros`, but with these values."""
    copy = _aligned(np.empty, array.shape, array.dtype)
    copy[...] = array
    return copy


def _aligned(allocate: Callable[..., np.ndarray], shape: Sequence[int], dtype: np.dtype) -> Any:
    size = math.prod(shape) * dtype.itemsize
    memory = allocate(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def as_tensor(array: np.ndarray, device: str) -> tf.Tensor:
    """Of an array that `zeros` has made. On a CPU they share their memory."""
    dtype = tf.as_dtype(array.dtype)
    if array.size == 0:
        tensor = tf.zeros(array.shape, dtype)
    elif dtype == tf.bfloat16:  # which NumPy cannot hand over
        with tf.device("CPU"):
            tensor = tf.bitcast(as_tensor(array.view(np.uint16), "CPU"), dtype)
    else:
        tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    if tensor.device == device:
        return tensor
    with tf.device(device):
        return tf.identity(tensor)


def read(variable: tf.Variable) -> tf.Tensor:
    """Eagerly, and without a copy. `variable.value()` does the same in several times as long."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def write_rows(tensor: tf.Tensor, first: int, rows: Any) -> None:
    """Into the tensor's own memory. A scatter would make its variable copy it at every read."""
    if tensor.shape.num_elements():
        with tf.device(tensor.device):
            places = np.arange(first, first + len(rows), dtype=np.int32)
            tf.raw_ops.InplaceUpdate(x=tensor, i=places, v=rows)


def assign_together(variables: Sequence[tf.Variable], values: Tensors) -> None:
    """All or none: it is one call, which Ctrl-C cannot cut short, and it allocates nothing."""
    assign = _assigner(tuple(value.dtype for value in values))
    call_unchecked(assign, [*(variable.handle for variable in variables), *values])


@functools.cache
def _assigner(dtypes: tuple[tf.DType, ...]) -> Any:
    @unconverted
    def assign(*arguments: tf.Tensor) -> None:
        for handle, value in zip(arguments[: len(dtypes)], arguments[len(dtypes) :], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    specs = [tf.TensorSpec(None, dtype) for dtype in (*[tf.resource] * len(dtypes), *dtypes)]
    return tf.function(assign).get_concrete_function(*specs)
