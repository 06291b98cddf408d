"""Lets an exported search notice that a converter has quantised it.

A converter that starts from a SavedModel runs none of our code, and may store every large constant
in int8 or float16. The search would then be that of other keys. So the graph holds one more
constant, a *canary*, which it reads as it reads the keys, and whose value neither type can hold.
"""

import numpy as np
import tensorflow as tf

# float16 has 11 bits. int8 has steps of about a hundredth of the largest value in a row or column.
_VALUE = 2**12 + 1
_LARGEST = 2**15
# LiteRT leaves a constant of fewer than 1,024 elements in float32.
_CANARY = np.where(np.eye(32, dtype=bool)[::-1], _LARGEST, _VALUE).astype(np.float32)


def unless_keys_are_rounded(indices: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """The `(N, k)` indices that a search has found, or -1 throughout."""
    # The canary is a constant only where the keys are. Keys that are an input are never rounded.
    zero_from_keys = tf.reduce_sum(tf.cast(tf.abs(tf.gather(keys, 0)) < 0, tf.float32))
    # Its rows depend on the queries, or the converter would read them before it rounds.
    rows = tf.minimum(tf.reduce_max(indices, 1) + 1, 1)
    values = tf.gather(_CANARY + zero_from_keys, rows)[:, :1]
    return tf.where(tf.equal(tf.cast(values, tf.int32), _VALUE), indices, tf.constant(-1, tf.int64))
