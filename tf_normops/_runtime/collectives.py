"""A sum over replicas by a collective op, through TensorFlow's private API.

Replicas meet by two keys: that of their *group* of devices, and that of the op's *instance*. The
process remembers for good which shape and dtype a pair of keys first had. TensorFlow's own keys
begin anew with each strategy, and stay the same throughout a traced loop. So they will not do for a
tensor whose size changes with the batch.

Here each strategy has a group of its own. A tensor is padded to one of a few lengths, and that
length and the dtype are part of the instance's key, which therefore never gets a second meaning.
The rest of the key is a serial number, which keeps apart the sums that are under way together.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.distribute.cross_device_utils import CollectiveKeys
from tensorflow.python.ops.collective_ops import all_reduce_v2

from tf_normops._runtime.tracing import tracing_for_xla
from tf_normops._tensors import HOST

_DTYPES = (tf.float32, tf.float64, tf.int64)
# Each is 9 % more than the one before, up to the largest int32.
_LENGTHS = np.unique(np.geomspace(1, 2**31 - 1, 8 * 31).round().astype(np.int32))
# The serial numbers wrap round, which bounds what the process has to remember.
_SERIAL_NUMBERS = 4096
_RING = tf.distribute.experimental.CommunicationOptions(
    implementation=tf.distribute.experimental.CommunicationImplementation.RING
)

# TensorFlow counts its groups from 1. All workers run one program, and so draw the same keys.
_group_keys = itertools.count(2**30)
# For each strategy, a launcher for each of this worker's replicas.
_launchers: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def collective_sum() -> Callable[[tf.Tensor], tf.Tensor] | None:
    """In a replica's trace, the sum of a float32, float64 or int64 tensor over all replicas.

    It is None for a strategy that has no collectives. It is also None eagerly, where the replicas
    take turns and the first would wait for ever.
    """
    extended = tf.distribute.get_strategy().extended
    chosen = getattr(extended, "_cross_device_ops", None)
    # A MirroredStrategy has collectives in reserve, whatever the user has chosen.
    collectives = getattr(extended, "_collective_ops", chosen)
    if tf.executing_eagerly() or not isinstance(collectives, CollectiveAllReduce):
        return None
    replica = extended._get_local_replica_id(tf.distribute.get_replica_context()._replica_id)
    if tracing_for_xla():  # which has collectives of its own, and needs no keys
        return collectives._launchers[replica].all_reduce  # type: ignore[no-any-return]
    if extended not in _launchers:
        _launchers[extended] = _new_launchers(collectives, chosen is collectives)
    return functools.partial(_sum, _launchers[extended][replica])


def _new_launchers(theirs: CollectiveAllReduce, are_chosen: bool) -> list[Any]:
    # A user who has chosen other cross_device_ops may have no NCCL that works.
    options = theirs._options if are_chosen else _RING
    keys = CollectiveKeys(next(_group_keys))
    ours = CollectiveAllReduce(theirs._devices, theirs._group_size, options, keys)
    # NCCL hangs unless every device launches its collectives, of all groups, in one order.
    for own, other in zip(ours._launchers, theirs._launchers, strict=True):
        own._ordering_token = other._ordering_token
    return list(ours._launchers)


def _sum(launcher: Any, tensor: tf.Tensor) -> tf.Tensor:
    # It is drawn anew at each call of the traced function, for all replicas at once.
    serial_number = launcher._next_instance_key()
    size = tf.size(tensor)
    with tf.device(HOST):
        length_number = tf.reduce_sum(tf.cast(size > _LENGTHS, tf.int32))
        padding = tf.gather(_LENGTHS, length_number) - size
        key = serial_number % _SERIAL_NUMBERS * len(_LENGTHS) + length_number
        key = key * len(_DTYPES) + _DTYPES.index(tensor.dtype)
    with tf.device(launcher._device):
        total = all_reduce_v2(
            tf.pad(tf.reshape(tensor, [-1]), [[0, padding]]),
            launcher._group_size,
            launcher._group_key,
            key,
            communication_hint=launcher._options.implementation.value,
            timeout=launcher._options.timeout_seconds,
            ordering_token=launcher._get_ordering_token(),
        )
        return tf.reshape(total[:size], tf.shape(tensor))
