"""The arguments that say which keys a query may get: `exclude` and `where`."""

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._arguments.checks import Checks
from tf_normops._arguments.containers import is_data_frame, unpacked
from tf_normops._arguments.indices import checked_item, integers
from tf_normops._tensors import size, with_shape
from tf_normops._types import IdLists, TensorLike

# In `where`, it matches every value. It fits int32, and no failed lookup or cast gives it.
ANY = -2_000_000_001
_WHERE_RULE = "where must hold attributes from 0, or tf_normops.ANY to match them all, but holds"


class Exclusions(NamedTuple):
    """Ids in int64, of which the negative ones are padding."""

    values: tf.Tensor  # (N, E), or (1, E) for all queries; or, with `spans`, all rows end to end
    spans: tf.Tensor | None = None  # (N, 2): where each query's row begins and ends


def id_lists(function: str, exclude: IdLists) -> tf.Tensor | tf.RaggedTensor:
    """`exclude` as a tensor, which is ragged where its rows may differ in length."""
    if isinstance(exclude, tf.RaggedTensor):
        return exclude
    if not is_data_frame(exclude):
        exclude = unpacked(exclude)
    if not isinstance(exclude, list | tuple):
        return integers(function, "exclude", exclude)
    rows = checked_item(function, "exclude", exclude)
    if not (rows and all(isinstance(row, list) for row in rows)):
        return integers(function, "exclude", rows)
    lengths = [len(row) for row in rows]
    if tf.executing_eagerly() and min(lengths) < max(lengths):
        values = integers(function, "exclude", list(itertools.chain.from_iterable(rows)))
        return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    # A trace may be bound for ONNX or LiteRT, which take nothing ragged.
    padded = [[*row, *itertools.repeat(-1, max(lengths) - len(row))] for row in rows]
    return integers(function, "exclude", padded)


def exclusions(checks: Checks, exclude: IdLists, queries: tf.Tensor) -> Exclusions:
    exclude = id_lists(checks.function, exclude)
    if not isinstance(exclude, tf.RaggedTensor):
        return Exclusions(_own_or_shared(checks, "exclude", exclude, queries))
    _require_matrix(checks.function, "exclude", exclude.shape, queries)
    splits = tf.cast(exclude.row_splits, tf.int64)
    spans = tf.stack([splits[:-1], splits[1:]], 1)
    _require_rows(checks, "exclude", spans, queries)
    return Exclusions(integers(checks.function, "exclude", exclude.flat_values), spans)


class Where(NamedTuple):
    """The attributes that the queries ask for."""

    values: tf.Tensor  # (N, A), or (1, A) for all queries, in int64
    # For each of those rows, whether it may match any key. None if all are known to be valid.
    is_valid: tf.Tensor | None


def where_tensor(function: str, value: TensorLike) -> tf.Tensor:
    """In int64. Its values are not checked."""
    return integers(function, "where", value, are_attributes=True)


def require_known_where(function: str, values: np.ndarray) -> None:
    Checks(function).require((values == ANY) | (values >= 0), _WHERE_RULE, values)


def where(checks: Checks, value: TensorLike, queries: tf.Tensor) -> Where:
    """A negative value other than ANY is an error. Where nothing can raise, it spoils its row."""
    values = where_tensor(checks.function, value)
    known = tf.get_static_value(values)
    values = _own_or_shared(checks, "where", values, queries)
    if known is not None:
        require_known_where(checks.function, known)
        return Where(values, None)
    is_valid = tf.equal(values, ANY) | (values >= 0)
    signs = Checks(checks.function)  # apart from `checks`, which would spoil all rows
    signs.require(is_valid, _WHERE_RULE, values)
    return Where(signs.guard(values), tf.reduce_all(is_valid, 1, keepdims=True))


def _own_or_shared(
    checks: Checks, argument: str, values: tf.Tensor, queries: tf.Tensor
) -> tf.Tensor:
    if values.shape.rank == 1:
        return tf.expand_dims(values, 0)
    _require_matrix(checks.function, argument, values.shape, queries)
    values = with_shape(values, [None, None])
    _require_rows(checks, argument, values, queries)
    return values


def _require_matrix(
    function: str, argument: str, shape: tf.TensorShape, queries: tf.Tensor
) -> None:
    if not shape.is_compatible_with([queries.shape[0], None]):
        raise ValueError(
            f"{function}: {argument} has shape {shape}, but must have a row for each row of "
            f"queries, whose shape is {queries.shape}, or be a single row of rank 1 for all"
        )


def _require_rows(checks: Checks, argument: str, values: tf.Tensor, queries: tf.Tensor) -> None:
    """Repeats `_require_matrix` at run time, if the size of the batch is not known before."""
    if values.shape[0] is None or queries.shape[0] is None:
        rule = f"{argument} must have a row for each row of queries, but its number of rows is"
        checks.require(tf.equal(size(values), size(queries)), rule, size(values))
