"""Exact search in stock ops, at about the cost of a matmul.

A matmul gives each key a *score*, higher for a better one, but with an error. The best few, the
*shortlist*, are measured exactly and ranked. That is the answer if the k-th of them beats the last
score of the shortlist by more than the error, since no other key can then be as good. The rare
query for which it does not is measured exactly against every key.

Only ops that ONNX and LiteRT have are used, and every shape is one that XLA can work out.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._ops.arguments import in_compute_type, size, with_shape
from tf_normops._ops.l2_normalize import unit_and_norm
from tf_normops._ops.loops import least, most, rare_loop
from tf_normops._ops.metrics import between_rows

# Elements in the largest tensor for a block of queries.
_BLOCK_ELEMENTS = 2**24


def _least_square(points: tf.Tensor) -> float:
    """Underflow cannot have hurt a sum of squares from here up, at any length below 2^30."""
    limits = np.finfo(points.dtype.as_numpy_dtype)
    return float(limits.tiny / limits.eps * 2**30)


def key_squares(keys: tf.Tensor, metric: str) -> tf.Tensor:
    """Their squared lengths; NaN for one whose score could not be trusted."""
    keys = in_compute_type(keys)
    squares = tf.reduce_sum(keys * keys, 1)
    if metric != "cosine":
        return squares
    underflows = (squares < _least_square(keys)) & (tf.reduce_max(tf.abs(keys), 1) > 0)
    return tf.where(underflows, tf.constant(math.nan, keys.dtype), squares)


class _Scoring(NamedTuple):
    """A score is the product of `operand(query)` and the key, times a gain, plus a bias."""

    operand: Callable[[tf.Tensor], tf.Tensor]
    gain: Callable[[tf.Tensor], tf.Tensor] | None  # of the keys' squares, like the next
    bias: Callable[[tf.Tensor], tf.Tensor]
    # From the query's length and a key's distance, to that key's true score.
    exact: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    # From those and the longest key's length, to the size of the terms of such a key's score.
    terms: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], Any]


# A key within d of the query q is no longer than |q| + d.
_EUCLIDEAN = _Scoring(
    lambda queries: queries,
    None,
    lambda squares: squares * -0.5,
    lambda length, d: (length - d) * (length + d) / 2,
    lambda length, d, _: (2 * length + d) * (2 * length + d) / 2,
)
_SCORINGS = {
    "euclidean": _EUCLIDEAN,
    "sqeuclidean": _EUCLIDEAN._replace(
        exact=lambda length, d: _EUCLIDEAN.exact(length, tf.sqrt(d)),
        terms=lambda length, d, longest: _EUCLIDEAN.terms(length, tf.sqrt(d), longest),
    ),
    "cosine": _Scoring(
        lambda queries: unit_and_norm(queries, -1, 0.0, "max_norm")[0],
        lambda squares: 1 / tf.sqrt(tf.maximum(squares, _least_square(squares))),
        tf.zeros_like,
        lambda _, d: 1 - d,
        lambda *_: 4,
    ),
    "dot": _EUCLIDEAN._replace(
        bias=tf.zeros_like,
        exact=lambda _, product: product,
        terms=lambda length, _, longest: length * longest,
    ),
}


class _Bans(NamedTuple):
    """What each query of a block must not be given."""

    own: tf.Tensor | None  # an index
    ids: tf.Tensor | None


class ShortlistSearch:
    def __init__(
        self,
        keys: tf.Tensor,
        count: tf.Tensor,
        ids: tf.Tensor | None,
        squares: tf.Tensor | None,
        k: Any,
        metric: str,
    ) -> None:
        """Among the first `count` keys, of which there is room for one at least."""
        self._keys = keys = in_compute_type(tf.stop_gradient(keys))
        self._count, self._ids, self._metric = tf.cast(count, tf.int32), ids, metric
        self._k, self._found = k, least(k, size(keys))
        self._scoring = _SCORINGS[metric]
        squares = key_squares(keys, metric) if squares is None else tf.stop_gradient(squares)
        self._gain = self._scoring.gain and self._scoring.gain(squares)
        inside = tf.range(size(keys)) < self._count
        self._bias = tf.where(inside, self._scoring.bias(squares), -math.inf)
        self._longest = tf.sqrt(tf.reduce_max(squares) + _least_square(keys))
        self._all_finite = tf.reduce_sum(squares) < math.inf

    def indices(self, queries: tf.Tensor, exclude: tf.Tensor, exclude_self: bool) -> tf.Tensor:
        """`(N, k)`, in int32, and -1 where a place cannot be filled."""
        queries, total = in_compute_type(tf.stop_gradient(queries)), size(queries)
        listed = least(self._k + self._k // 4 + size(exclude, 1) + 16, size(self._keys))
        widest = most(size(self._keys), listed * (size(queries, 1) + size(exclude, 1)))
        rows = least(most(_BLOCK_ELEMENTS // widest, 1), total)

        def block(first: Any) -> tf.Tensor:
            places = tf.minimum(first + tf.range(rows), total - 1)
            own = places[:, None] if exclude_self else None
            banned = None if exclude.shape[1] == 0 else tf.gather(exclude, places)
            return self._search(tf.gather(queries, places), _Bans(own, banned), listed)

        # The first block, which is often the only one, stays out of the loop: runtimes prepare a
        # matmul's constant operand only there.
        found = block(0)
        if not (isinstance(rows, int) and isinstance(total, int) and rows == total):
            every = tf.range(total)

            def add_block(found: tf.Tensor, first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                new = tf.gather(block(first), tf.minimum(tf.maximum(every - first, 0), rows - 1))
                joined = tf.where(every[:, None] < first, found, new)
                return with_shape(joined, found.shape), first + rows

            start = tf.gather(found, tf.minimum(every, rows - 1)), tf.convert_to_tensor(rows)
            found = rare_loop(lambda _, first: first < total, add_block, start)
        found = tf.pad(found + 1, [[0, 0], [0, self._k - self._found]]) - 1
        return with_shape(found, [queries.shape[0], self._k if isinstance(self._k, int) else None])

    def _search(self, queries: tf.Tensor, bans: _Bans, listed: Any) -> tf.Tensor:
        scoring, dtype = self._scoring, queries.dtype
        scores = tf.matmul(scoring.operand(queries), self._keys, transpose_b=True)
        scores = tf.nn.bias_add(scores if self._gain is None else scores * self._gain, self._bias)
        scores, shortlist = tf.math.top_k(scores, listed)
        last_score = tf.reduce_min(scores, 1)  # after a slice, XLA would sort whole rows
        # In the order of the keys, so that a tie goes to the lower index.
        order = tf.math.top_k(-shortlist, listed).indices
        scores, shortlist = (tf.gather(t, order, batch_dims=1) for t in (scores, shortlist))
        distances = between_rows(queries[:, None], tf.gather(self._keys, shortlist), self._metric)
        found, order = self._rank(distances, shortlist, bans)
        worst = tf.gather(distances, order[:, -1:], batch_dims=1)[:, 0]

        length = tf.sqrt(tf.reduce_sum(queries * queries, 1) + _least_square(queries))
        roundings = tf.cast(size(queries, 1) + 16, dtype) * float(
            np.finfo(dtype.as_numpy_dtype).eps / 2
        )
        error = roundings * scoring.terms(length, worst, self._longest) + _least_square(queries)
        # An accelerator's matmul may have fewer digits than its type. The shortlist shows how few.
        error += 4 * tf.reduce_max(tf.abs(scores - scoring.exact(length[:, None], distances)), 1)
        beaten = last_score + error < scoring.exact(length, worst)
        sure = (self._all_finite & beaten & (found[:, -1] >= 0)) | (
            tf.reduce_sum(tf.cast(shortlist < self._count, tf.int32), 1) >= self._count
        )
        return self._mend(queries, bans, found, 1 - tf.cast(sure, tf.int32))

    def _mend(
        self, queries: tf.Tensor, bans: _Bans, found: tf.Tensor, unsure: tf.Tensor
    ) -> tf.Tensor:
        def one_query(found: tf.Tensor, unsure: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            row = tf.argmax(unsure, output_type=tf.int32)[None]
            distances = between_rows(tf.gather(queries, row), self._keys, self._metric)[None]
            its_bans = _Bans(*(None if ban is None else tf.gather(ban, row) for ban in bans))
            exact = self._rank(distances, tf.range(size(self._keys))[None], its_bans)[0]
            done = tf.equal(tf.range(size(queries)), row)
            after = tf.where(done[:, None], exact, found), tf.where(done, 0, unsure)
            return with_shape(after[0], found.shape), with_shape(after[1], unsure.shape)

        def any_left(_: tf.Tensor, unsure: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(unsure) > 0

        return rare_loop(any_left, one_query, (found, unsure))

    def _rank(
        self, distances: tf.Tensor, indices: tf.Tensor, bans: _Bans
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The best of these keys, and their columns: NaN after all others, and -1 after those."""
        allowed = indices < self._count
        if bans.own is not None:
            allowed &= tf.not_equal(indices, bans.own)
        if bans.ids is not None:
            ids = tf.cast(indices, tf.int64) if self._ids is None else tf.gather(self._ids, indices)
            allowed &= ~tf.reduce_any(tf.equal(ids[:, :, None], bans.ids[:, None]), 2)
        largest = distances.dtype.max
        merit = tf.maximum(distances if self._metric == "dot" else -distances, -largest * 0.999999)
        merit = tf.where(
            allowed, tf.where(tf.equal(distances, distances), merit, -largest), -math.inf
        )
        order = tf.math.top_k(merit, self._found).indices
        return tf.gather(tf.where(allowed, indices, -1), order, batch_dims=1), order
