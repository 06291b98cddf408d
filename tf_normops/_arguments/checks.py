"""Checks of values, which may be known only at run time."""

import functools
import math

import numpy as np
import tensorflow as tf

from tf_normops._types import TensorLike


class Checks:
    """Gathers the checks of one call. Those that cannot be made at once take effect in `guard`."""

    def __init__(self, function: str) -> None:
        self.function = function
        self._conditions: list[tf.Tensor] = []
        self._assertions: list[tf.Operation] = []

    def require(self, valid: TensorLike, rule: str, values: TensorLike) -> None:
        """The error is `rule`, followed by the first of `values` that is not `valid`."""
        message = f"{self.function}: {rule}"
        known = tf.get_static_value(valid)
        if known is not None and np.all(known):
            return
        if known is not None and (constant := tf.get_static_value(values)) is not None:
            raise ValueError(f"{message} {np.ravel(constant)[np.argmin(known)]}")
        valid = tf.convert_to_tensor(valid)
        values = tf.stop_gradient(values)
        if valid.shape.rank != 0:
            values = _first_invalid(valid, values)
            valid = tf.reduce_all(valid)
        self._conditions.append(valid)
        self._assertions.append(tf.raw_ops.Assert(condition=valid, data=[message, values]))

    def guard(self, result: tf.Tensor) -> tf.Tensor:
        """`result`, once every check has passed.

        XLA drops assertions, so there a float result and its gradients become NaN instead.
        """
        if not self._conditions:
            return result
        with tf.control_dependencies(self._assertions):
            if not result.dtype.is_floating:
                return tf.identity(result)
            return result * tf.where(self._passed(), tf.ones([], result.dtype), math.nan)

    def guard_indices(self, indices: tf.Tensor) -> tf.Tensor:
        """Where nothing can raise, a call that fails a check finds nothing: each index is -1."""
        if not self._conditions:
            return indices
        return tf.where(self._passed(), indices, tf.constant(-1, indices.dtype))

    def _passed(self) -> tf.Tensor:
        return functools.reduce(tf.logical_and, self._conditions)


def _first_invalid(valid: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    # One more value follows, so that there is a first even in an empty batch.
    values = tf.concat([tf.reshape(values, [-1]), tf.zeros([1], values.dtype)], 0)
    first = tf.argmin(tf.concat([tf.cast(tf.reshape(valid, [-1]), tf.float32), [0.0]], 0))
    # Not values[first]: XLA takes all that a slice's bounds depend on for constants, and would
    # compile the function again for each new batch.
    return tf.gather(values, first)
