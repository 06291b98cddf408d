"""Checks of values, which may be known only at run time."""

import math
from typing import Any

import numpy as np
import tensorflow as tf


def require(valid: Any, message: str, values: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
    """`result`, or an error that ends with the first of `values` that is not `valid`.

    XLA drops assertions, so there `result` and its gradients become NaN.
    """
    known = tf.get_static_value(valid)
    if known is not None and np.all(known):
        return result
    if known is not None and (constant := tf.get_static_value(values)) is not None:
        raise ValueError(f"{message} {np.ravel(constant)[np.argmin(known)]}")
    valid = tf.convert_to_tensor(valid)
    holds = tf.reduce_all(valid)
    # One more value, so that there is a first even in an empty batch.
    flat = tf.concat([tf.reshape(values, [-1]), tf.zeros([1], values.dtype)], 0)
    first = tf.argmax(tf.concat([tf.cast(~tf.reshape(valid, [-1]), tf.int32), [0]], 0))
    assertion = tf.raw_ops.Assert(condition=holds, data=[message, tf.stop_gradient(flat)[first]])
    with tf.control_dependencies([assertion]):
        return result * tf.where(holds, tf.ones([], result.dtype), math.nan)
