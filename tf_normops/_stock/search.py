"""Exact search in stock ops, at about the cost of a matmul.

A matmul estimates each key's similarity (see similarity.py). The best few, the *shortlist*, are
measured exactly and ranked. That is the answer if the k-th of them beats the shortlist's last
estimate by more than the error, since no other key can then be as good. Such a query is *certain*.

The others are searched again. On a GPU, whose matmul has few digits, that is first by a finer
estimate. A query that is still uncertain is measured exactly against every key.

The CPU's form may be exported, and then run on a GPU. So it allows for TF32 too, unless the matmul
itself shows that it has all its digits.

Every shape is one that XLA can work out. Outside XLA, and but for a ragged `exclude`, it uses only
ops that ONNX and LiteRT have.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._stock.blocks import Block, loop_if_needed, over_blocks
from tf_normops._stock.bounds import as_many_as, never_empty, padded_to_max_size
from tf_normops._stock.filters import Filter, KeyMetadata, Queries, positions
from tf_normops._stock.metrics import between_rows
from tf_normops._stock.outlier_keys import OutlierKeys, fixed_estimate
from tf_normops._stock.similarity import (
    SPLIT_ERROR,
    TF32_ERROR,
    Similarity,
    key_squares,
    min_safe_square,
    plain_matmul,
    precision_probes,
    split_matmul,
    summation_error,
)
from tf_normops._tensors import ceil_div, in_compute_type, int64, maximum, minimum, size, with_shape
from tf_normops._types import Size, Tensors

# The finer estimate takes so many queries at once, and makes a few tensors of so many elements.
_FINE_QUERIES = 256
_FINE_ELEMENTS = 2**24
# With distinct ids, so many queries at once get a shortlist that is so many times as long.
_DEEP_QUERIES = 16
_DEEPENING = 8
# A long row is searched in runs of so many keys. Any other number of keys costs a padded copy.
RUN_LENGTH = 32


# From estimates to the largest of each row, and their columns.
_Select = Callable[[tf.Tensor], Tensors]


class _Shortlist(NamedTuple):
    similarity: Similarity
    estimates: tf.Tensor
    indices: tf.Tensor
    fixed_estimate: float | tf.Tensor  # which the outliers among the keys have


class _TopK:
    """Finds the largest k of each row of so many `columns`.

    They all lie in the k *runs* of adjacent columns that have the largest maxima. A maximum is much
    cheaper than a top-k, so only those runs are searched. That gains nothing in a short row, whose
    runs are therefore single columns.
    """

    def __init__(self, columns: Size, k: Size) -> None:
        self._k = k
        is_long = minimum(columns // (2 * RUN_LENGTH * maximum(k, 1)), 1)
        self._run_length = 1 + is_long * (RUN_LENGTH - 1)
        self._runs = maximum(ceil_div(columns, self._run_length), k)
        self.missing_columns = self._runs * self._run_length - columns

    def __call__(self, values: tf.Tensor) -> Tensors:
        """The values and their columns, with -inf where there are too few."""
        padding = [[0, 0], [0, self.missing_columns]]
        return self.of_whole_runs(tf.pad(values, padding, constant_values=-math.inf))

    def of_whole_runs(self, values: tf.Tensor) -> Tensors:
        """The same, for values that have the `missing_columns` already."""
        rows = size(values)
        k = self._k
        length = self._run_length
        by_run = tf.reshape(values, [rows, self._runs, length])
        best_runs = int64(tf.math.top_k(tf.reduce_max(by_run, 2), k).indices)
        # They are put in order, so that a tie goes to the lower column.
        best_runs = -tf.math.top_k(-best_runs, k).values
        near = tf.reshape(tf.gather(by_run, best_runs, batch_dims=1), [rows, k * length])
        largest, places = tf.math.top_k(near, k)
        # These are looked up, since LiteRT divides no int64.
        every_place = tf.range(k * length)
        runs = tf.gather(best_runs, tf.gather(every_place // length, places), batch_dims=1)
        return largest, runs * int64(length) + tf.gather(int64(every_place % length), places)


class ShortlistSearch:
    """Searches the keys that pass the `given` queries' filters. `squares` is optional."""

    def __init__(
        self,
        given: Queries,
        keys: tf.Tensor,
        metadata: KeyMetadata,
        ragged: tf.Tensor,
        squares: tf.Tensor | None,
        k: Size,
        metric: str,
        distinct_ids: bool,
        target: Target,
    ) -> None:
        self._distinct = metadata.ids if distinct_ids else None  # the ids that must not repeat
        self._target = target
        keys = in_compute_type(padded_to_max_size(tf.stop_gradient(keys), target))
        self._keys = keys
        self._filter = Filter(size(keys), metadata, given, ragged, target)
        self._count = int64(metadata.count)
        self._k = k
        self._metric = metric
        self._last_key = int64(size(keys) - 1)
        if squares is None:
            self._squares = key_squares(keys, metric)
        else:
            self._squares = tf.stop_gradient(squares)
        self._outliers = OutlierKeys(self._squares, self._filter.present)
        self._longest = self._outliers.longest_other
        self._block_estimates = target.block_estimates
        self._in_tf32 = target.rounds_to_tf32(keys)
        if self._in_tf32 and target.under_xla:  # where they are in float16
            self._block_estimates *= 2
        # The larger the error, the longer a shortlist must be for its last key to be clearly worse.
        spare_places = k + 44 if self._in_tf32 else k // 4 + 6
        self._length = k + spare_places
        # Beyond many of the nearest keys, the next ones lie closer together.
        if self._filter.excludes_many:
            self._length += 16
        if self._distinct is not None:  # several keys of a shortlist may share an id
            self._length += 3 * k

    def indices(self) -> tf.Tensor:
        """`(N, k)`, in int64, and -1 where a place cannot be filled."""
        given = self._filter.queries
        points = in_compute_type(tf.stop_gradient(given.points))
        queries = given._replace(points=points).take(self._with_some_rows)
        by_matmul = self._first_search()
        (found, certain), _ = over_blocks(
            lambda block, _: (by_matmul(queries.take(block.take)), []),
            size(queries.points),
            self._block_queries(),
            self._target,
        )
        # tf.vectorized_map must know these shapes, to batch the loops below.
        static_k = self._k if isinstance(self._k, int) else None
        found = with_shape(found, [queries.points.shape[0], static_k])
        certain = with_shape(certain, queries.points.shape[:1])
        if self._distinct is not None:
            rows = minimum(size(queries.points), _DEEP_QUERIES)
            found, certain = _search_again(
                self._deeper_search(), rows, queries, found, certain, self._target
            )
        if self._in_tf32:
            max_rows = minimum(self._filter.max_queries(_FINE_ELEMENTS), _FINE_QUERIES)
            rows = minimum(size(queries.points), max_rows)
            found, certain = _search_again(
                self._by_split_matmul, rows, queries, found, certain, self._target
            )
        found, _ = _search_again(self._by_differences, 1, queries, found, certain, self._target)
        return with_shape(as_many_as(found, given.points), [given.points.shape[0], static_k])

    def _with_some_rows(self, part: tf.Tensor) -> tf.Tensor:
        if self._target.under_xla:
            return padded_to_max_size(part, self._target)
        return never_empty(part)

    def _block_queries(self) -> Size:
        for_each_listed = maximum(size(self._keys, 1), RUN_LENGTH)
        widest = maximum(size(self._keys), self._length * for_each_listed * 2)
        return maximum(self._block_estimates // widest, 1)

    def _first_search(self) -> Callable[[Queries], Tensors]:
        """The search by a plain matmul, with the keys made ready for it.

        It gets `columns`: the keys, their squares, and which of them are eligible.
        """
        top_k = _TopK(size(self._keys), self._length)
        columns = [self._keys, self._squares, self._filter.eligible]
        if self._target.under_xla and self._in_tf32:
            return functools.partial(self._by_float16_estimates, columns, top_k)
        if self._in_tf32 or self._keys.dtype == tf.float64:
            by_matmul = self._by_known_precision
        else:
            by_matmul = self._by_probed_precision
        if self._target.under_xla:  # which pads the estimates without copying them
            return functools.partial(by_matmul, columns, top_k)
        # Other runtimes would copy them, even to add nothing, but pad constant keys beforehand.
        padding = [[0, top_k.missing_columns], [0, 0]]
        keys = tf.pad(self._keys, padding)
        squares = tf.pad(self._squares, padding[:1])
        # ONNX pads no booleans.
        eligible = tf.pad(tf.cast(self._filter.eligible, tf.float32), padding[:1]) > 0
        columns = [keys, squares, eligible]
        return functools.partial(by_matmul, columns, top_k.of_whole_runs)

    def _deeper_search(self) -> Callable[[Queries], Tensors]:
        """For a query whose shortlist has been filled by the keys of fewer than k ids."""
        deeper = copy.copy(self)
        deeper._length = self._length * _DEEPENING
        return deeper._first_search()

    def _by_float16_estimates(self, columns: Tensors, top_k: _Select, queries: Queries) -> Tensors:
        """XLA has the matmul itself round its results, which halves the traffic that bounds it."""
        similarity = Similarity(queries.points, self._metric, self._longest)
        unit = similarity.largest() / 2**15
        estimates = tf.cast(similarity.estimates(plain_matmul, *columns, unit=unit), tf.float16)
        estimates, indices = top_k(self._filtered(estimates, columns[2], queries))
        estimates = tf.cast(estimates, tf.float32) * unit
        # The second term is for a result so small that float16 flushes it to 0.
        rounding = tf.abs(tf.reduce_min(estimates, 1, keepdims=True)) / 2**10 + unit / 2**14
        shortlist = _Shortlist(similarity, estimates, indices, fixed_estimate(tf.float16) * unit)
        return self._verified(queries, shortlist, TF32_ERROR, rounding)

    def _by_known_precision(self, columns: Tensors, top_k: _Select, queries: Queries) -> Tensors:
        """In TF32, or in float64, which no device rounds."""
        similarity = Similarity(queries.points, self._metric, self._longest)
        estimates = similarity.estimates(plain_matmul, *columns)
        estimates, indices = top_k(self._filtered(estimates, columns[2], queries))
        shortlist = _Shortlist(similarity, estimates, indices, fixed_estimate(estimates.dtype))
        return self._verified(queries, shortlist, TF32_ERROR if self._in_tf32 else 0.0)

    def _by_probed_precision(self, columns: Tensors, top_k: _Select, queries: Queries) -> Tensors:
        """In float32, on a device that may or may not keep its digits."""
        similarity = Similarity(queries.points, self._metric, self._longest)
        count = size(queries.points)
        probes = precision_probes(tf.gather(self._keys, self._outliers.a_long_key))
        estimates = similarity.estimates(
            lambda points, keys: plain_matmul(tf.concat([points, probes], 0), keys), *columns
        )
        # The probes stay with the queries until after the top-k, since slicing them off the
        # estimates would copy those.
        with_probes = queries.with_unfiltered_rows(size(probes))
        estimates, indices = top_k(self._filtered(estimates, columns[2], with_probes))
        fixed = fixed_estimate(estimates.dtype)
        shortlist = _Shortlist(similarity, estimates[:count], indices[:count], fixed)
        has_all_digits = tf.reduce_any(estimates[count] < estimates[count + 1])
        return self._verified(queries, shortlist, tf.where(has_all_digits, 0.0, TF32_ERROR))

    def _filtered(self, estimates: tf.Tensor, eligible: tf.Tensor, queries: Queries) -> tf.Tensor:
        return self._filter.apply(self._with_outliers(estimates, eligible), queries)

    def _with_outliers(self, estimates: tf.Tensor, eligible: tf.Tensor) -> tf.Tensor:
        # XLA fuses it with the next pass over the estimates, which have a column for each key.
        if self._target.under_xla:
            return self._outliers.with_fixed_estimates(estimates, eligible, tf.identity)

        def fixed() -> tf.Tensor:
            keys = tf.minimum(positions(size(eligible), self._target), self._last_key)
            return self._outliers.with_fixed_estimates(
                estimates, eligible, lambda column: tf.gather(column, keys)
            )

        # Elsewhere it costs passes of its own, and the columns run past the keys.
        return with_shape(tf.cond(self._outliers.exist, fixed, lambda: estimates), estimates.shape)

    def _by_split_matmul(self, queries: Queries) -> Tensors:
        """The search by the finer estimate. It copies the keys, and so takes them in blocks."""
        length = self._length
        centre = tf.zeros([], self._keys.dtype)
        longest = self._longest
        if "euclidean" in self._metric:  # the origin moves to a key, in case all are far from it
            centre = tf.gather(self._keys, self._outliers.first_other(self._filter.eligible))
            longest *= 2
        similarity = Similarity(queries.points - centre, self._metric, longest)

        def step(block: Block, best: Tensors) -> tuple[Tensors, Tensors]:
            keys = block.take(self._keys) - centre
            valid = block.fill_repeats(block.take(self._filter.eligible), False)
            squares = key_squares(keys, self._metric)
            estimates = similarity.estimates(split_matmul, keys, squares, valid)
            estimates = self._outliers.with_fixed_estimates(estimates, valid, block.take)
            estimates = self._filter.apply(estimates, queries, block.first)
            estimates, columns = _TopK(block.rows, length)(estimates)
            indices = tf.where(
                columns < int64(block.rows), int64(block.first) + columns, self._count
            )
            if best:
                estimates, order = tf.math.top_k(tf.concat([best[0], estimates], 1), length)
                indices = tf.gather(tf.concat([best[1], indices], 1), order, batch_dims=1)
            return [], [estimates, indices]

        block_keys = maximum(_FINE_ELEMENTS // maximum(3 * size(self._keys, 1), _FINE_QUERIES), 1)
        _, (estimates, indices) = over_blocks(step, size(self._keys), block_keys, self._target)
        # The sum has three terms for each coordinate, and tensor cores may truncate it.
        error = SPLIT_ERROR + 5 * summation_error(self._keys)
        shortlist = _Shortlist(similarity, estimates, indices, fixed_estimate(estimates.dtype))
        return self._verified(queries, shortlist, error)

    def _by_differences(self, query: Queries) -> Tensors:
        distances = between_rows(query.points, self._keys, self._metric)[None]
        # Places past the last key are added, since k may be more than there are keys.
        distances = tf.pad(distances, [[0, 0], [0, self._k]])
        eligible = self._filter.eligible_for(query)
        indices = tf.where(eligible, positions(size(self._keys), self._target), self._count)
        indices = tf.concat([indices, tf.fill([self._k], self._count)], 0)[None]
        return self._ranked(query, distances, indices)[0], tf.ones([1], tf.int32)

    def _verified(
        self,
        queries: Queries,
        shortlist: _Shortlist,
        product_error: float | tf.Tensor,
        rounding: float | tf.Tensor = 0.0,
    ) -> Tensors:
        """The best keys of the shortlist, and for each query 1 if it is certain and otherwise 0."""
        similarity, estimates, indices, fixed = shortlist
        # If this were a slice of the top-k, XLA would sort whole rows.
        last_estimate = tf.reduce_min(estimates, 1, keepdims=True)
        # The shortlist is put in the order of the keys, so that a tie goes to the lower index.
        order = tf.math.top_k(-indices, size(indices, 1)).indices
        estimates, indices = (tf.gather(t, order, batch_dims=1) for t in (estimates, indices))
        # Where too few keys pass the filter, others fill the shortlist.
        indices = tf.where(estimates > -math.inf, indices, self._count)
        keys = tf.gather(self._keys, tf.minimum(indices, self._last_key))
        distances = between_rows(queries.points[:, None], keys, self._metric)
        found, order = self._ranked(queries, distances, indices)
        worst = tf.gather(distances, order[:, -1:], batch_dims=1)

        error = summation_error(self._keys) * similarity.size_of_terms(worst)
        error += min_safe_square(self._keys)
        error += product_error * similarity.product_size(worst) + rounding
        # A matmul with even fewer digits, such as a TPU's, breaks that bound. The shortlist shows
        # how large its errors are.
        seen = tf.abs(estimates - similarity.exact(distances))
        seen = tf.reduce_max(tf.where(tf.abs(estimates) < fixed, seen, -math.inf), 1, True)
        beaten = (last_estimate + tf.maximum(error, 4 * seen) < similarity.exact(worst))[:, 0]
        if self._metric in ("cosine", "dot"):
            # A zero query ties with every key, and so its shortlist holds the first ones.
            beaten |= tf.reduce_max(tf.abs(queries.points), 1) <= 0
        # Outliers may have crowded out other keys, or each other.
        outliers = tf.reduce_sum(tf.cast(estimates >= fixed, tf.float32), 1)
        beaten &= outliers <= tf.cast(self._length - self._k, tf.float32)
        # Unless an estimate has overflowed, a shortlist with room left holds every key that passes.
        holds_all = ((last_estimate <= -math.inf) & (similarity.size_of_terms() < math.inf))[:, 0]
        holds_all &= tf.reduce_sum(tf.abs(queries.points), 1) < math.inf
        certain = holds_all | (beaten & (found[:, -1] >= 0))
        return found, tf.cast(certain, tf.int32)

    def _ranked(self, queries: Queries, distances: tf.Tensor, indices: tf.Tensor) -> Tensors:
        """The best k of these keys, and their columns: NaN after all others, and -1 after those."""
        valid = indices < self._count
        if queries.own is not None:
            valid &= tf.not_equal(indices, queries.own[:, None])
        # The lowest numbers are kept free to rank an infinite distance, then NaN, then no key.
        lowest = distances.dtype.min
        merit = distances if self._metric == "dot" else -distances
        merit = tf.maximum(merit, lowest * 0.999999)
        # ONNX's converter keeps a NaN out of the result only for this very condition.
        merit = tf.where(tf.not_equal(distances, distances), lowest * 0.9999995, merit)
        merit = tf.where(valid, merit, -math.inf)
        found = tf.where(valid, indices, -1)
        if self._distinct is None:
            order = tf.math.top_k(merit, self._k).indices
            return tf.gather(found, order, batch_dims=1), order
        ids = tf.gather(self._distinct, tf.minimum(indices, self._last_key))
        order, is_filled = _best_of_each_id(merit, ids, self._k)
        return tf.where(is_filled, tf.gather(found, order, batch_dims=1), -1), order


def _best_of_each_id(merit: tf.Tensor, ids: tf.Tensor, k: Size) -> Tensors:
    """The columns of each row's k best ids, by each one's best column, and whether there is one."""
    columns = size(merit, 1)
    by_merit = tf.math.top_k(merit, columns).indices
    # A top-k is stable, so each run of one id begins with its best rank.
    sorted_ids, ranks = tf.math.top_k(tf.gather(ids, by_merit, batch_dims=1), columns)
    previous_ids = tf.concat([sorted_ids[:, :1] - 1, sorted_ids[:, :-1]], 1)
    no_rank = int64(columns)
    ranks = tf.where(tf.equal(sorted_ids, previous_ids), no_rank, int64(ranks))
    best_ranks = -tf.math.top_k(-ranks, k).values
    order = tf.gather(by_merit, tf.minimum(best_ranks, no_rank - 1), batch_dims=1)
    return order, best_ranks < no_rank


def _search_again(
    search: Callable[[Queries], Tensors],
    rows: Size,
    queries: Queries,
    found: tf.Tensor,
    certain: tf.Tensor,
    target: Target,
) -> Tensors:
    """Gives each uncertain query to `search` once, so many rows at a time."""

    def one_turn(results: Tensors, waiting: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        picked, chosen = tf.math.top_k(waiting, rows)
        again = search(queries.take(lambda part: tf.gather(part, chosen)))
        # Certain queries fill the turn where too few are waiting, and they keep their results.
        old_found, old_certain = (tf.gather(result, chosen) for result in results)
        updates = [
            tf.where(picked[:, None] > 0, again[0], old_found),
            tf.maximum(again[1], old_certain),
            tf.zeros_like(picked),
        ]
        *results, waiting = (
            with_shape(tf.tensor_scatter_nd_update(old, chosen[:, None], new), old.shape)
            for old, new in zip([*results, waiting], updates, strict=True)
        )
        return results, waiting

    start = [found, certain], 1 - certain
    results: Tensors = loop_if_needed(
        lambda _, waiting: tf.reduce_sum(waiting) > 0, one_turn, start, target
    )
    return results
