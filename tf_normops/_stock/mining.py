"""The mining losses in stock ops, on a stored matrix of distances.

Each sample in turn is an *anchor*. Its *positives* are the others of its class, and the rest are
its *negatives*. A rule gives each anchor the sum of its terms, and says what their total is divided
by.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._stock.bounds import padded_to_max_size
from tf_normops._stock.semihard import semihard_slopes
from tf_normops._tensors import in_compute_type, int64
from tf_normops._types import Tensors

# From points in the compute type to the matrix of their distances.
Measure = Callable[[tf.Tensor], tf.Tensor]


class _Pairs(NamedTuple):
    distances: tf.Tensor
    positive: tf.Tensor
    negative: tf.Tensor
    margin: tf.Tensor
    anchors: tf.Tensor  # how many are present
    positive_pairs: tf.Tensor  # in both orders


def _semihard(pairs: _Pairs) -> tuple[tf.Tensor, tf.Tensor]:
    slopes = semihard_slopes(pairs.distances, pairs.positive, pairs.negative, pairs.margin)
    gaps = tf.reduce_sum(tf.math.multiply_no_nan(pairs.distances, slopes), 1)
    return gaps + pairs.margin * tf.reduce_sum(tf.nn.relu(slopes), 1), pairs.positive_pairs


def _hardest_gaps(pairs: _Pairs) -> tf.Tensor:
    distances = pairs.distances
    farthest = tf.reduce_max(tf.where(pairs.positive, distances, 0), 1)
    return farthest - tf.reduce_min(tf.where(pairs.negative, distances, distances.dtype.max), 1)


def _lifted(pairs: _Pairs) -> tuple[tf.Tensor, tf.Tensor]:
    distances = pairs.distances
    exponents = tf.where(pairs.negative, -distances, distances.dtype.min)
    log_sums = pairs.margin + tf.reduce_logsumexp(exponents, 1)
    both = log_sums + tf.nn.softplus(log_sums[:, None] - log_sums)  # log(exp(a) + exp(b))
    excess = tf.nn.relu(tf.where(pairs.positive, distances + both, 0))
    return tf.reduce_sum(tf.square(excess), 1), 2 * pairs.positive_pairs


_RULES: dict[str, Callable[[_Pairs], tuple[tf.Tensor, tf.Tensor]]] = {
    "semihard": _semihard,
    "hard": lambda pairs: (tf.nn.relu(_hardest_gaps(pairs) + pairs.margin), pairs.anchors),
    "soft_hard": lambda pairs: (tf.nn.softplus(_hardest_gaps(pairs)), pairs.anchors),
    "lifted": _lifted,
}


def batch_padded_to_max_size(
    embeddings: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, target: Target
) -> Tensors:
    """The added samples have weight 0, and so are absent."""
    return (
        padded_to_max_size(embeddings, target),
        padded_to_max_size(labels, target),
        padded_to_max_size(weights, target, 0),
    )


def mine_matrix(
    embeddings: tf.Tensor,
    labels: tf.Tensor,
    weights: tf.Tensor,
    margin: tf.Tensor,
    rule: str,
    measure: Measure,
    target: Target,
) -> tf.Tensor:
    embeddings, labels, weights = batch_padded_to_max_size(embeddings, labels, weights, target)
    dtype = weights.dtype
    present = tf.not_equal(weights, 0)
    # An absent sample may hold anything, even NaN, which must not reach the others' gradients.
    distances = measure(tf.where(present[:, None], in_compute_type(embeddings), tf.ones([], dtype)))
    same = tf.equal(labels[:, None], labels)
    # The reshape keeps sizes that are known only at run time from broadcasting silently.
    distances = tf.reshape(tf.cast(distances, dtype), tf.shape(same))
    position = int64(tf.range(tf.size(labels)))
    positive = same & tf.not_equal(position[:, None], position) & present[:, None] & present
    anchors = tf.math.count_nonzero(present)
    positive_pairs = tf.math.count_nonzero(positive)
    pairs = _Pairs(distances, positive, ~same & present, margin, anchors, positive_pairs)

    terms, count = _RULES[rule](pairs)
    has_triplets = (positive_pairs > 0) & (positive_pairs < anchors * (anchors - 1))
    total = tf.reduce_sum(weights * tf.where(present & has_triplets, terms, 0))
    # Mining passes over a NaN, which must still show.
    has_nan = tf.reduce_any(tf.reduce_any(tf.math.is_nan(distances) & present, 1) & present)
    nan_or_zero = tf.where(has_nan, tf.constant(math.nan, dtype), 0)
    return total / tf.cast(tf.maximum(count, 1), dtype) + nan_or_zero
