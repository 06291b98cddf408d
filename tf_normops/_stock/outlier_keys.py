"""The keys whose similarity a matmul cannot usefully estimate.

A key that is not finite has no estimate, and one that is far longer than the rest would loosen the
error bound for all of them. So such keys get a fixed estimate instead. It is very high, which puts
them on every shortlist, where they are measured exactly. For a key with a NaN it is very low, since
that key comes last for every query.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_normops._stock.similarity import min_safe_square

# Up to so many finite keys are outliers, if their squares are so many times that of the next one.
_MAX_LONG_KEYS = 4
_LONG_SQUARE_RATIO = 16


def fixed_estimate(dtype: tf.DType) -> float:
    """The high estimate of an outlier. The low one is its negative."""
    if dtype == tf.float16:  # whose other estimates are scaled to at most 2^15
        return 1.5 * 2**15
    # LiteRT has the lowest number in place of -inf. Adding this must leave that as it is.
    limits = np.finfo(dtype.as_numpy_dtype)
    return float(limits.max * limits.eps / 8)


class OutlierKeys:
    """Finds the outliers: long keys that are `present`, and every row that is not finite.

    ONNX's converter turns a tf.where into products, which spread NaN, unless one of its choices is
    a constant inf. That is why each one here has such a choice, or only finite ones.

    Attributes:
        exist: Whether there are any.
        longest_other: At least the length of every other key that is present.
        a_long_key: The index of one of the longest keys.
    """

    def __init__(self, squares: tf.Tensor, present: tf.Tensor) -> None:
        self._has_nan = tf.not_equal(squares, squares)
        # LiteRT's converter takes a constant NaN for less than inf.
        is_finite = (squares < math.inf) & ~self._has_nan
        finite_squares = tf.where(present & is_finite, squares, -math.inf)
        count = _MAX_LONG_KEYS + 1
        largest, indices = tf.math.top_k(tf.pad(finite_squares, [[0, count]]), count)
        limit = _LONG_SQUARE_RATIO * tf.reduce_min(largest)
        self._is_outlier = ~is_finite | (finite_squares > limit)
        self.exist = tf.reduce_any(self._is_outlier)
        others = tf.where(largest <= limit, largest, -math.inf)
        self.longest_other = tf.sqrt(tf.reduce_max(others) + min_safe_square(squares))
        self.a_long_key = tf.minimum(tf.reduce_min(indices), tf.size(squares) - 1)

    def first_other(self, eligible: tf.Tensor) -> tf.Tensor:
        """The index of an eligible key that is no outlier, if there is one."""
        return tf.argmax(tf.cast(eligible & ~self._is_outlier, tf.float32))

    def with_fixed_estimates(
        self, estimates: tf.Tensor, eligible: tf.Tensor, of_keys: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """`of_keys` turns a value for each key into one for each column, as `eligible` has."""
        is_outlier = of_keys(self._is_outlier)
        high = tf.constant(fixed_estimate(estimates.dtype), estimates.dtype)
        nothing = tf.constant(-math.inf, estimates.dtype)
        fixed = tf.where(of_keys(self._has_nan), -high, high)
        return tf.maximum(
            tf.where(eligible & ~is_outlier, estimates, nothing),
            tf.where(eligible & is_outlier, fixed, nothing),
        )
