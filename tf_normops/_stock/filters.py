"""Which keys a query may get, in stock ops.

The estimates of the others become -inf before a shortlist is picked, so no filter can use it up.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import optimization_barrier
from tf_normops._tensors import int64, maximum, size, with_shape
from tf_normops._types import Size

# Up to so many ids for each query, every key is compared with each. XLA does that in one pass.
_FEW_IDS = 4
_FEW_IDS_UNDER_XLA = 32


class Queries(NamedTuple):
    """Each part has a row for each query, or is None."""

    points: tf.Tensor
    own: tf.Tensor | None = None  # one index that the query must not be given
    exclude: tf.Tensor | None = None  # ids that it must not be given
    spans: tf.Tensor | None = None  # where more of those begin and end in the filter's `ragged`
    where: tf.Tensor | None = None

    def take(self, rows: Callable[[tf.Tensor], tf.Tensor]) -> "Queries":
        return Queries(*(None if part is None else rows(part) for part in self))

    def with_unfiltered_rows(self, count: int) -> "Queries":
        """With `count` more rows at the end. They hold -1, which rules no key out."""

        def padded(part: tf.Tensor) -> tf.Tensor:
            padding = [[0, count]] + [[0, 0]] * (part.shape.rank - 1)
            return tf.pad(part, padding, constant_values=-1)

        return self.take(padded)


class KeyMetadata(NamedTuple):
    """What a filter knows of the keys. Only the first `count` are searched."""

    count: tf.Tensor
    ids: tf.Tensor | None = None  # by default a key's id is its index
    valid: tf.Tensor | None = None
    attributes: tf.Tensor | None = None


def positions(count: Size, target: Target) -> tf.Tensor:
    """tf.range in int64. XLA would store that in its program, so that the program would grow."""
    if not target.under_xla:
        return tf.range(int64(count))
    return int64(tf.cumsum(optimization_barrier(tf.ones([count], tf.int32)), exclusive=True))


class Filter:
    """The filters of a call, for so many `rows` of keys.

    `given` may have a single row of `exclude` or `where`, which all queries then share.

    Attributes:
        present: For each row, whether it holds a key.
        eligible: For each row, whether it also passes all that the queries share.
        queries: `given`, without what they share.
        excludes_many: Whether a query may exclude more than a few ids.
    """

    def __init__(
        self, rows: Size, metadata: KeyMetadata, given: Queries, ragged: tf.Tensor, target: Target
    ) -> None:
        self._target = target
        self._rows = rows
        self._ids = metadata.ids
        self._attributes = metadata.attributes
        self.present = positions(rows, target) < metadata.count
        if metadata.valid is not None:
            self.present &= metadata.valid
        self.eligible = self.present
        self.excludes_many = given.spans is not None or not _are_few(given.exclude, target)
        # Many ids are turned into indices: each into that of the first key that has it.
        self._ragged = ragged
        self._firsts = None
        if metadata.ids is not None and self.excludes_many:
            excluded = [given.exclude, ragged]
            self._firsts, excluded = _first_keys(metadata.ids, self.eligible, excluded, target)
            exclude, self._ragged = excluded
            given = given._replace(exclude=exclude)
            self._ids = None

        shared = {
            name: part
            for name in ("exclude", "where")
            if (part := getattr(given, name)) is not None and part.shape[0] == 1
        }
        if shared:
            self.eligible &= self._allowed(Queries(given.points, **shared))
        self.queries = given._replace(**dict.fromkeys(shared))

    def eligible_for(self, query: Queries) -> tf.Tensor:
        """For one query, whether it may get each key, its `own` apart."""
        return self.eligible & self._allowed(query)

    def _allowed(self, query: Queries) -> tf.Tensor:
        return self.apply(tf.zeros([1, self._rows]), query)[0] > -math.inf

    def apply(self, estimates: tf.Tensor, queries: Queries, first_key: Size = 0) -> tf.Tensor:
        """-inf wherever a query's own filters rule a key out. The columns may run past the keys."""

        def of_keys(column: tf.Tensor) -> tf.Tensor:
            keys = int64(first_key) + positions(size(estimates, 1), self._target)
            return tf.gather(column, tf.minimum(keys, int64(self._rows - 1)))

        def ruled_out(mask: tf.Tensor) -> tf.Tensor:
            """`mask` is `(reasons, queries, keys)`."""
            return tf.where(
                tf.reduce_any(mask, 0), tf.constant(-math.inf, estimates.dtype), estimates
            )

        if queries.where is not None:
            wanted = tf.expand_dims(tf.transpose(queries.where), 2)
            values = tf.expand_dims(tf.transpose(of_keys(self._attributes)), 1)
            estimates = ruled_out(tf.not_equal(values, wanted) & (wanted >= 0))
        if queries.exclude is not None and self._ids is not None:
            excluded = tf.expand_dims(tf.transpose(queries.exclude), 2)
            return ruled_out(tf.equal(excluded, of_keys(self._ids)))
        height = size(estimates)
        width = size(estimates, 1)
        for rows, keys in self._excluded_pairs(queries):
            if self._firsts is None:
                columns = keys - int64(first_key)
                estimates += _penalties(rows, columns, height, width, estimates.dtype)[:height]
            else:  # transposed, since rows are much faster to gather than columns
                table = _penalties(keys, rows, self._rows, height, estimates.dtype)
                estimates += tf.transpose(tf.gather(table, of_keys(self._firsts)))
        return estimates

    def _excluded_pairs(self, queries: Queries) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        """Queries and the indices that they exclude, in int64. The two broadcast together."""
        if queries.exclude is not None:
            rows = tf.expand_dims(tf.range(size(queries.exclude)), 1)
            yield int64(rows), queries.exclude
        if queries.spans is not None:
            yield _pairs_in_spans(self._ragged, queries.spans, self._target)

    def max_queries(self, elements: int) -> Size:
        """The most queries for which `apply` makes no tensor with more `elements`."""
        if self._firsts is None:
            return elements
        return maximum(elements // self._rows, 1)


def _are_few(exclude: tf.Tensor | None, target: Target) -> bool:
    if exclude is None:
        return True
    limit = _FEW_IDS_UNDER_XLA if target.under_xla else _FEW_IDS
    return exclude.shape[1] is not None and exclude.shape[1] <= limit


def _pairs_in_spans(
    ragged: tf.Tensor, spans: tf.Tensor, target: Target
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each value of `ragged` in these spans, and the number of its span. XLA has no ragged ops.

    Under XLA there are always as many pairs as `ragged` has values, and the spare ones get a number
    past the last span. Only the spans that repeat an earlier one, at a block's end, may be cut off.
    """
    begins, ends = tf.unstack(spans, 2, 1)
    listed_ends = tf.cumsum(ends - begins)  # with the spans laid end to end
    if target.under_xla:
        count = size(ragged)
    else:
        count = tf.cast(listed_ends[-1], tf.int32)
    boundaries = tf.math.unsorted_segment_sum(
        tf.ones_like(listed_ends),
        tf.clip_by_value(listed_ends, 0, int64(count)),
        count + 1,
    )
    rows = tf.cumsum(boundaries[:-1])
    shifts = tf.gather(ends - listed_ends, tf.minimum(rows, int64(size(spans)) - 1))
    places = positions(count, target) + shifts
    # One more value follows, so that there is something to gather even if all spans are empty.
    values = tf.concat([ragged, tf.constant([-1], tf.int64)], 0)
    values = tf.gather(values, tf.clip_by_value(places, 0, int64(size(ragged))))
    return rows, values


def _scattered(places: tf.Tensor, values: tf.Tensor, shape: list[Size]) -> tf.Tensor:
    """Zeros with these values put in. Of those that share a place, a runtime keeps one, or the sum.

    tf.scatter_nd would do, but tf.vectorized_map cannot batch it.
    """
    return tf.tensor_scatter_nd_update(tf.zeros(shape, values.dtype), places, values)


def _penalties(
    rows: tf.Tensor, columns: tf.Tensor, height: Size, width: Size, dtype: tf.DType
) -> tf.Tensor:
    """A matrix with -inf at these places and 0 elsewhere, and a last row for the places outside."""
    tall = int64(height)
    wide = int64(width)
    inside = ((rows >= 0) & (rows < tall)) & ((columns >= 0) & (columns < wide))
    places = tf.reshape(tf.where(inside, rows * wide + columns, tall * wide), [-1, 1])
    # On a CPU, this takes a tenth of the time of a scatter.
    flat = tf.raw_ops.SparseToDense(
        sparse_indices=places,
        output_shape=tf.reshape((tall + 1) * wide, [1]),
        sparse_values=tf.fill([size(places)], tf.constant(-math.inf, dtype)),
        default_value=tf.zeros([], dtype),
        validate_indices=False,
    )
    return tf.reshape(flat, [height + 1, width])


def _first_keys(
    ids: tf.Tensor, eligible: tf.Tensor, others: list[tf.Tensor | None], target: Target
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """For each of the keys' `ids`, and each in the `others`, the first key that has that id.

    Where there is none, it is no key's index. Keys that are not `eligible` may be passed over.
    """
    parts = [ids, *(tf.reshape(part, [-1]) for part in others if part is not None)]
    together = tf.concat(parts, 0)
    keys = positions(size(ids), target)
    # Ids that are distinct and about consecutive each get a slot of their own in a small table.
    slots = 4 * size(ids) + 1
    places = tf.maximum(together, 0) % int64(slots)
    own = tf.where(eligible, places[: size(ids)], int64(slots))
    table = _scattered(tf.expand_dims(own, 1), tf.where(eligible, keys + 1, 0), [slots + 1])
    found = tf.gather(table, places) - 1

    def by_table() -> tf.Tensor:
        return tf.where(tf.equal(tf.gather(ids, tf.maximum(found, 0)), together), found, -1)

    has_collisions = tf.reduce_any(eligible & tf.not_equal(found[: size(ids)], keys))
    firsts = tf.cond(has_collisions, lambda: _firsts_by_sorting(together), by_table)
    # They are cut apart by slices, since a GPU splits no int64.
    of_others = []
    first = size(ids)
    for part in others:
        if part is not None:
            count = tf.size(part)
            own = tf.reshape(firsts[first : first + count], tf.shape(part))
            part = with_shape(own, part.shape)
            first = first + count
        of_others.append(part)
    return tf.maximum(firsts[: size(ids)], 0), of_others


def _firsts_by_sorting(ids: tf.Tensor) -> tf.Tensor:
    """For each id, where it first occurs. ONNX and LiteRT have no tf.searchsorted."""
    count = size(ids)
    ordered, order = tf.math.top_k(ids, count)  # which is stable
    order = int64(order)
    starts_run = int64(tf.not_equal(ordered[1:], ordered[:-1]))
    starts_run = tf.concat([tf.ones([1], tf.int64), starts_run], 0)
    runs = tf.cumsum(starts_run)  # from 1, which leaves place 0 for all that start none
    fronts = _scattered(tf.expand_dims(runs * starts_run, 1), order, [count + 1])
    return _scattered(tf.expand_dims(order, 1), tf.gather(fronts, runs), [count])
