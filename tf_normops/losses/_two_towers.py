"""InfoNCE on a batch as Keras holds it, in which each query has its own row of candidates."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.private_api import unconverted
from tf_normops._tensors import size
from tf_normops.losses._batch import sample_weights
from tf_normops.losses._info_nce import Candidates, Options, info_nce
from tf_normops.losses._replicas import gathered

_PADDING_ID = -1


class Towers(NamedTuple):
    queries: tf.Tensor  # (B, D)
    candidates: tf.Tensor  # (B, C, D), with the right one first
    ids: Any  # (B, C), or those of the right candidates alone
    sampling_probability: Any  # (B, C)
    weights: Any  # (B,)
    query_mask: tf.Tensor | None  # (B,)
    candidate_mask: tf.Tensor | None  # (B, C)


@unconverted
def losses_and_mean(function: str, towers: Towers, options: Options) -> tuple[tf.Tensor, tf.Tensor]:
    """Each query's weighted loss, and their sum over the number of present queries."""
    weights = _weights(function, towers)
    losses = info_nce(function, towers.queries, _flat(function, towers, weights), weights, options)
    present = size(towers.queries) if weights is None else tf.math.count_nonzero(weights)
    sums = tf.stack([[tf.reduce_sum(losses), tf.cast(present, losses.dtype)]])
    total, count = tf.unstack(
        tf.reduce_sum(gathered([sums])[0] if options.across_replicas else sums, 0)
    )
    return losses, total / tf.maximum(count, 1)


def _weights(function: str, towers: Towers) -> tf.Tensor | None:
    """0 for a query that is masked, or whose right candidate is."""
    right_mask = None if towers.candidate_mask is None else towers.candidate_mask[:, 0]
    masks = [mask for mask in (towers.query_mask, right_mask) if mask is not None]
    if towers.weights is None and not masks:
        return None
    weights = sample_weights(function, towers.weights, towers.queries)
    for mask in masks:
        weights = tf.where(mask, weights, 0)
    return weights


def _flat(function: str, towers: Towers, weights: tf.Tensor | None) -> Candidates:
    """The candidates of all queries, column after column."""
    points, ids, probability = towers.candidates, towers.ids, towers.sampling_probability
    masks = [] if weights is None else [tf.not_equal(weights, 0)[:, None]]
    masks += [] if towers.candidate_mask is None else [towers.candidate_mask]
    if ids is not None:
        ids = _table(function, "ids", ids, points, right_ones_suffice=True)
        is_signed = ids.dtype.is_floating or (ids.dtype.is_integer and not ids.dtype.is_unsigned)
        if is_signed and ids.shape[1] != 1:
            masks.append(tf.not_equal(ids, _PADDING_ID) | tf.equal(tf.range(size(ids, 1)), 0))
    if probability is not None:
        probability = _table(function, "sampling_probability", probability, points)
    mask = tf.ones([size(points), size(points, 1)], tf.bool) if masks else None
    for part in masks:
        mask &= part
    tables = points, ids, probability, mask
    return Candidates(*(None if table is None else _by_columns(table) for table in tables))


def _table(
    function: str, argument: str, value: Any, points: tf.Tensor, right_ones_suffice: bool = False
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


def _by_columns(table: tf.Tensor) -> tf.Tensor:
    """`(B, C, ...)` as `(C * B, ...)`."""
    if table.shape[1] == 1:
        return tf.squeeze(table, 1)
    later_axes = range(2, table.shape.rank)
    shape = [size(table) * size(table, 1), *(size(table, axis) for axis in later_axes)]
    return tf.reshape(tf.transpose(table, [1, 0, *later_axes]), shape)
