"""nearest_neighbors."""

import math
from typing import Any

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import COMPUTE_DTYPES
from tf_normops._ops.metrics import check_metric
from tf_normops._ops.pairwise_distance import (
    BLOCK_LENGTH,
    distance_gradients,
    point_sets,
    pull_all,
    stock_distances,
)
from tf_normops._runtime.op import Gradients, Op, Tensors
from tf_normops._runtime.private_api import requested, unconverted

_KEY_BLOCK = 512


@unconverted
def nearest_neighbors(
    queries: Any,
    keys: Any = None,
    k: int = 1,
    metric: str = "euclidean",
    *,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` nearest keys of each query, found exactly and without storing all distances.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        keys: Of shape `(M, D)` and the same dtype. None searches the queries, and leaves out each
            query itself.
        k: From 1 to the number of candidates.
        metric: As in `pairwise_distance`.
        name: A name for the operation.

    Returns:
        Differentiable distances and int64 indices, each `(N, k)`: nearest first, NaN last, and ties
        to the lower index.

    >>> distances, indices = tf_normops.nearest_neighbors([[2.0]], [[0.0], [5.0], [3.0]], k=2)
    >>> print(distances.numpy(), indices.numpy())
    [[1. 2.]] [[2 0]]
    """
    function, exclude_self = "nearest_neighbors", keys is None
    check_metric(function, metric)
    queries, keys = point_sets(function, ("queries", "keys"), queries, keys)
    for argument, points in (("queries", queries), ("keys", keys)):
        if points.shape.rank not in (2, None):
            raise ValueError(
                f"{function}: {argument} has shape {points.shape}, but must have rank 2"
            )
    k = arguments.integer(function, "k", k)
    if not 1 <= k < 2**63:
        raise ValueError(f"{function}: k is {k}, but must be from 1 to the number of candidates")
    count = keys.shape[0] if keys.shape.rank else None
    if count is not None and k > count - exclude_self:
        raise ValueError(
            f"{function}: k is {k}, but must be at most the number of candidates, "
            f"{max(count - exclude_self, 0)}"
        )
    attrs = {"k": k, "exclude_self": exclude_self, "metric": metric}
    distances, indices = _NEIGHBORS(
        queries, keys, Tout=COMPUTE_DTYPES[queries.dtype], name=name, **attrs
    )
    return tf.cast(distances, queries.dtype), indices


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
            places < total, _ranking(stock_distances(queries, block, metric)), -math.inf
        )

    def merge(first: tf.Tensor, best: tf.Tensor, indices: tf.Tensor) -> list[tf.Tensor]:
        places = first + tf.range(_KEY_BLOCK)
        best, order = tf.math.top_k(tf.concat([best, ranking(places)], 1), count)
        indices = tf.gather(tf.concat([indices, rows + places], 1), order, batch_dims=1)
        return [first + _KEY_BLOCK, best, indices]

    start = [tf.constant(count), *tf.math.top_k(ranking(tf.range(count)), count)]
    return tf.while_loop(lambda first, *_: first < total, merge, start, parallel_iterations=1)[2]


def _stock(
    queries: tf.Tensor, keys: tf.Tensor, *, k: int, exclude_self: bool, metric: str, Tout: tf.DType
) -> Tensors:
    queries, keys = (tf.ensure_shape(side, [None, None]) for side in (queries, keys))
    count, (key_count, length) = k + exclude_self, keys.shape
    # All N x M distances are kept only if they are known to take less room than the search would.
    matrix = None
    if key_count is not None and key_count <= max(_KEY_BLOCK, k * (length or 0) // BLOCK_LENGTH):
        matrix = stock_distances(queries, keys, metric)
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
        distances = stock_distances(queries[:, None], found, metric)[:, 0]
    else:
        distances = tf.gather(matrix, indices, batch_dims=1)
    return distances, tf.cast(indices, tf.int64)


def _gradient(op: tf.Operation, ddistances: tf.Tensor, _: object) -> Gradients:
    indices, keys = op.outputs[1], op.inputs[1]
    key_count = tf.shape(keys, tf.int64)[0]

    def gathered(queries: tf.Tensor, keys: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
        terms = weights[..., None] * (queries[:, None] - tf.gather(keys, indices))
        return (
            -tf.math.unsorted_segment_sum(terms, indices, key_count)
            if side
            else tf.reduce_sum(terms, 1)
        )

    def scattered(queries: tf.Tensor, keys: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
        # XLA takes a size that depends on data only as an int32.
        rows = tf.shape(indices)[0] if indices.shape[0] is None else indices.shape[0]
        columns = op.inputs[1].shape[0]
        places = tf.cumsum(tf.ones_like(indices), exclusive=True) * columns + indices
        dense = tf.math.unsorted_segment_sum(weights, places, rows * columns)
        return pull_all(queries, keys, tf.reshape(dense, [rows, columns]), side)

    # Whichever takes less memory: N x k x D or N x M.
    many = keys.shape.is_fully_defined() and op.get_attr("k") * keys.shape[1] > keys.shape[0]
    pull = scattered if many else gathered
    return distance_gradients(op, tf.convert_to_tensor(ddistances), pull, requested(op, 0, 1))


_NEIGHBORS = Op("NearestNeighbors", ("k", "exclude_self", "metric", "Tout"), _stock, _gradient)
