"""InfoNCE and SupCon, the softmax losses whose wrong answers are the rest of the batch."""

import math
from typing import Any

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import in_compute_type, size
from tf_normops._ops.checks import require
from tf_normops._ops.l2_normalize import directions
from tf_normops._ops.pairwise_distance import point_matrices
from tf_normops._ops.pairwise_logsumexp import logsumexps, safe_logsumexp
from tf_normops._runtime.private_api import unconverted
from tf_normops.losses._batch import as_ids, labelled_batch, sample_weights, unless_merged
from tf_normops.losses._replicas import gathered, replica_count, replica_number, scalable


def inverse_temperature(function: str, temperature: Any, dtype: tf.DType) -> tf.Tensor:
    temperature = arguments.scalar(function, "temperature", temperature, dtype)
    known = tf.get_static_value(temperature)
    valid = (temperature if known is None else known) > 0
    return require(
        valid, f"{function}: temperature must be above 0, but is", temperature, 1 / temperature
    )


def _zero_unless(present: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.where(present[:, None], rows, tf.zeros([], rows.dtype))


@unconverted
def info_nce_loss(
    queries: Any,
    candidates: Any,
    temperature: Any = 0.07,
    *,
    normalize: bool = True,
    symmetric: bool = False,
    candidate_ids: Any = None,
    sampling_probability: Any = None,
    sample_weight: Any = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The cross-entropy of each query over the candidates, of which row i is right for query i.

    The logits are `query · candidate / temperature - log(sampling_probability)`.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        candidates: Of shape `(M, D)` and the same dtype, with M >= N.
        temperature: A number above 0, or a variable.
        normalize: Whether the vectors are first scaled to unit length.
        symmetric: Whether to average with the loss of each candidate over the queries, which has no
            probability term. That is CLIP's loss, and needs M = N.
        candidate_ids: Of shape `(M,)`. Another candidate with the right one's id is left out.
        sampling_probability: Of shape `(M,)`: how likely each candidate is to be in a batch.
        sample_weight: A scalar, or one for each query, that multiplies its loss. A query of weight
            0 is absent, and so is its candidate.
        across_replicas: Whether the other replicas of a `tf.distribute` strategy supply wrong
            answers too.

    Returns:
        A tensor of shape `(N,)`, in float32 for 16-bit input.

    >>> losses = tf_normops.losses.info_nce_loss(tf.eye(2), tf.eye(2), temperature=1 / 30)
    >>> print(f"{losses[0]:.2e}")
    9.36e-14
    """
    function = "info_nce_loss"
    sides = point_matrices(function, ("queries", "candidates"), queries, candidates)
    queries, candidates = map(in_compute_type, sides)
    dtype, count, candidate_count = queries.dtype, size(queries), size(candidates)
    scale = require(
        candidate_count == count if symmetric else candidate_count >= count,
        f"{function}: there must be {'exactly' if symmetric else 'at least'} as many candidates as "
        f"queries{f', {count}' if isinstance(count, int) else ''}, but their number is",
        tf.convert_to_tensor(candidate_count),
        inverse_temperature(function, temperature, dtype),
    )

    def of_right_candidates(values: tf.Tensor) -> tf.Tensor:
        if isinstance(count, int) and values.shape[0] == count:
            return values
        # Too few are made up, so that under XLA the check above has its say.
        missing = [[0, tf.maximum(count - size(values), 0)], [0, 0]][: values.shape.rank]
        return tf.pad(values[:count], missing)

    weights = sample_weights(function, sample_weight, queries)
    present, on_offer = tf.not_equal(weights, 0), tf.ones([candidate_count], tf.bool)
    if sample_weight is not None:
        on_offer = tf.concat([present, on_offer], 0)[:candidate_count]
        queries, candidates = _zero_unless(present, queries), _zero_unless(on_offer, candidates)
    if normalize:
        queries, candidates = directions(queries), directions(candidates)

    shared = across_replicas and replica_count() > 1
    ids = tf.cast(tf.range(candidate_count), tf.int64) + (replica_number() * 2**40 if shared else 0)
    if candidate_ids is not None:
        ids = arguments.tensor(function, "candidate_ids", candidate_ids)
        ids = arguments.one_for_each(function, "candidate_ids", ids, candidates)
        scale, ids = unless_merged(function, "candidate_ids", "", ids, on_offer, scale), as_ids(ids)
    bias = tf.zeros([candidate_count], dtype)
    if sampling_probability is not None:
        chance = arguments.tensor(function, "sampling_probability", sampling_probability, dtype)
        chance = arguments.one_for_each(function, "sampling_probability", chance, candidates)
        chance = tf.where(on_offer, tf.cast(chance, dtype), 1)
        message = f"{function}: sampling_probability must be above 0, but holds"
        scale, bias = require(chance > 0, message, chance, scale), -tf.math.log(chance)

    queries *= scale
    right = tf.reduce_sum(queries * of_right_candidates(candidates), 1)
    offered = [candidates, tf.where(on_offer, bias, -math.inf), ids]
    all_candidates, all_bias, all_ids = gathered(offered) if shared else offered
    counted = present if symmetric else None
    wrong, wrong_queries = logsumexps(
        queries, all_candidates, all_bias, of_right_candidates(ids), all_ids, counted
    )
    # Unlike logsumexp(all) - right, this stays accurate as it nears 0.
    losses = tf.nn.softplus(wrong - (right + of_right_candidates(bias)))
    if symmetric:
        wrong_queries = _own_columns(wrong_queries, count) if shared else wrong_queries
        losses = (losses + tf.nn.softplus(of_right_candidates(wrong_queries) - right)) / 2
    return losses if sample_weight is None else weights * tf.where(present, losses, 0)


def _own_columns(columns: tf.Tensor, count: Any) -> tf.Tensor:
    """From each replica's logsumexp for all candidates, that over all replicas for this one's."""
    parts, counts = gathered([columns[None], tf.cast([count], tf.int64)])
    first = tf.cast(tf.reduce_sum(counts[: replica_number()]), tf.int32)
    return safe_logsumexp(parts[:, first : first + count], 0)


def _class_numbers(labels: tf.Tensor) -> tf.Tensor:
    """Numbers from 0 for the labels. XLA has no tf.unique of a fixed size."""
    ordered, order = tf.math.top_k(labels, size(labels))
    changes = tf.not_equal(ordered, tf.concat([ordered[:1], ordered[:-1]], 0))
    return tf.math.unsorted_segment_sum(tf.cumsum(tf.cast(changes, tf.int32)), order, size(labels))


@unconverted
def supcon_loss(
    y_true: Any,
    y_pred: Any,
    temperature: Any = 0.1,
    *,
    sample_weight: Any = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The supervised contrastive loss. With two views to a label it is SimCLR's NT-Xent.

    With `s = cosine / temperature`, an anchor's term is the logsumexp of `s` over all other
    samples, minus the mean of `s` over its positives. The loss is the mean over the anchors that
    have a positive. The other arguments, and the result, are as in `triplet_semihard_loss`.

    >>> points = [[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]
    >>> print(f"{tf_normops.losses.supcon_loss([0, 0, 1], points, temperature=1.0):.4f}")
    0.3133
    """
    function = "supcon_loss"
    embeddings, labels, weights = labelled_batch(
        function, "SupConLoss", y_true, y_pred, sample_weight, across_replicas
    )
    dtype, present, classes = weights.dtype, tf.not_equal(weights, 0), _class_numbers(labels)

    def over_own_class(values: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.math.unsorted_segment_sum(values, classes, size(labels)), classes)

    may_lack_some = sample_weight is not None or across_replicas
    unit = directions(_zero_unless(present, embeddings) if may_lack_some else embeddings)
    scaled = unit * inverse_temperature(function, temperature, dtype)
    position = tf.cast(tf.range(size(labels)), tf.int64)
    bias = tf.where(present, tf.zeros([], dtype), -math.inf)
    everyone = logsumexps(scaled, unit, bias, position, position)[0]

    members = over_own_class(tf.cast(present, dtype))[:, None]
    # The sum is taken about a first estimate of the mean, or a large class would lose digits.
    estimate = over_own_class(tf.stop_gradient(unit)) / tf.maximum(members, 1)
    offsets = _zero_unless(present, unit - estimate) if may_lack_some else unit - estimate
    mean_positive = estimate + (over_own_class(offsets) - offsets) / tf.maximum(members - 1, 1)
    terms = everyone - tf.reduce_sum(scaled * mean_positive, 1)

    anchors = (
        present & (members[:, 0] > 1) & (members[:, 0] < tf.reduce_sum(tf.cast(present, dtype)))
    )
    total = tf.reduce_sum(weights * tf.where(anchors | tf.math.is_nan(terms), terms, 0))
    return scalable(total / tf.maximum(tf.reduce_sum(tf.cast(anchors, dtype)), 1))
