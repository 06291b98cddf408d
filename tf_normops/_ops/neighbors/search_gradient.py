"""The gradient of both search ops. It touches only the pairs that were found."""

import math

import tensorflow as tf

from tf_normops._ops.distance.pairwise_distance import gradients_from_pulls, pull_all
from tf_normops._runtime.gradients import requested
from tf_normops._stock.metrics import DISTANCES
from tf_normops._tensors import size
from tf_normops._types import Gradients


def search_gradient(op: tf.Operation, ddistances: tf.Tensor, _: object) -> Gradients:
    (queries, keys) = op.inputs[:2]
    (distances, indices) = op.outputs
    metric = tf.compat.as_str(op.get_attr("metric"))
    wanted = requested(op, 0, 1)
    filled = indices >= 0
    distances = tf.where(filled, distances, 1)
    weights = tf.where(filled, tf.convert_to_tensor(ddistances), 0)
    if metric in DISTANCES:
        weights = DISTANCES[metric].weights(weights, distances)

    k = indices.shape[1] if indices.shape.rank else None
    known = k is not None and keys.shape.is_fully_defined()
    if known and k * keys.shape[1] > keys.shape[0]:  # so N x M is less memory than N x k x D
        weights *= tf.where(tf.math.is_finite(distances), tf.ones_like(weights), math.nan)
        gradients = _by_a_matrix(queries, keys, indices, weights, metric, wanted)
    else:
        gradients = _by_gathering(queries, keys, indices, weights, metric, wanted)
    results = [None if found is None else tf.cast(found, keys.dtype) for found in gradients]
    return [*results, *[None] * (len(op.inputs) - 2)]


def _by_gathering(
    queries: tf.Tensor,
    keys: tf.Tensor,
    indices: tf.Tensor,
    weights: tf.Tensor,
    metric: str,
    wanted: list[int],
) -> Gradients:
    def pull(queries: tf.Tensor, found: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
        if side:
            own = found
            other = queries[:, None]
        else:
            own = queries[:, None]
            other = found
        slopes = other if metric == "dot" else own - other
        terms = weights[..., None] * slopes
        if side:
            return terms
        return tf.reduce_sum(terms, 1)

    found = tf.where(indices[..., None] >= 0, tf.gather(keys, tf.maximum(indices, 0)), 0)
    dqueries, dfound = gradients_from_pulls([queries, found], weights, metric, pull, wanted)
    if dfound is None:
        return [dqueries, None]
    return [dqueries, tf.math.unsorted_segment_sum(dfound, indices, size(keys))]


def _by_a_matrix(
    queries: tf.Tensor,
    keys: tf.Tensor,
    indices: tf.Tensor,
    weights: tf.Tensor,
    metric: str,
    wanted: list[int],
) -> Gradients:
    """Every pair takes part, most with a weight of 0.

    So a point that is not finite is blanked, or it would spoil all others. It shows through the
    weights of its own pairs, which are NaN.
    """

    def pull(queries: tf.Tensor, keys: tf.Tensor, matrix: tf.Tensor, side: int) -> tf.Tensor:
        if metric == "dot":
            if side:
                return tf.matmul(matrix, queries, transpose_a=True)
            return matrix @ keys
        return pull_all(queries, keys, matrix, side)

    rows = size(indices)
    columns = keys.shape[0]
    places = tf.cumsum(tf.ones_like(indices), exclusive=True) * columns + tf.maximum(indices, 0)
    matrix = tf.reshape(
        tf.math.unsorted_segment_sum(weights, places, rows * columns), [rows, columns]
    )
    sides = [tf.where(tf.math.is_finite(side), side, 0) for side in (queries, keys)]
    return gradients_from_pulls(sides, matrix, metric, pull, wanted)
