"""Each op in stock TensorFlow ops, for export, higher derivatives and devices without our kernels.

They compute 16-bit values in float32. docs/numerics.md says what they keep of the contract.
"""

import math
from typing import Any

import tensorflow as tf

from tf_normops._arguments import COMPUTE_DTYPES

# Coordinates in a block of pairwise differences; more where the graph would grow too large.
_BLOCK, _MAX_BLOCKS = 8, 64
_KEY_BLOCK = 512


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, COMPUTE_DTYPES[x.dtype])


def _unit_and_norm(
    x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """x / d and d, in the compute type."""
    wide = _widened(x)
    least_norm = epsilon if mode == "max_norm" else epsilon**0.5
    if not tf.is_tensor(least_norm):
        least_norm = tf.constant(min(least_norm, float(wide.dtype.max)), wide.dtype)
    least_norm = tf.cast(least_norm, wide.dtype)

    # In units of the largest element no square overflows, in the value or in any derivative. The
    # result does not depend on the unit, so no gradient need flow through it.
    peak = tf.stop_gradient(tf.reduce_max(tf.abs(wide), axes, keepdims=True))
    size = tf.stop_gradient(tf.maximum(peak, least_norm))
    unit = tf.where(size > 0, size, tf.ones_like(size))
    scaled = wide / unit
    least = tf.where(size > 0, least_norm / unit, tf.ones_like(size))
    # `*` and not tf.square, or LiteRT's converter would swap in a builtin with its own epsilon.
    squares = tf.reduce_sum(scaled * scaled, axes, keepdims=True)
    square = (
        squares + least * least if mode == "add_squared" else tf.maximum(squares, least * least)
    )

    no_gradient = (peak <= 0) & (least_norm <= 1 / float(x.dtype.max))
    inverse = tf.where(no_gradient, tf.zeros_like(square), tf.math.rsqrt(square))
    return scaled * inverse, tf.sqrt(square) * size


def l2_normalize(
    x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str
) -> tuple[tf.Tensor, tf.Tensor]:
    unit, norm = _unit_and_norm(x, axes, epsilon, mode)
    return tf.cast(unit, x.dtype), norm


def is_litert_builtin(x: tf.Tensor, axes: Any, epsilon: float | tf.Tensor, mode: str) -> bool:
    """Whether this is just what L2_NORMALIZATION computes, on a tensor that it accepts."""
    if tf.is_tensor(axes) or tf.is_tensor(epsilon) or x.shape.rank not in (1, 2, 3, 4):
        return False
    defaults = epsilon == 1e-12 and mode == "max_squared" and axes in ([-1], [x.shape.rank - 1])
    return bool(defaults and x.dtype == tf.float32)


def cross_channel_norm(
    x: tf.Tensor, scale: tf.Tensor, axis: int | tf.Tensor, epsilon: float | tf.Tensor, mode: str
) -> tf.Tensor:
    unit, _ = _unit_and_norm(x, axis, epsilon, mode)
    if x.shape.rank is not None and isinstance(axis, int):
        shape = [-1] + [1] * (x.shape.rank - 1 - axis % x.shape.rank)
    else:
        later_axes = tf.rank(x) - 1 - axis % tf.rank(x)
        shape = tf.concat([[-1], tf.ones([later_axes], tf.int32)], 0)
    return tf.cast(unit * tf.reshape(scale, shape), x.dtype)


def _as_rows(x: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return x
    if x.shape[1:].is_fully_defined() and (length := x.shape[1:].num_elements()):
        return tf.reshape(x, [-1, length])
    shape = tf.shape(x, tf.int64)
    return tf.reshape(x, [shape[0], tf.reduce_prod(shape[1:])])


def squared_l2_distance(x: tf.Tensor, y: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The distances in `dtype`, and the difference."""
    difference = _as_rows(_widened(x)) - _as_rows(_widened(y))
    distances = tf.reduce_sum(difference * difference, 1, keepdims=True)
    return tf.cast(distances, dtype), tf.cast(difference, x.dtype)


def _root(squares: tf.Tensor) -> tf.Tensor:
    """The square root, with every derivative 0 at 0."""
    zero = squares <= 0
    return tf.where(
        zero, tf.zeros_like(squares), tf.sqrt(tf.where(zero, tf.ones_like(squares), squares))
    )


def l2_distance(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """In the compute type, like the functions below."""
    return _root(squared_l2_distance(x, y, COMPUTE_DTYPES[x.dtype])[0])


def cosine_similarity(
    x: tf.Tensor, y: tf.Tensor, axis: Any, epsilon: float | tf.Tensor
) -> tf.Tensor:
    u, v = (_unit_and_norm(side, axis, epsilon, "max_squared")[0] for side in (x, y))
    cosine = tf.reduce_sum(u * v, axis)
    # The clip only removes rounding errors, so it must not touch the derivatives.
    return cosine + tf.stop_gradient(tf.clip_by_value(cosine, -1, 1) - cosine)


def _pairwise_squares(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Takes the differences in blocks of coordinates, where their number is known."""
    length = x.shape[-1] if x.shape.rank else None
    sides = [[x], [y]]
    if length and length > _BLOCK:
        size = max(_BLOCK, -(-length // _MAX_BLOCKS))
        sides = [_equal_blocks(side, length, size) for side in (x, y)]
    total = None
    for x_block, y_block in zip(*sides, strict=True):
        # One after another, or the executor would compute all of them at once.
        with tf.control_dependencies([] if total is None else [total]):
            squares = tf.math.squared_difference(
                tf.expand_dims(x_block, -2), tf.expand_dims(y_block, -3)
            )
        total = squares if total is None else tf.add_n([total, squares])
    return tf.reduce_sum(total, -1)


def _equal_blocks(x: tf.Tensor, length: int, size: int) -> list[tf.Tensor]:
    if missing := -length % size:
        x = tf.concat([x, tf.zeros_like(x[..., :missing])], -1)
    return list(tf.split(x, (length + missing) // size, -1))


def pairwise_distance(x: tf.Tensor, y: tf.Tensor, metric: str) -> tf.Tensor:
    if metric != "cosine":
        squares = _pairwise_squares(_widened(x), _widened(y))
        return _root(squares) if metric == "euclidean" else squares
    (u, x_norm), (v, y_norm) = (_unit_and_norm(side, -1, 0.0, "max_norm") for side in (x, y))
    zero = (x_norm <= 0) | tf.expand_dims(y_norm[..., 0] <= 0, -2)
    half = _pairwise_squares(u, v) / 2
    return tf.where(zero, tf.ones_like(half), half)


def pull(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The sum over j of `weights[i, j] * (x[i] - y[j])`, about the mean to lessen cancellation."""
    centre = tf.stop_gradient(tf.reduce_mean(x, -2, keepdims=True))
    return tf.reduce_sum(weights, -1, keepdims=True) * (x - centre) - weights @ (y - centre)


def _ranking(distances: tf.Tensor) -> tf.Tensor:
    """Values whose descending order is that of the neighbours: nearest first, NaN last."""
    distances = tf.stop_gradient(distances)
    finite = tf.minimum(distances, distances.dtype.max)
    return -tf.where(tf.equal(distances, distances), finite, math.inf)


def _nearest_in_blocks(queries: tf.Tensor, keys: tf.Tensor, count: int, metric: str) -> tf.Tensor:
    """The indices of the `count` nearest keys, of which there must be so many."""
    queries, keys = tf.stop_gradient(queries), tf.stop_gradient(keys)
    total, rows = tf.shape(keys)[0], tf.zeros([tf.shape(queries)[0], 1], tf.int32)

    def ranking(places: tf.Tensor) -> tf.Tensor:
        block = tf.gather(keys, tf.minimum(places, total - 1))
        return tf.where(
            places < total, _ranking(pairwise_distance(queries, block, metric)), -math.inf
        )

    def merge(first: tf.Tensor, best: tf.Tensor, indices: tf.Tensor) -> list[tf.Tensor]:
        places = first + tf.range(_KEY_BLOCK)
        best, order = tf.math.top_k(tf.concat([best, ranking(places)], 1), count)
        indices = tf.gather(tf.concat([indices, rows + places], 1), order, batch_dims=1)
        return [first + _KEY_BLOCK, best, indices]

    start = [tf.constant(count), *tf.math.top_k(ranking(tf.range(count)), count)]
    return tf.while_loop(lambda first, *_: first < total, merge, start, parallel_iterations=1)[2]


def nearest_neighbors(
    queries: tf.Tensor, keys: tf.Tensor, k: int, exclude_self: bool, metric: str
) -> tuple[tf.Tensor, tf.Tensor]:
    queries, keys = (tf.ensure_shape(side, [None, None]) for side in (queries, keys))
    count, (key_count, length) = k + exclude_self, keys.shape
    # All N x M distances are kept only if they are known to take less room than the search would.
    matrix = None
    if key_count is not None and key_count <= max(_KEY_BLOCK, k * (length or 0) // _BLOCK):
        matrix = pairwise_distance(queries, keys, metric)
        indices = tf.math.top_k(_ranking(matrix), count).indices
    else:
        enough = tf.shape(keys)[0] >= count
        message = f"nearest_neighbors: k is {k}, but must be at most the number of candidates"
        with tf.control_dependencies([tf.debugging.Assert(enough, [message])]):
            indices = _nearest_in_blocks(queries, keys, count, metric)
    if exclude_self:
        # Those after the query's own index move up by one.
        own = tf.cast(tf.equal(indices, tf.range(tf.shape(indices)[0])[:, None]), tf.int32)
        indices = tf.where(tf.cumsum(own, 1)[:, :-1] > 0, indices[:, 1:], indices[:, :-1])
    if matrix is None:
        # The reshape makes the gradient of the keys dense, as the kernel's is.
        found = tf.gather(tf.reshape(keys, tf.shape(keys)), indices)
        distances = pairwise_distance(queries[:, None], found, metric)[:, 0]
    else:
        distances = tf.gather(matrix, indices, batch_dims=1)
    return distances, tf.cast(indices, tf.int64)
