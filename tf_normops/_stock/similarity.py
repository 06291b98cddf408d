"""Estimates by a matmul how good each key is for a query, and bounds the error of that.

A key's *similarity* is higher the better the key is: the product itself for "dot", the cosine, or
q·k - |k|²/2 for the Euclidean metrics. It is always a product, times a gain, plus a bias.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_normops._runtime.tracing import optimization_barrier
from tf_normops._stock.normalize import direction_and_length
from tf_normops._tensors import in_compute_type, size

# TF32 keeps 11 bits of each operand. Even if it cuts the rest off, and does not round, a product is
# off by at most this share.
TF32_ERROR = 2.0**-9
# The same for split_matmul, which has two products with a part of at most 2^-8 of a point.
SPLIT_ERROR = 2 * 2.0**-8 * TF32_ERROR


def min_safe_square(points: tf.Tensor) -> float:
    """Underflow cannot have hurt a sum of squares from here up, at any length below 2^30."""
    limits = np.finfo(points.dtype.as_numpy_dtype)
    return float(limits.tiny / limits.eps * 2**30)


def lengths(points: tf.Tensor) -> tf.Tensor:
    """The rows' lengths, which are never too small even if a square has underflowed."""
    return tf.sqrt(tf.reduce_sum(points * points, 1) + min_safe_square(points))


def key_squares(keys: tf.Tensor, metric: str) -> tf.Tensor:
    """The keys' squared lengths; inf for one whose similarity could not be trusted."""
    keys = in_compute_type(keys)
    squares = tf.reduce_sum(keys * keys, 1)
    if metric != "cosine":
        return squares
    underflows = (squares < min_safe_square(keys)) & (tf.reduce_max(tf.abs(keys), 1) > 0)
    return tf.where(underflows, tf.constant(math.inf, keys.dtype), squares)


def summation_error(points: tf.Tensor) -> float | tf.Tensor:
    """The rounding error of a sum over the coordinates, as a share of the sizes of its terms."""
    rounding = float(np.finfo(points.dtype.as_numpy_dtype).eps / 2)
    return tf.cast(size(points, 1) + 16, points.dtype) * rounding


def plain_matmul(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, y, transpose_b=True)


def split_matmul(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """x times y transposed, with nearly all the digits of float32 even under TF32.

    Each point is split into a *coarse* part of 8 bits, which any matmul holds exactly, and a *fine*
    rest. Only the small products with a fine part lose digits.
    """

    def split(points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        coarse = tf.cast(optimization_barrier(tf.cast(points, tf.bfloat16)), points.dtype)
        return coarse, points - coarse

    x_coarse, x_fine = split(x)
    y_coarse, y_fine = (x_coarse, x_fine) if y is x else split(y)
    left = tf.concat([x_fine, x_coarse, x_coarse], 1)
    right = tf.concat([y, y_fine, y_coarse], 1)
    return tf.matmul(left, right, transpose_b=True)


def precision_probes(key: tf.Tensor) -> tf.Tensor:
    """More queries, of which the second beats the first only if a matmul keeps float32's digits.

    A graph cannot ask which device runs it, nor how. But the two are equal once TF32, or a coarser
    type, has rounded them. Each has a single coordinate, so no order of summing matters. It is the
    one in which `key` is largest, and it outweighs any bias.
    """
    padded = tf.pad(key, [[0, 1]])  # for points without coordinates
    is_largest = tf.equal(tf.range(size(key)), tf.argmax(tf.abs(padded), output_type=tf.int32))
    axis = tf.where(is_largest, tf.sign(key), tf.zeros([], key.dtype))
    # With wide points, oneDNN can take three times as long for 2 to 7 rows as for 8.
    fillers = [0.0] * 5 if (key.shape[0] or 0) > 128 else []
    return tf.constant([2.0**40, 2.0**40 + 2.0**20, *fillers], key.dtype)[:, None] * axis


class Similarity:
    """The similarities for a block of queries. For a Euclidean metric, any origin will do."""

    def __init__(self, queries: tf.Tensor, metric: str, longest_key: tf.Tensor) -> None:
        self._metric = metric
        self._longest_key = longest_key
        if metric == "cosine":
            self._operand = direction_and_length(queries)[0]
        else:
            self._operand = queries
        self._lengths = lengths(queries)[:, None]

    def estimates(
        self,
        matmul: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
        keys: tf.Tensor,
        squares: tf.Tensor,
        valid: tf.Tensor,
        *,
        unit: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """In multiples of `unit`, if there is one. A key that is not `valid` gets -inf."""
        operand = self._operand
        if self._metric in ("cosine", "dot"):
            bias = tf.zeros_like(squares)
        else:
            bias = squares * -0.5
        if unit is not None:
            operand = operand / unit
            bias = bias / unit
        # XLA lets a matmul apply a gain and a bias itself only if those are finished vectors.
        products = matmul(operand, keys)
        if self._metric == "cosine":
            products *= optimization_barrier(
                1 / tf.sqrt(tf.maximum(squares, min_safe_square(squares)))
            )
        return tf.nn.bias_add(products, optimization_barrier(tf.where(valid, bias, -math.inf)))

    def largest(self) -> tf.Tensor:
        """No similarity of any finite query is larger in size."""
        sizes = self.size_of_terms() + tf.zeros_like(self._lengths)
        return tf.reduce_max(tf.where(sizes < math.inf, sizes, 0))

    def exact(self, distances: tf.Tensor) -> tf.Tensor:
        """The true similarity of keys at these distances."""
        if self._metric == "dot":
            return distances
        if self._metric == "cosine":
            return 1 - distances
        reach = self._euclidean(distances)
        return (self._lengths - reach) * (self._lengths + reach) / 2

    def product_size(self, distances: tf.Tensor) -> float | tf.Tensor:
        """A bound on |q| |k| times the gain, for a key that is as good as these distances."""
        if self._metric == "dot":
            return self._lengths * self._longest_key
        if self._metric == "cosine":
            return 1.0
        key_length = tf.minimum(self._lengths + self._euclidean(distances), self._longest_key)
        return self._lengths * key_length

    def size_of_terms(self, distances: tf.Tensor | None = None) -> float | tf.Tensor:
        """A bound on the summed sizes of the terms in a key's similarity.

        It holds for the keys that are as good as these distances, and by default for all.
        """
        if self._metric == "dot":
            return self._lengths * self._longest_key
        if self._metric == "cosine":
            return 4.0
        # A key within d of the query is no longer than |q| + d.
        if distances is None:
            key = self._longest_key
        else:
            key = self._lengths + self._euclidean(distances)
        return (self._lengths + key) * (self._lengths + key) / 2

    def _euclidean(self, distances: tf.Tensor) -> tf.Tensor:
        if self._metric == "sqeuclidean":
            return tf.sqrt(distances)
        return distances
