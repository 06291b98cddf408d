"""Semi-hard mining in stock ops.

Once the triplets are chosen, the loss is linear in the distances. So the choice is made without a
gradient, and all that is kept of it is one matrix of slopes.
"""

import math

import tensorflow as tf

from tf_normops._tensors import int64

# Up to so many positives to an anchor, a pass over the matrix for each is faster than sorting.
_FEW_POSITIVES = 16
# The rows are sorted in so many blocks, so that the search's tensors add up to about one matrix.
_BLOCKS = 8


def semihard_slopes(
    distances: tf.Tensor, positive: tf.Tensor, negative: tf.Tensor, margin: tf.Tensor
) -> tf.Tensor:
    """For each triplet that is within the margin, +1 at its positive and -1 at its negative."""
    rows = _Rows(tf.stop_gradient(distances), positive, negative, tf.stop_gradient(margin))
    max_positives = tf.reduce_max(tf.math.count_nonzero(positive, 1, dtype=tf.int32))
    slopes = tf.cond(
        max_positives <= _FEW_POSITIVES,
        lambda: tf.stop_gradient(rows.by_scanning(max_positives)),
        lambda: tf.stop_gradient(rows.by_sorting()),
    )
    return tf.ensure_shape(tf.stop_gradient(slopes), distances.shape)


class _Rows:
    def __init__(
        self, distances: tf.Tensor, positive: tf.Tensor, negative: tf.Tensor, margin: tf.Tensor
    ) -> None:
        self.distances = distances
        self.positive = positive
        self.negative = negative
        self.margin = margin

    def by_scanning(self, max_positives: tf.Tensor) -> tf.Tensor:
        size = tf.shape(self.distances)[0]
        width = tf.minimum(size, _FEW_POSITIVES)
        is_positive, positives = tf.math.top_k(tf.cast(self.positive, tf.float32), width)
        reach = _take(self.distances, positives)
        negatives = tf.where(self.negative, self.distances, -math.inf)

        def choose(j: tf.Tensor, chosen: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            beyond = tf.where(negatives > tf.gather(reach, [j], axis=1), negatives, math.inf)
            nearest = _first_largest(-beyond)
            found = tf.equal(tf.range(width), j) & (_take(beyond, nearest) < math.inf)
            return j + 1, tf.where(found, nearest, chosen)

        farthest = _first_largest(negatives) + tf.zeros_like(positives)
        _, chosen = tf.while_loop(
            lambda j, _: j < max_positives, choose, (0, farthest), parallel_iterations=1
        )
        active = self._active(is_positive > 0, reach, _take(self.distances, chosen))
        columns = tf.concat([int64(positives), int64(chosen)], 1)
        return _scatter(tf.concat([active, -active], 1), columns, size)

    def by_sorting(self) -> tf.Tensor:
        size = tf.shape(self.distances)[0]
        block_rows = (size + _BLOCKS - 1) // _BLOCKS

        def block(index: tf.Tensor) -> tf.Tensor:
            rows = tf.minimum(index * block_rows + tf.range(block_rows), size - 1)
            distances, positive, negative = (
                tf.gather(matrix, rows) for matrix in (self.distances, self.positive, self.negative)
            )
            negated, order = tf.math.top_k(-tf.where(negative, distances, math.inf), size)
            last = tf.math.count_nonzero(negative, 1, keepdims=True, dtype=tf.int32) - 1
            places = tf.minimum(_first_above(-negated, distances), tf.maximum(last, 0))
            active = self._active(positive, distances, -_take(negated, places))
            return active - _scatter(active, _take(order, places), size)

        dtype = self.distances.dtype
        blocks = tf.map_fn(
            block, tf.range(_BLOCKS), fn_output_signature=dtype, parallel_iterations=1
        )
        return tf.reshape(blocks, [_BLOCKS * block_rows, size])[:size]

    def _active(self, is_triplet: tf.Tensor, positive: tf.Tensor, negative: tf.Tensor) -> tf.Tensor:
        return tf.cast(is_triplet & (self.margin + positive - negative > 0), positive.dtype)


def _first_largest(rows: tf.Tensor) -> tf.Tensor:
    """Its column in each row. Unlike tf.argmax, top_k is sure to take the first of a tie."""
    return tf.math.top_k(rows, tf.minimum(tf.shape(rows)[1], 1)).indices


def _flat_places(columns: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    rows = tf.cast(tf.range(tf.shape(columns)[0]), tf.int64)
    return rows[:, None] * tf.cast(width, tf.int64) + tf.cast(columns, tf.int64)


def _take(matrix: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Each row's own columns. Through the flat matrix, it is cheaper than a batched gather."""
    return tf.gather(tf.reshape(matrix, [-1]), _flat_places(columns, tf.shape(matrix)[1]))


def _scatter(values: tf.Tensor, columns: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    shape = tf.stack([tf.shape(values)[0], width])
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    return tf.reshape(
        tf.math.unsorted_segment_sum(values, _flat_places(columns, width), size), shape
    )


def _first_above(rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """For each value, the column of the first larger element of its sorted row, or else the last.

    A binary search, since under XLA tf.searchsorted compares all with all.
    """

    def halve(before: tf.Tensor, left: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        half = left // 2
        # A product, because tf.where would branch unpredictably.
        return before + half * tf.cast(_take(rows, before + half) <= values, tf.int32), left - half

    start = tf.zeros_like(values, tf.int32) - 1, tf.shape(rows)[1]
    return tf.while_loop(lambda _, left: left > 1, halve, start, maximum_iterations=32)[0] + 1
