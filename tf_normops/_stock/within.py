"""The search within a radius, in stock ops.

A matmul estimates each key's similarity. The pairs that its error leaves possible are measured.
"""

import math

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._stock.blocks import Block, over_blocks
from tf_normops._stock.bounds import never_empty
from tf_normops._stock.metrics import between_rows
from tf_normops._stock.similarity import (
    TF32_ERROR,
    Similarity,
    key_squares,
    min_safe_square,
    plain_matmul,
    summation_error,
)
from tf_normops._tensors import in_compute_type, int64, maximum, size, with_shape
from tf_normops._types import Tensors

_BLOCK_ELEMENTS = 2**24


def pairs_within(
    queries: tf.Tensor,
    keys: tf.Tensor,
    radius: tf.Tensor,
    max_pairs: tf.Tensor,
    exclude_self: bool,
    metric: str,
    target: Target,
) -> Tensors:
    """The distance, query and key of each, query after query and each one's best first.

    Once it has found more than `max_pairs`, it searches for no more queries.
    """
    # A point of NaN is within no radius.
    queries, keys = (never_empty(in_compute_type(side), math.nan) for side in (queries, keys))
    squares = key_squares(keys, metric)
    # A key whose square has overflowed has no estimate, and so is always measured.
    squares = tf.where(squares < math.inf, squares, math.nan)
    longest = tf.sqrt(tf.reduce_max(tf.where(squares >= 0, squares, 0)) + min_safe_square(keys))

    def candidates(block: Block) -> tf.Tensor:
        """The query and the key of each pair that the estimate's error leaves possible."""
        points = block.take(queries)
        similarity = Similarity(points, metric, longest)
        is_valid = tf.ones_like(squares, tf.bool)
        estimates = similarity.estimates(plain_matmul, keys, squares, is_valid)
        edge = tf.fill([size(points), 1], radius)
        error = summation_error(keys) * similarity.size_of_terms(edge) + min_safe_square(keys)
        error += TF32_ERROR * similarity.product_size(edge)
        is_possible = ~(estimates < similarity.exact(edge) - error) | tf.math.is_nan(squares)
        pairs = tf.where(is_possible) + int64(tf.stack([block.first, 0]))
        # The last block may repeat the last query.
        return tf.boolean_mask(pairs, pairs[:, 0] < int64(size(queries)))

    def step(block: Block, totals: Tensors) -> tuple[Tensors, Tensors]:
        count, *arrays = totals or _nothing_found(keys.dtype)
        no_pairs = tf.zeros([0, 2], tf.int64)
        pairs = tf.cond(count <= max_pairs, lambda: candidates(block), lambda: no_pairs)
        distances = _measured(queries, keys, pairs, metric, target)
        order = _best_first(distances, pairs, radius, exclude_self, metric)
        columns = [distances, pairs[:, 0], pairs[:, 1]]
        arrays = [
            array.write(array.size(), tf.gather(column, order))
            for array, column in zip(arrays, columns, strict=True)
        ]
        return [], [count + tf.size(order, tf.int64), *arrays]

    _, (_, *arrays) = over_blocks(
        step, size(queries), maximum(_BLOCK_ELEMENTS // size(keys), 1), target
    )
    return [with_shape(array.concat(), [None]) for array in arrays]


def _nothing_found(dtype: tf.DType) -> Tensors:
    """The number of pairs, and an array for their distances, their queries and their keys."""
    arrays = [
        tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None])
        for dtype in (dtype, tf.int64, tf.int64)
    ]
    return [tf.zeros([], tf.int64), *arrays]


def _best_first(
    distances: tf.Tensor, pairs: tf.Tensor, radius: tf.Tensor, exclude_self: bool, metric: str
) -> tf.Tensor:
    """The places of the pairs that are within the radius, query after query."""
    if metric == "dot":
        distances = -distances
        radius = -radius
    is_within = distances <= radius
    if exclude_self:
        is_within &= tf.not_equal(pairs[:, 0], pairs[:, 1])
    order = tf.reshape(tf.where(is_within), [-1])
    for sort_key in (distances, pairs[:, 0]):  # top_k is stable
        ascending = tf.math.top_k(-tf.gather(sort_key, order), size(order)).indices
        order = tf.gather(order, ascending)
    return order


def _measured(
    queries: tf.Tensor, keys: tf.Tensor, pairs: tf.Tensor, metric: str, target: Target
) -> tf.Tensor:
    def step(block: Block, _: Tensors) -> tuple[Tensors, Tensors]:
        query, key = tf.unstack(block.take(pairs), 2, 1)
        return [between_rows(tf.gather(queries, query), tf.gather(keys, key), metric)], []

    block_pairs = maximum(_BLOCK_ELEMENTS // maximum(size(keys, 1), 1), 1)
    return over_blocks(step, size(pairs), block_pairs, target)[0][0]
