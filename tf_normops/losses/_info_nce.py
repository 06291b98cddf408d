"""InfoNCE, the softmax loss whose wrong answers are the other candidates of the batch."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.l2_normalize import directions
from tf_normops._ops.pairwise_logsumexp import hints_for, logsumexps
from tf_normops._runtime.private_api import unconverted
from tf_normops._stock.logsumexp import safe_logsumexp
from tf_normops._tensors import in_compute_type, size, take_rows
from tf_normops.losses._batch import (
    as_ids,
    blank_absent,
    constant_inverse,
    inverse_temperature,
    require_exact,
    sample_weights,
)
from tf_normops.losses._replicas import gathered, replica_count, replica_number

# By default a candidate's id is its row, and each replica has a range of so many ids of its own.
_IDS_OF_A_REPLICA = 2**40


class _Candidates(NamedTuple):
    points: tf.Tensor
    bias: tf.Tensor  # what is added to a candidate's logits; -inf for one that is absent
    ids: tf.Tensor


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
        candidate_ids: Whole numbers or strings, of shape `(M,)`. Another candidate with the right
            one's id is left out.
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
    checks = arguments.Checks("info_nce_loss")
    names = "queries", "candidates"
    queries, candidates = arguments.point_matrices(checks.function, names, queries, candidates)
    _require_a_candidate_for_each(checks, queries, candidates, symmetric)
    weights = sample_weights(checks.function, sample_weight, queries)
    query_mask, mask = (None, None) if sample_weight is None else _masks(weights, candidates)
    ids = _checked_ids(checks, candidate_ids, candidates, mask, across_replicas)
    bias = _checked_bias(checks, sampling_probability, candidates, mask, weights.dtype)
    scale = checks.guard(inverse_temperature(checks, temperature, weights.dtype))
    largest_logit = constant_inverse(temperature) if sampling_probability is None else None
    hints = hints_for(queries, normalize, largest_logit)

    queries = _prepared(queries, query_mask, normalize) * scale
    own = _Candidates(_prepared(candidates, mask, normalize), bias, ids)
    right = _Candidates(*(_first_rows(part, queries) for part in own))
    pool = own if mask is None else own._replace(bias=tf.where(mask, bias, -math.inf))
    pool = _Candidates(*gathered(pool)) if across_replicas else pool

    right_logits = tf.reduce_sum(queries * right.points, 1)
    row_mask = tf.not_equal(weights, 0) if symmetric else None
    wrong, wrong_queries = logsumexps(
        queries, pool.points, pool.bias, right.ids, pool.ids, row_mask, hints
    )
    # Unlike logsumexp(all) - right, this stays accurate as it nears 0.
    losses = tf.nn.softplus(wrong - (right_logits + right.bias))
    if symmetric:
        wrong_queries = _own_columns(wrong_queries, queries, across_replicas)
        losses = (losses + tf.nn.softplus(wrong_queries - right_logits)) / 2
    return losses if query_mask is None else weights * tf.where(query_mask, losses, 0)


def _require_a_candidate_for_each(
    checks: arguments.Checks, queries: tf.Tensor, candidates: tf.Tensor, symmetric: bool
) -> None:
    needed, given = size(queries), size(candidates)
    rule = (
        f"there must be {'exactly' if symmetric else 'at least'} as many candidates as "
        f"queries{f', {needed}' if isinstance(needed, int) else ''}, but their number is"
    )
    checks.require(given == needed if symmetric else given >= needed, rule, given)


def _masks(weights: tf.Tensor, candidates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The queries that are present, and the candidates. One that has no query always is."""
    present, row = tf.not_equal(weights, 0), tf.range(size(candidates))
    return present, tf.gather(tf.concat([present, [True]], 0), tf.minimum(row, size(weights)))


def _checked_ids(
    checks: arguments.Checks,
    given: Any,
    candidates: tf.Tensor,
    mask: tf.Tensor | None,
    across_replicas: bool,
) -> tf.Tensor:
    if given is None:
        rows = tf.cast(tf.range(size(candidates)), tf.int64)
        return rows + replica_number() * _IDS_OF_A_REPLICA if across_replicas else rows
    ids = arguments.tensor(checks.function, "candidate_ids", given)
    ids = arguments.one_for_each(checks.function, "candidate_ids", ids, candidates)
    if ids.dtype == tf.bool:
        raise TypeError(f"{checks.function}: candidate_ids has dtype bool, but must be integers")
    if ids.dtype.is_floating:
        require_exact(checks, "candidate_ids", ids, mask)
        whole = tf.equal(ids, tf.floor(ids))
        rule = "candidate_ids must be whole numbers, but holds"
        checks.require(whole if mask is None else whole | ~mask, rule, ids)
    return as_ids(ids)


def _checked_bias(
    checks: arguments.Checks,
    given: Any,
    candidates: tf.Tensor,
    mask: tf.Tensor | None,
    dtype: tf.DType,
) -> tf.Tensor:
    """The correction for how likely each candidate is to be sampled."""
    if given is None:
        return tf.zeros([size(candidates)], dtype)
    name = "sampling_probability"
    probability = tf.cast(arguments.tensor(checks.function, name, given, dtype), dtype)
    probability = arguments.one_for_each(checks.function, name, probability, candidates)
    probability = probability if mask is None else tf.where(mask, probability, 1)
    checks.require(probability > 0, f"{name} must be above 0, but holds", probability)
    return -tf.math.log(probability)


def _prepared(points: tf.Tensor, mask: tf.Tensor | None, normalize: bool) -> tf.Tensor:
    points = blank_absent(in_compute_type(points), mask)
    return directions(points) if normalize else points


def _first_rows(values: tf.Tensor, queries: tf.Tensor) -> tf.Tensor:
    """One row of `values` for each query.

    XLA drops the check that there are enough. So the last row is repeated where there are too few,
    and the result is then NaN and not an error about shapes. A slice would also lose XLA's bound on
    a batch size that depends on data.
    """
    if queries.shape[0] is not None and values.shape[0] is not None:
        return values if values.shape[0] == queries.shape[0] else values[: queries.shape[0]]
    return take_rows(values, tf.minimum(tf.range(size(queries)), size(values) - 1))


def _own_columns(columns: tf.Tensor, queries: tf.Tensor, across_replicas: bool) -> tf.Tensor:
    """For each of this replica's candidates, the logsumexp over the queries of all replicas."""
    if not across_replicas or replica_count() == 1:
        return _first_rows(columns, queries)
    parts, counts = gathered([columns[None], tf.cast([size(queries)], tf.int64)])
    first = tf.cast(tf.reduce_sum(counts[: replica_number()]), tf.int32)
    return safe_logsumexp(parts[:, first : first + size(queries)], 0)
