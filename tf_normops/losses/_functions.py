"""The losses as functions. None needs more memory than a few matrices of batch x batch."""

import math
from typing import Any

import keras
import tensorflow as tf

from tf_normops import _arguments
from tf_normops.losses._batch import Batch, DistanceMetric, column, mine

register = keras.saving.register_keras_serializable(package="tf_normops")


def _like(margin: Any, tensor: tf.Tensor) -> tf.Tensor:
    # tf.cast alone would take a Python number through float32.
    return tf.cast(tf.convert_to_tensor(margin, dtype_hint=tensor.dtype), tensor.dtype)


def _take(matrix: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Elements by their place in the flat matrix: cheaper than a batched gather, both ways."""
    return tf.gather(tf.reshape(matrix, [-1]), places)


def _first_above(rows: tf.Tensor, values: tf.Tensor, row_starts: tf.Tensor) -> tf.Tensor:
    """For each value, the place of the first larger element of its sorted row, or else of the last.

    A binary search, since under XLA tf.searchsorted compares all with all.
    """

    def halve(before: tf.Tensor, left: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        half = left // 2
        # A product, because tf.where would branch unpredictably.
        return before + half * tf.cast(_take(rows, before + half) <= values, tf.int64), left - half

    start = tf.zeros_like(values, tf.int64) + (row_starts - 1), tf.shape(rows, tf.int64)[1]
    return tf.while_loop(lambda _, left: left > 1, halve, start, maximum_iterations=32)[0] + 1


@register
@tf.autograph.experimental.do_not_convert
def triplet_semihard_loss(
    y_true: Any, y_pred: Any, margin: float = 1.0, distance_metric: DistanceMetric = "L2"
) -> tf.Tensor:
    """The mean over positive pairs (a, p) of `max(margin + d_ap - d_an, 0)`.

    n is the nearest negative that is farther from a than p is, or else the farthest negative.

    Args:
        y_true: Class labels, of shape `(B,)` or `(B, 1)`.
        y_pred: Embeddings, of shape `(B, D)`. The loss is float32 if they are 16-bit.
        margin: How much farther than the positive the negative should be.
        distance_metric: "L2", "squared-L2", "angular" (1 minus the cosine), or a callable from
            embeddings to their distance matrix.
    """

    def total_and_count(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        fixed = tf.stop_gradient(batch.distances)
        negated, order = tf.math.top_k(
            -tf.where(batch.negative, fixed, math.inf), tf.shape(fixed)[1]
        )
        size = tf.shape(fixed, tf.int64)[0]
        row_starts = tf.range(size)[:, None] * size
        negatives = tf.math.count_nonzero(batch.negative, 1, keepdims=True)
        farthest = row_starts + tf.maximum(negatives - 1, 0)
        chosen = tf.minimum(_first_above(-negated, fixed, row_starts), farthest)
        negative = _take(batch.distances, row_starts + tf.cast(_take(order, chosen), tf.int64))
        losses = tf.nn.relu(_like(margin, fixed) + batch.distances - negative)
        return tf.reduce_sum(tf.where(batch.positive, losses, 0)), tf.math.count_nonzero(
            batch.positive
        )

    return mine(
        "triplet_semihard_loss",
        "TripletSemiHardLoss",
        y_true,
        y_pred,
        distance_metric,
        total_and_count,
    )


@register
@tf.autograph.experimental.do_not_convert
def triplet_hard_loss(
    y_true: Any,
    y_pred: Any,
    margin: float = 1.0,
    soft: bool = False,
    distance_metric: DistanceMetric = "L2",
) -> tf.Tensor:
    """The mean over anchors of `max(gap + margin, 0)`, or of `softplus(gap)` if `soft`.

    The gap is the distance of the farthest positive (0 if there is none) minus that of the nearest
    negative. The other arguments are those of `triplet_semihard_loss`.
    """

    def total_and_count(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        distances = batch.distances
        farthest = tf.reduce_max(tf.where(batch.positive, distances, 0), 1)
        gap = farthest - tf.reduce_min(tf.where(batch.negative, distances, distances.dtype.max), 1)
        losses = tf.nn.softplus(gap) if soft else tf.nn.relu(gap + _like(margin, gap))
        return tf.reduce_sum(losses), tf.size(losses)

    return mine(
        "triplet_hard_loss", "TripletHardLoss", y_true, y_pred, distance_metric, total_and_count
    )


@register
@tf.autograph.experimental.do_not_convert
def lifted_struct_loss(y_true: Any, y_pred: Any, margin: float = 1.0) -> tf.Tensor:
    """Half the mean over positive pairs (i, j) of `max(J, 0)²`.

    `J = d_ij + log(sum(exp(margin - d)))`, the sum being over the negatives of i and of j. The
    arguments are those of `triplet_semihard_loss`.
    """

    def total_and_count(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        distances = batch.distances
        exponents = _like(margin, distances) - distances
        own = tf.reduce_logsumexp(tf.where(batch.negative, exponents, distances.dtype.min), 1)
        # log(exp(a) + exp(b)), relative to the larger so that neither overflows nor cancels.
        larger = tf.stop_gradient(tf.maximum(own[:, None], own[None, :]))
        both = larger + tf.math.log(tf.exp(own[:, None] - larger) + tf.exp(own[None, :] - larger))
        excess = tf.where(batch.positive, tf.nn.relu(distances + both), 0)
        return tf.reduce_sum(excess * excess), 2 * tf.math.count_nonzero(batch.positive)

    return mine("lifted_struct_loss", "LiftedStructLoss", y_true, y_pred, "L2", total_and_count)


@register
@tf.autograph.experimental.do_not_convert
def contrastive_loss(y_true: Any, y_pred: Any, margin: float = 1.0) -> tf.Tensor:
    """`y d² + (1 - y) max(margin - d, 0)²` for each pair.

    Args:
        y_true: 1 for a similar pair and 0 for another, of shape `(B,)` or `(B, 1)`.
        y_pred: The pairs' distances, of shape `(B,)` or `(B, 1)`.
        margin: How far apart the other pairs should be.

    Returns:
        A tensor of shape `(B,)`, in float32 if the distances are 16-bit.
    """
    function = "contrastive_loss"
    distance = column(function, "y_pred", _arguments.float_tensor(function, "y_pred", y_pred))
    distance = tf.cast(distance, _arguments.COMPUTE_DTYPES[distance.dtype])
    similar = tf.cast(
        column(function, "y_true", _arguments.tensor(function, y_true)), distance.dtype
    )
    if not similar.shape.is_compatible_with(distance.shape):
        raise ValueError(
            f"{function}: y_true has {similar.shape[0]} values and y_pred has {distance.shape[0]}, "
            "but they must have equally many"
        )
    similar = tf.reshape(similar, tf.shape(distance))
    shortfall = tf.maximum(_like(margin, distance) - distance, 0)
    # In this order a weight of 0 cancels a distance whose square would overflow.
    return similar * distance * distance + (1 - similar) * shortfall * shortfall
