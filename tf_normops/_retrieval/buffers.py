"""Large tensors that are filled in place. On the host they are NumPy's memory."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_normops._runtime.eager import array_view
from tf_normops._tensors import HOST
from tf_normops._types import Column

_ALIGNMENT = 64  # which TensorFlow's kernels rely on


def is_host(device: str) -> bool:
    """Whether NumPy can reach this device's tensors without copying them."""
    return device.endswith(HOST)


def zeros(shape: Sequence[int], dtype: tf.DType, device: str) -> tf.Tensor:
    """A tensor that `write_rows` may fill.

    Unlike TensorFlow's own memory on the host, the part that is never written takes none, and all
    of it goes back to the system when it is freed.
    """
    if is_host(device) and 0 not in shape:
        return _shared(_aligned(np.zeros, shape, np.dtype(dtype.as_numpy_dtype)))
    with tf.device(device):
        return tf.zeros(shape, dtype)


def copy_of(array: np.ndarray, device: str) -> tf.Tensor:
    """tf.constant would take several times as long, for a mask of a million rows."""
    copy = _aligned(np.empty, array.shape, array.dtype)
    copy[...] = array
    if is_host(device):
        return _shared(copy)
    with tf.device(device):
        return tf.identity(_shared(copy))


def _aligned(
    allocate: Callable[..., np.ndarray], shape: Sequence[int], dtype: np.dtype
) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = allocate(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _shared(array: np.ndarray) -> tf.Tensor:
    if array.dtype.name == "bfloat16":  # which NumPy cannot hand over
        with tf.device(HOST):
            return tf.bitcast(_shared(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def take_rows(column: Column, rows: slice | np.ndarray) -> Column:
    """Of a tensor, an array or an entry of a file. A GPU's rows stay on the GPU."""
    if not isinstance(column, tf.Tensor):
        return column[rows]
    if is_host(column.device):
        # NumPy gathers them, since glibc often fails to reuse TensorFlow's aligned blocks. Saving
        # would then leave a whole copy of the keys behind in the heap.
        return array_view(column)[rows]
    with tf.device(column.device):
        if isinstance(rows, slice):
            return column[rows]
        return tf.gather(column, rows)


def write_rows(column: tf.Tensor, first: int, rows: tf.Tensor | np.ndarray) -> None:
    """Into the tensor's own memory. A scatter would make its variable copy it at every read."""
    if not column.shape.num_elements():
        return
    end = first + len(rows)
    if is_host(column.device):
        if isinstance(rows, tf.Tensor):
            array_view(column)[first:end] = array_view(rows)
        else:
            array_view(column)[first:end] = rows
        return
    with tf.device(column.device):
        tf.raw_ops.InplaceUpdate(x=column, i=np.arange(first, end, dtype=np.int32), v=rows)
