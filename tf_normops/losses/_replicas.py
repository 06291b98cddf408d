"""What the batch-wise losses do under tf.distribute."""

from collections.abc import Sequence

import tensorflow as tf


def replica_count() -> int:
    """The replicas that are running this code together; 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else int(context.num_replicas_in_sync)


def replica_number() -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    return tf.cast(0 if context is None else context.replica_id_in_sync_group, tf.int64)


def gathered(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The rows of all replicas, in their order. A gradient goes back to the row's own replica."""
    if replica_count() == 1:
        return list(tensors)
    context = tf.distribute.get_replica_context()
    # One by one: a joint gather would ask for the gradients of the integers too.
    return [
        tf.ensure_shape(context.all_gather(tensor, 0), [None, *tensor.shape[1:]])
        for tensor in tensors
    ]


def rows_before(tensor: tf.Tensor) -> tf.Tensor:
    """Where this replica's rows begin among the gathered ones."""
    counts = gathered([tf.shape(tensor, tf.int64)[:1]])[0]
    earlier = tf.range(replica_count(), dtype=tf.int64) < replica_number()
    return tf.reduce_sum(tf.where(earlier, counts, 0))


def as_function_result(loss: tf.Tensor) -> tf.Tensor:
    """On several replicas a scalar loss gets shape (1,), since Keras divides no scalar by them."""
    return loss if replica_count() == 1 else tf.reshape(loss, [1])
