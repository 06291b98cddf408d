"""Lets the stock forms take a batch whose size depends on data, as after tf.boolean_mask.

XLA keeps such a batch in a buffer of the largest size that it may have, and cannot size blocks or
loops by the batch itself. So a stock form works on the whole buffer, as the kernels do
(cc/xla/lowering.cc). It fills the unused part with rows that change nothing, and drops their
results.
"""

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from tf_normops._runtime.gradients import unrecorded, with_gradient
from tf_normops._runtime.targets import Target
from tf_normops._tensors import maximum, size, with_shape


def padded_to_max_size(tensor: tf.Tensor, target: Target, filler: float | None = None) -> tf.Tensor:
    """Under XLA, the whole buffer. Its unused rows hold `filler`, or else anything.

    An empty batch gets one such row, since XLA compiles even a loop that runs no turn, and refuses
    to pick or put rows in an empty tensor.
    """
    if tensor.shape[0] or not target.under_xla:
        return tensor
    count = size(tensor)
    later_axes = tensor.shape.rank - 1
    with unrecorded():
        whole = gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, 0)
        whole.set_shape(tensor.shape)
        whole = tf.pad(whole, [[0, maximum(1 - size(whole), 0)]] + [[0, 0]] * later_axes)
    if tensor.dtype.is_floating:
        (whole,) = with_gradient([whole], [tensor], lambda dwhole: [dwhole[:count]])
    if filler is None:
        return whole
    used = tf.reshape(tf.range(size(whole)) < count, [-1] + [1] * later_axes)
    return tf.where(used, whole, tf.constant(filler, tensor.dtype))


def as_many_as(results: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """The results of `rows` alone, without those of any rows that were added to them."""
    known = rows.shape[0] is not None and results.shape[0] == rows.shape[0]
    if known:
        return results
    return results[: size(rows)]


def never_empty(tensor: tf.Tensor, filler: float = 0) -> tf.Tensor:
    """The tensor, or one row of `filler` if it has no rows.

    TensorFlow has oneDNN fuse a matmul with its bias, and that ends the process on an empty matrix.
    """
    if tensor.shape[0]:
        return tensor
    padding = [[0, maximum(1 - size(tensor), 0)]] + [[0, 0]] * (tensor.shape.rank - 1)
    return with_shape(tf.pad(tensor, padding, constant_values=filler), [None, *tensor.shape[1:]])
