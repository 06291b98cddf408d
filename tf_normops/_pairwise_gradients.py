"""The gradients of pairwise distances and of nearest neighbours.

For every metric, the gradient of a point is a weighted sum of its differences from the others.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_normops._arguments import COMPUTE_DTYPES
from tf_normops._gradients import Gradients
from tf_normops._library import ops
from tf_normops._private_api import wanted

# From the points of both sides and the weights, to those sums for side 0 or 1.
Pull = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, int], tf.Tensor]

_DIRECTION = (-1, 1, "0.0", "max_norm")


def _pull_all(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
    if side == 0:
        return ops.normops_pairwise_pull(x, y, weights)
    rank = tf.rank(weights)
    swap_last_two = tf.concat([tf.range(rank - 2), [rank - 1, rank - 2]], 0)
    return ops.normops_pairwise_pull(y, x, tf.transpose(weights, swap_last_two))


def _through_metric(op: tf.Operation, dout: tf.Tensor, pull: Pull) -> Gradients:
    metric, dtype = tf.compat.as_str(op.get_attr("metric")), op.inputs[0].dtype
    sides = points = [tf.cast(side, COMPUTE_DTYPES[dtype]) for side in op.inputs]
    weights = tf.convert_to_tensor(dout)
    if metric == "euclidean":
        weights = tf.math.divide_no_nan(weights, op.outputs[0])
    elif metric == "sqeuclidean":
        weights *= 2
    else:
        points = [ops.normops_l2_normalize(side, *_DIRECTION, [])[0] for side in sides]

    def gradient(side: int) -> tf.Tensor:
        result = pull(points[0], points[1], weights, side)
        if metric == "cosine":
            result = ops.normops_l2_normalize_grad(sides[side], result, [], *_DIRECTION)
        return tf.cast(result, dtype)

    return [gradient(side) if needed else None for side, needed in enumerate(wanted(op))]


@tf.RegisterGradient("Normops>PairwiseDistance")
def _pairwise_distance(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    return _through_metric(op, dout, _pull_all)


@tf.RegisterGradient("Normops>NearestNeighbors")
def _nearest_neighbors(op: tf.Operation, ddistances: tf.Tensor, _: object) -> Gradients:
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
        return _pull_all(queries, keys, tf.reshape(dense, [rows, columns]), side)

    # Whichever takes less memory: N x k x D or N x M.
    many = keys.shape.is_fully_defined() and op.get_attr("k") * keys.shape[1] > keys.shape[0]
    return _through_metric(op, ddistances, scattered if many else gathered)
