"""retrieval_scores."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.neighbors.nearest_neighbors import nearest_neighbors
from tf_normops._ops.neighbors.search import SEARCH
from tf_normops._retrieval.excluded import Excluded
from tf_normops._retrieval.labels import class_numbers, label_array
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._types import IdLists, TensorLike

DEFAULT_SCORES = ("recall", "r_precision", "map_at_r")

# Queries are searched in blocks with about so many neighbours in all. The stock search copies each
# neighbour, and so has a limit on their coordinates too.
_BLOCK_NEIGHBORS = 2**21
_BLOCK_COORDINATES = 2**26


def _ranks(hits: np.ndarray) -> np.ndarray:
    return np.arange(1, hits.shape[1] + 1)


def _ndcg(hits: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    gains = 1 / np.log2(1 + _ranks(hits))
    best_possible = gains.cumsum()[np.minimum(relevant, len(gains)) - 1]
    return np.asarray(np.einsum("qr,r", hits, gains) / best_possible)


def _average_precision(hits: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    hits_so_far = hits * hits.cumsum(1, np.int32)
    return np.asarray(np.einsum("qr,r", hits_so_far, 1 / _ranks(hits)) / relevant)


class _Score(NamedTuple):
    """`of_queries` takes which neighbours are right, as far as the score looks, and each R."""

    has_k: bool  # otherwise it looks at the R nearest
    of_queries: Callable[[np.ndarray, np.ndarray], np.ndarray]


_SCORES = {
    "recall": _Score(True, lambda hits, _: np.count_nonzero(hits, 1) > 0),
    "r_precision": _Score(False, lambda hits, relevant: np.count_nonzero(hits, 1) / relevant),
    "map_at_r": _Score(False, _average_precision),
    "share_found": _Score(True, lambda hits, relevant: np.count_nonzero(hits, 1) / relevant),
    "mrr": _Score(True, lambda hits, _: hits.any(1) / (1 + hits.argmax(1))),
    "ndcg": _Score(True, _ndcg),
}


def check_scores(function: str, scores: str | Iterable[str]) -> list[str]:
    listed = [scores] if isinstance(scores, str) else list(scores)
    if not listed:
        raise ValueError(f"{function}: scores is empty, but must name some of {list(_SCORES)}")
    return [arguments.choice(function, "each of scores", name, _SCORES) for name in listed]


def check_ks(function: str, ks: int | Iterable[int]) -> list[int]:
    given = ks if isinstance(ks, Iterable) else [ks]
    listed = [arguments.integer(function, "each of ks", k) for k in given]
    if min(listed, default=1) < 1:
        raise ValueError(f"{function}: ks is {ks!r}, but each must be 1 or more")
    return listed


def _labels_of(function: str, argument: str, labels: TensorLike, points: tf.Tensor) -> np.ndarray:
    array = label_array(function, argument, labels)
    if len(array) != len(points):
        raise ValueError(
            f"{function}: {argument} has {len(array)} values, but must have {len(points)}"
        )
    return array


def retrieval_scores(
    queries: TensorLike,
    query_labels: TensorLike,
    keys: TensorLike | None = None,
    key_labels: TensorLike | None = None,
    *,
    ks: Iterable[int] = (1,),
    metric: str = "euclidean",
    scores: Iterable[str] = DEFAULT_SCORES,
    exclude: IdLists | None = None,
) -> dict[str, float]:
    """How well each query's nearest keys share its class. It runs eagerly.

    R is the number of keys in a query's class. Queries with R = 0 are left out.

    Args:
        queries: Of shape `(N, D)`.
        query_labels: Of shape `(N,)` or `(N, 1)`: numbers or strings.
        keys: Of shape `(M, D)`. None searches the queries, and leaves out each query itself.
        key_labels: The same for `keys`.
        ks: The values of K, for the scores that have one.
        metric: As in `nearest_neighbors`.
        scores: Which to compute. A score with a K searches no deeper than the largest of `ks`.
        exclude: Indices of keys, as in `nearest_neighbors`. They count neither in a query's ranking
            nor in its R.

    Returns:
        The mean over the queries of each score. A key of the query's class is *right*.

        - `recall_at_K`: whether one of the K nearest is right.
        - `r_precision`: the share of right keys among the R nearest.
        - `map_at_r` (Musgrave et al. 2020): the same, but it also counts their order.
        - `share_found_at_K`: the right keys among the K nearest, over R.
        - `mrr_at_K`: 1 / the rank of the first right key, or 0 past K.
        - `ndcg_at_K`: the sum of 1 / log2(1 + rank) over the right keys among the K nearest, over
          the best possible.

        All are NaN if an embedding is not finite.

    >>> tf_normops.retrieval_scores([[0.0], [1.0], [1.5], [9.0]], ["a", "a", "b", "b"])
    {'recall_at_1': 0.5, 'r_precision': 0.5, 'map_at_r': 0.5}
    """
    return scores_with_progress(
        queries,
        query_labels,
        keys,
        key_labels,
        lambda *_: None,
        ks=ks,
        metric=metric,
        scores=scores,
        exclude=exclude,
    )


def scores_with_progress(
    queries: TensorLike,
    query_labels: TensorLike,
    keys: TensorLike | None,
    key_labels: TensorLike | None,
    progress: Callable[[int, int], None],
    *,
    ks: Iterable[int],
    metric: str,
    scores: Iterable[str],
    exclude: IdLists | None,
) -> dict[str, float]:
    """After each block, it calls `progress` with the number of queries done and that of all."""
    function = "retrieval_scores"
    own = keys is None
    if not tf.executing_eagerly():
        raise RuntimeError(f"{function}: it must be called eagerly, and not inside a tf.function")
    if own != (key_labels is None):
        raise ValueError(f"{function}: one of keys and key_labels is None, but they go together")
    arguments.choice(function, "metric", metric, SEARCH_METRICS)
    ks = check_ks(function, ks)
    wanted = _named_scores(check_scores(function, scores), ks)
    queries, searched = arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    query_labels = _labels_of(function, "query_labels", query_labels, queries)
    if own:
        key_labels = query_labels
    else:
        key_labels = _labels_of(function, "key_labels", key_labels, searched)
    query_labels, key_labels = class_numbers(
        function, query_labels=query_labels, key_labels=key_labels
    )
    excluded = Excluded(function, exclude, queries, len(searched), own)
    key_labels = key_labels[excluded.kept]
    relevant = excluded.relevant(query_labels, key_labels)
    scored = _queries_to_score(function, relevant, warns=not own)
    if not all(tf.reduce_all(tf.math.is_finite(side)) for side in (queries, searched)):
        return dict.fromkeys(wanted, np.nan)

    if len(excluded.kept) < len(searched):
        searched = tf.gather(searched, excluded.kept)
    totals = dict.fromkeys(wanted, 0.0)
    first = 0
    key_labels = np.append(key_labels, -1)  # for a place that cannot be filled
    while first < len(scored) and wanted:
        depth = min(
            max(k or int(relevant[scored[first]]) for _, k in wanted.values()), len(searched)
        )
        rows = scored[first : first + _block_queries(depth, searched)]
        found = nearest_neighbors(
            tf.gather(queries, rows), searched, depth, metric, exclude=excluded.of(rows)
        )[1]
        hits = key_labels[found.numpy()] == query_labels[rows, None]
        within_r = hits & (_ranks(hits) <= relevant[rows, None])
        for name, (score, k) in wanted.items():
            counted = within_r if k is None else hits[:, :k]
            totals[name] += score.of_queries(counted, relevant[rows]).sum()
        first += len(rows)
        progress(first, len(scored))
    return {name: float(total / len(scored)) for name, total in totals.items()}


def _named_scores(names: list[str], ks: list[int]) -> dict[str, tuple[_Score, int | None]]:
    """For each entry of the result, its score, and its K if it has one."""
    named: dict[str, tuple[_Score, int | None]] = {}
    for name in names:
        score = _SCORES[name]
        if score.has_k:
            named |= {f"{name}_at_{k}": (score, k) for k in ks}
        else:
            named[name] = (score, None)
    return named


def _queries_to_score(function: str, relevant: np.ndarray, warns: bool) -> np.ndarray:
    """Largest R first, so that the queries of a block need about equally many neighbours."""
    scored = np.argsort(-relevant, kind="stable")[: np.count_nonzero(relevant)]
    if not len(scored):
        raise ValueError(
            f"{function}: no query has a key of its own class, so there is nothing to score"
        )
    if warns and len(scored) < len(relevant):
        warnings.warn(
            f"{function}: {len(relevant) - len(scored)} of {len(relevant)} queries have no key of "
            "their own class, and were left out",
            stacklevel=4,
        )
    return scored


def _block_queries(depth: int, keys: tf.Tensor) -> int:
    neighbors = _BLOCK_NEIGHBORS
    if not SEARCH.kernel_can_run():
        neighbors = min(neighbors, _BLOCK_COORDINATES // max(keys.shape[1], 1))
    # A block should also take only a few seconds, so that a progress bar moves.
    work_of_a_query = len(keys) * (keys.shape[1] + 16)
    in_a_few_seconds = max(2**38 // work_of_a_query, 1024)
    return int(max(min(neighbors // depth, in_a_few_seconds), 1))
