"""The arguments that say which keys a query may get: `exclude` and `where`."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._arguments.indices import checked_item, integers
from tf_normops._runtime.private_api import tracing_for_xla
from tf_normops._tensors import with_shape


class Exclusions(NamedTuple):
    """Ids in int64, of which the negative ones are padding."""

    values: tf.Tensor  # (N, E), or (1, E) for all queries; or, with `spans`, all rows end to end
    spans: tf.Tensor | None = None  # (N, 2): where each query's row begins and ends


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)


def rows_as_tensor(function: str, exclude: Any) -> Any:
    """A list of rows, which may differ in length, as a tensor. Anything else stays as it is."""
    if not (isinstance(exclude, list | tuple) and exclude and all(map(_is_row, exclude))):
        return exclude
    rows = checked_item(function, "exclude", exclude)
    lengths = [len(row) for row in rows]
    if tf.executing_eagerly() and min(lengths) < max(lengths):
        values = integers(function, "exclude", list(itertools.chain.from_iterable(rows)))
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    # A trace may be bound for XLA or for an export, which take nothing ragged.
    padded = [[*row, *itertools.repeat(-1, max(lengths) - len(row))] for row in rows]
    return integers(function, "exclude", padded)


def exclusions(function: str, exclude: Any, queries: tf.Tensor) -> Exclusions:
    exclude = rows_as_tensor(function, exclude)
    if not isinstance(exclude, tf.RaggedTensor):
        return Exclusions(_own_or_shared(function, "exclude", exclude, queries))
    _require_rows(function, "exclude", exclude.shape, queries)
    values = integers(function, "exclude", exclude.flat_values)
    if tracing_for_xla():
        return Exclusions(exclude.with_flat_values(values).to_tensor(-1))
    splits = tf.cast(exclude.row_splits, tf.int64)
    return Exclusions(values, tf.stack([splits[:-1], splits[1:]], 1))


def where(function: str, value: Any, queries: tf.Tensor) -> tf.Tensor:
    """`(N, A)`, or `(1, A)` for all queries, in int64."""
    return _own_or_shared(function, "where", value, queries)


def _own_or_shared(function: str, argument: str, value: Any, queries: tf.Tensor) -> tf.Tensor:
    values = integers(function, argument, value)
    if values.shape.rank == 1:
        return tf.expand_dims(values, 0)
    _require_rows(function, argument, values.shape, queries)
    return with_shape(values, [None, None])


def _require_rows(function: str, argument: str, shape: tf.TensorShape, queries: tf.Tensor) -> None:
    if not shape.is_compatible_with([queries.shape[0], None]):
        raise ValueError(
            f"{function}: {argument} has shape {shape}, but must have a row for each row of "
            f"queries, whose shape is {queries.shape}, or be a single row of rank 1 for all"
        )
