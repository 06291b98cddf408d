"""What the batch-wise losses do under tf.distribute. It is all built on a sum over replicas."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_normops._runtime.call_stack import keeping_added_losses
from tf_normops._runtime.collectives import collective_sum
from tf_normops._runtime.tracing import tracing_for_xla, unconverted
from tf_normops._tensors import COMPUTE_DTYPES, size, with_shape


def replica_count() -> int:
    """The replicas that are running this code together; 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context()
    if context is None:
        return 1
    return int(context.num_replicas_in_sync)


def replica_number() -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return tf.cast(0 if context is None else context.replica_id_in_sync_group, tf.int64)


def summed(tensor: tf.Tensor) -> tf.Tensor:
    """The sum over the replicas, which each of them gets.

    TensorFlow's own all_reduce hands over to the other replicas' threads. Those share each Keras
    layer's list of added losses, and would overwrite this replica's. XLA cannot hand over at all.
    """
    if replica_count() == 1:
        return tensor
    add_up = collective_sum()
    if add_up is None:
        with keeping_added_losses():
            return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    @tf.custom_gradient
    @unconverted
    def differentiable(tensor: tf.Tensor) -> Any:
        return add_up(tensor), unconverted(lambda upstream: summed(tf.convert_to_tensor(upstream)))

    if tensor.dtype.is_floating:
        return differentiable(tensor)
    return add_up(tensor)


def gathered(tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The rows of all replicas, in their order, and where this replica's own begin.

    The tensors have equally many rows. A gradient goes back to the row's own replica.
    """
    if replica_count() == 1:
        return list(tensors), tf.zeros([], tf.int64)
    before, after = _rows_of_other_replicas(tensors[0])

    def gather(tensor: tf.Tensor) -> tf.Tensor:
        # Not every collective adds 16-bit types.
        wide = tf.cast(tensor, COMPUTE_DTYPES.get(tensor.dtype, tensor.dtype))
        padding = tf.pad(tf.stack([[before, after]]), [[0, tensor.shape.rank - 1], [0, 0]])
        whole = tf.cast(summed(tf.pad(wide, padding)), tensor.dtype)
        return with_shape(whole, [None, *tensor.shape[1:]])

    return [gather(tensor) for tensor in tensors], before


def _rows_of_other_replicas(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The number of rows on the replicas before this one, and on those after it."""
    own = tf.cast(size(tensor), tf.int64)
    number = replica_number()
    if tracing_for_xla():  # whose shapes cannot depend on another replica, so all must be equal
        return own * number, own * (replica_count() - 1 - number)
    replicas = tf.range(replica_count(), dtype=tf.int64)
    counts = summed(own * tf.cast(tf.equal(replicas, number), tf.int64))
    before = tf.reduce_sum(counts * tf.cast(replicas < number, tf.int64))
    return before, tf.reduce_sum(counts) - before - own


def as_function_result(loss: tf.Tensor) -> tf.Tensor:
    """On several replicas a scalar loss gets shape (1,), since Keras divides no scalar by them."""
    if replica_count() == 1:
        return loss
    return tf.reshape(loss, [1])
