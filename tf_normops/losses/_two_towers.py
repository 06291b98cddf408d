"""InfoNCE on a batch as Keras holds it, in which each query has its own row of candidates."""

from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.tracing import unconverted
from tf_normops._tensors import size
from tf_normops._types import TensorLike
from tf_normops.losses._batch import as_ids, sample_weights
from tf_normops.losses._info_nce import info_nce
from tf_normops.losses._replicas import gathered, summed

_PADDING_ID = -1


@unconverted
def losses_and_mean(
    function: str,
    queries: tf.Tensor,
    candidates: tf.Tensor,
    *,
    ids: TensorLike | None,
    weights: TensorLike | None,
    query_mask: tf.Tensor | None,
    candidate_mask: tf.Tensor | None,
    across_replicas: bool,
    sampling_probability: TensorLike | None = None,
    ids_may_be_dummies: bool = False,
    **options: Any,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each query's weighted loss, and their sum over the number of present queries.

    Args:
        function: The name to begin errors with.
        queries: `(B, D)`.
        candidates: `(B, C, D)`, with the right one first.
        ids: `(B, C)`, or those of the right candidates alone.
        weights: `(B,)`.
        query_mask: `(B,)`.
        candidate_mask: `(B, C)`.
        across_replicas: As in `info_nce`, which takes the other `options` too.
        sampling_probability: `(B, C)`.
        ids_may_be_dummies: Whether one value throughout the batch counts as no ids.
    """
    weights = _weights(function, weights, queries, query_mask, candidate_mask)
    masks = [] if candidate_mask is None else [candidate_mask]
    if weights is not None:
        masks.append(tf.not_equal(weights, 0)[:, None])
    ignores_ids = None
    if ids is not None:
        ids = _table(function, "ids", ids, candidates, right_ones_suffice=True)
        if ids_may_be_dummies:
            ignores_ids = _are_all_equal(ids, weights, across_replicas)
        masks += _padding_masks(ids, ignores_ids)
    if sampling_probability is not None:
        name = "sampling_probability"
        sampling_probability = _table(function, name, sampling_probability, candidates)
    if masks:
        present = tf.ones([size(candidates), size(candidates, 1)], tf.bool)
    else:
        present = None
    for mask in masks:
        present &= mask

    losses = info_nce(
        function,
        queries,
        _by_columns(candidates),
        ids=_by_columns(ids),
        sampling_probability=_by_columns(sampling_probability),
        present=_by_columns(present),
        weights=weights,
        across_replicas=across_replicas,
        ignores_ids=ignores_ids,
        **options,
    )
    if weights is None:
        count = size(queries)
    else:
        count = tf.math.count_nonzero(weights)
    sums = tf.stack([tf.reduce_sum(losses), tf.cast(count, losses.dtype)])
    if across_replicas:
        sums = summed(sums)
    total, count = tf.unstack(sums, 2)
    return losses, total / tf.maximum(count, 1)


def _weights(
    function: str,
    given: TensorLike | None,
    queries: tf.Tensor,
    query_mask: tf.Tensor | None,
    candidate_mask: tf.Tensor | None,
) -> tf.Tensor | None:
    """0 for a query that is masked, or whose right candidate is."""
    right_mask = None if candidate_mask is None else candidate_mask[:, 0]
    masks = [mask for mask in (query_mask, right_mask) if mask is not None]
    if given is None and not masks:
        return None
    weights = sample_weights(function, given, queries)
    for mask in masks:
        weights = tf.where(mask, weights, 0)
    return weights


def _are_all_equal(ids: tf.Tensor, weights: tf.Tensor | None, across_replicas: bool) -> tf.Tensor:
    """Whether the queries that are present have one id throughout."""
    lows = highs = as_ids(ids)
    if weights is not None:
        is_present = tf.not_equal(weights, 0)[:, None]
        lows = tf.where(is_present, lows, tf.int64.max)
        highs = tf.where(is_present, highs, tf.int64.min)
    low = tf.reduce_min(lows)
    high = tf.reduce_max(highs)
    if across_replicas:
        (lows, highs), _ = gathered([tf.reshape(low, [1]), tf.reshape(high, [1])])
        low = tf.reduce_min(lows)
        high = tf.reduce_max(highs)
    return low >= high


def _padding_masks(ids: tf.Tensor, ignores_ids: tf.Tensor | None) -> list[tf.Tensor]:
    """False where an id after the first column marks padding, if one can."""
    is_signed = ids.dtype.is_floating or (ids.dtype.is_integer and not ids.dtype.is_unsigned)
    if not is_signed or ids.shape[1] == 1:
        return []
    mask = tf.not_equal(ids, _PADDING_ID) | tf.equal(tf.range(size(ids, 1)), 0)
    if ignores_ids is not None:
        mask |= ignores_ids
    return [mask]


def _table(
    function: str,
    argument: str,
    value: TensorLike,
    points: tf.Tensor,
    right_ones_suffice: bool = False,
) -> tf.Tensor:
    """One value for each of `points`, as `(B, C)`. Given `(B,)`, it is `(B, 1)`."""
    values = arguments.tensor(function, argument, value)
    table = values[:, None] if values.shape.rank == 1 else values
    rows, columns = points.shape[:2]
    if right_ones_suffice and table.shape.rank == 2 and table.shape[1] == 1:
        columns = 1
    if not table.shape.is_compatible_with([rows, columns]):
        raise ValueError(
            f"{function}: {argument} has shape {values.shape}, but must have one value for each "
            f"candidate, {points.shape[:2]}"
        )
    return tf.ensure_shape(table, [rows, columns])


def _by_columns(table: tf.Tensor | None) -> tf.Tensor:
    """`(B, C, ...)` as `(C * B, ...)`: the candidates of all queries, column after column."""
    if table is None:
        return None
    if table.shape[1] == 1:
        return tf.squeeze(table, 1)
    later_axes = range(2, table.shape.rank)
    shape = [size(table) * size(table, 1), *(size(table, axis) for axis in later_axes)]
    return tf.reshape(tf.transpose(table, [1, 0, *later_axes]), shape)
