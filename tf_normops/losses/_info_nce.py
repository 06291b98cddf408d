"""InfoNCE, the softmax loss whose wrong answers are the other candidates of the batch."""

import math

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.loss.cross_entropy import cross_entropies, operands, weighted
from tf_normops._ops.loss.pairwise_logsumexp import logit_spec, logsumexps
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.logsumexp import LogitSpec, safe_logsumexp
from tf_normops._tensors import COMPUTE_DTYPES, first_rows, size, take_rows
from tf_normops._types import TensorLike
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
# The id of every later candidate, if only the right ones have ids. No string or float becomes it.
_NO_ID = -(2**63)


@unconverted
def info_nce_loss(
    queries: TensorLike,
    candidates: TensorLike,
    temperature: TensorLike = 0.07,
    *,
    normalize: bool = True,
    symmetric: bool = False,
    candidate_ids: TensorLike | None = None,
    sampling_probability: TensorLike | None = None,
    sample_weight: TensorLike | None = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The cross-entropy of each query over the candidates, of which row i is right for query i.

    The logits are `query · candidate / temperature - log(sampling_probability)`.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        candidates: Of shape `(M, D)` and the same dtype, with M >= N.
        temperature: A number above 0, or a variable.
        normalize: Whether the vectors are first scaled to unit length.
        symmetric: Whether to average with the loss of each right candidate over the queries, which
            has no probability term. That is CLIP's loss.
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
    function = "info_nce_loss"
    names = ("queries", "candidates")
    queries, points = arguments.point_matrices(function, names, queries, candidates)
    if sample_weight is None:
        weights = None
    else:
        weights = sample_weights(function, sample_weight, queries)
    ids = candidate_ids
    if ids is not None:
        ids = arguments.tensor(function, "candidate_ids", ids)
        ids = arguments.one_for_each(function, "candidate_ids", ids, points)
    return info_nce(
        function,
        queries,
        points,
        ids=ids,
        sampling_probability=sampling_probability,
        present=None if weights is None else _present_candidates(weights, points),
        weights=weights,
        temperature=temperature,
        normalize=normalize,
        symmetric=symmetric,
        across_replicas=across_replicas,
    )


def info_nce(
    function: str,
    queries: tf.Tensor,
    candidates: tf.Tensor,
    *,
    ids: tf.Tensor | None,
    sampling_probability: TensorLike | None,
    present: tf.Tensor | None,
    weights: tf.Tensor | None,
    temperature: TensorLike,
    normalize: bool,
    symmetric: bool,
    across_replicas: bool,
    ignores_ids: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each query's weighted loss. The right candidate of each query comes first.

    `ids` are those of all candidates, or of the right ones alone, and count unless `ignores_ids` is
    true. `present` is a mask of the candidates. None stands for what the caller has not given.
    """
    checks = arguments.Checks(function)
    dtype = COMPUTE_DTYPES[queries.dtype]
    _require_a_candidate_for_each(checks, queries, candidates)
    if ids is None:
        ids = _distinct_ids(candidates, across_replicas)
    else:
        ids = _checked_ids(checks, ids, candidates, present)
    if ignores_ids is not None:
        ids = tf.where(ignores_ids, _distinct_ids(candidates, across_replicas), ids)
    bias = _checked_bias(checks, sampling_probability, candidates, present, dtype)
    scale = checks.guard(inverse_temperature(checks, temperature, dtype))
    has_bias = sampling_probability is not None
    largest_logit = None if has_bias else constant_inverse(temperature)
    spec = logit_spec(queries, normalize, largest_logit)

    right_ids = first_rows(ids, queries)
    offsets = first_rows(bias, queries) if has_bias else None
    if weights is not None:
        queries = blank_absent(queries, tf.not_equal(weights, 0))
    if present is not None:
        candidates = blank_absent(candidates, present)
        bias = tf.where(present, bias, -math.inf)

    labels = None
    if across_replicas and replica_count() > 1:
        (candidates, bias, ids), first = gathered([candidates, bias, ids])
        labels = first + tf.cast(tf.range(size(queries)), tf.int64)

    loss = _both_ways if symmetric else cross_entropies
    return loss(
        queries,
        candidates,
        scale,
        right_ids,
        ids,
        normalize=normalize,
        spec=spec,
        labels=labels,
        bias=bias,
        offsets=offsets,
        weights=weights,
    )


def _both_ways(
    x: tf.Tensor,
    y: tf.Tensor,
    scale: tf.Tensor,
    x_ids: tf.Tensor,
    y_ids: tf.Tensor,
    *,
    normalize: bool,
    spec: LogitSpec,
    labels: tf.Tensor | None,
    bias: tf.Tensor,
    offsets: tf.Tensor | None,
    weights: tf.Tensor | None,
) -> tf.Tensor:
    """The mean of `cross_entropies`, and of each right candidate's over the queries.

    There are `labels` only if the candidates are those of all replicas.
    """
    x, y = operands(x, y, scale, normalize)
    if weights is None:
        present = tf.ones([size(x)], tf.bool)
    else:
        present = tf.not_equal(weights, 0)
    rows, columns = logsumexps(x, y, bias, x_ids, y_ids, present, spec)
    if labels is None:
        own = first_rows(y, x)
        columns = first_rows(columns, x)
    else:
        (of_each_replica,), _ = gathered([columns[None]])
        columns = safe_logsumexp(of_each_replica, 0)
        own = take_rows(y, labels)
        columns = take_rows(columns, labels)
    right = tf.reduce_sum(x * own, 1)
    with_offsets = right if offsets is None else right + offsets
    forward = tf.nn.softplus(rows - with_offsets)
    reverse = tf.nn.softplus(columns - right)
    return weighted((forward + reverse) / 2, weights)


def _require_a_candidate_for_each(
    checks: arguments.Checks, queries: tf.Tensor, candidates: tf.Tensor
) -> None:
    needed = size(queries)
    given = size(candidates)
    queries_named = f"queries, {needed}" if isinstance(needed, int) else "queries"
    rule = f"there must be at least as many candidates as {queries_named}, but their number is"
    checks.require(given >= needed, rule, given)


def _extended(values: tf.Tensor, filler: int, candidates: tf.Tensor) -> tf.Tensor:
    """With `filler` for the candidates that `values` does not reach."""
    values_then_filler = tf.concat([values, tf.constant([filler], values.dtype)], 0)
    return tf.gather(values_then_filler, tf.minimum(tf.range(size(candidates)), size(values)))


def _present_candidates(weights: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """A candidate is absent with its query. The further ones, which have no query, are present."""
    return _extended(tf.not_equal(weights, 0), True, candidates)


def _distinct_ids(candidates: tf.Tensor, across_replicas: bool) -> tf.Tensor:
    rows = tf.cast(tf.range(size(candidates)), tf.int64)
    if across_replicas:
        return rows + replica_number() * _IDS_OF_A_REPLICA
    return rows


def _checked_ids(
    checks: arguments.Checks, ids: tf.Tensor, points: tf.Tensor, mask: tf.Tensor | None
) -> tf.Tensor:
    if ids.dtype == tf.bool:
        raise TypeError(f"{checks.function}: candidate_ids has dtype bool, but must be integers")
    if ids.dtype.is_floating:
        mask = None if mask is None else first_rows(mask, ids)
        require_exact(checks, "candidate_ids", ids, mask)
        whole = tf.equal(ids, tf.floor(ids))
        rule = "candidate_ids must be whole numbers, but holds"
        if mask is not None:
            whole |= ~mask
        checks.require(whole, rule, ids)
    has_all = points.shape[0] is not None and ids.shape[0] == points.shape[0]
    if has_all:
        return as_ids(ids)
    return _extended(as_ids(ids), _NO_ID, points)


def _checked_bias(
    checks: arguments.Checks,
    given: TensorLike | None,
    points: tf.Tensor,
    mask: tf.Tensor | None,
    dtype: tf.DType,
) -> tf.Tensor:
    """The correction for how likely each candidate is to be sampled."""
    if given is None:
        return tf.zeros([size(points)], dtype)
    name = "sampling_probability"
    probability = tf.cast(arguments.tensor(checks.function, name, given, dtype), dtype)
    probability = arguments.one_for_each(checks.function, name, probability, points)
    if mask is not None:
        probability = tf.where(mask, probability, 1)
    checks.require(probability > 0, f"{name} must be above 0, but holds", probability)
    return -tf.math.log(probability)
