"""The search within a radius, in stock ops.

A matmul estimates each key's similarity. The pairs that its error leaves possible are measured.
"""

import math

import tensorflow as tf

from tf_normops._stock.blocks import Block, over_blocks
from tf_normops._stock.bounds import never_empty
from tf_normops._stock.metrics import between_rows
from tf_normops._stock.similarity import (
    TF32_ERROR,
    Similarity,
    key_squares,
    least_square,
    summation_error,
)
from tf_normops._tensors import Tensors, ceil_div, in_compute_type, most, size, with_shape

_BLOCK_ELEMENTS = 2**24


def pairs_within(
    queries: tf.Tensor,
    keys: tf.Tensor,
    radius: tf.Tensor,
    max_pairs: tf.Tensor,
    exclude_self: bool,
    metric: str,
) -> Tensors:
    """The distance, query and key of each, query after query and each one's best first.

    Once it has found more than `max_pairs`, it looks at no more queries.
    """
    # A point of NaN is within no radius.
    queries, keys = (never_empty(in_compute_type(side), math.nan) for side in (queries, keys))
    squares = key_squares(keys, metric)
    # A key whose square has overflowed has no estimate, and so is always measured.
    squares = tf.where(squares < math.inf, squares, math.nan)
    longest = tf.sqrt(tf.reduce_max(tf.where(squares >= 0, squares, 0)) + least_square(keys))
    block_rows = most(_BLOCK_ELEMENTS // size(keys), 1)

    def candidates(first: tf.Tensor) -> tf.Tensor:
        points = queries[first : first + block_rows]
        similarity, edge = Similarity(points, metric, longest), tf.fill([size(points), 1], radius)
        estimates = similarity.estimates(
            lambda x, y: tf.matmul(x, y, transpose_b=True),
            keys,
            squares,
            tf.ones_like(squares, tf.bool),
        )
        error = summation_error(keys) * similarity.size_of_terms(edge) + least_square(keys)
        least = similarity.exact(edge) - (error + TF32_ERROR * similarity.product_size(edge))
        possible = ~(estimates < least) | tf.math.is_nan(squares)
        return tf.where(possible) + tf.cast(tf.stack([first, 0]), tf.int64)

    def next_block(
        block: tf.Tensor, total: tf.Tensor, found: list[tf.TensorArray]
    ) -> tuple[object, ...]:
        pairs = candidates(block * block_rows)
        distances = _measured(queries, keys, pairs, metric)
        worseness, limit = (-distances, -radius) if metric == "dot" else (distances, radius)
        near = worseness <= limit
        if exclude_self:
            near &= tf.not_equal(pairs[:, 0], pairs[:, 1])
        order = tf.reshape(tf.where(near), [-1])
        for sort_key in (worseness, pairs[:, 0]):  # top_k is stable
            order = tf.gather(
                order, tf.math.top_k(-tf.gather(sort_key, order), size(order)).indices
            )
        found = [
            array.write(block, tf.gather(values, order))
            for array, values in zip(found, (distances, pairs[:, 0], pairs[:, 1]), strict=True)
        ]
        return block + 1, total + tf.size(order, tf.int64), found

    blocks = ceil_div(size(queries), block_rows)
    arrays = [
        tf.TensorArray(dtype, 0, True, infer_shape=False, element_shape=[None])
        for dtype in (keys.dtype, tf.int64, tf.int64)
    ]
    _, _, arrays = tf.while_loop(
        lambda block, total, _: (block < blocks) & (total <= max_pairs),
        next_block,
        (tf.constant(0), tf.zeros([], tf.int64), arrays),
        parallel_iterations=1,
    )
    return [with_shape(array.concat(), [None]) for array in arrays]


def _measured(queries: tf.Tensor, keys: tf.Tensor, pairs: tf.Tensor, metric: str) -> tf.Tensor:
    def step(block: Block, _: Tensors) -> tuple[Tensors, Tensors]:
        query, key = tf.unstack(block.take(pairs), 2, 1)
        return [between_rows(tf.gather(queries, query), tf.gather(keys, key), metric)], []

    block_pairs = most(_BLOCK_ELEMENTS // most(size(keys, 1), 1), 1)
    return over_blocks(step, size(pairs), block_pairs)[0][0]
