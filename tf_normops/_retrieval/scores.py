"""retrieval_scores."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.nearest_neighbors import nearest_neighbors
from tf_normops._retrieval.labels import class_numbers, label_array
from tf_normops._stock.metrics import SEARCH_METRICS

# Queries are searched in blocks whose neighbours have about this many coordinates in all.
_BLOCK_COORDINATES = 2**26


def check_ks(function: str, ks: int | Iterable[int]) -> list[int]:
    listed = [
        arguments.integer(function, "each of ks", k)
        for k in (ks if isinstance(ks, Iterable) else [ks])
    ]
    if min(listed, default=1) < 1:
        raise ValueError(f"{function}: ks is {ks!r}, but each must be 1 or more")
    return listed


def _labels_of(function: str, argument: str, labels: Any, points: tf.Tensor) -> np.ndarray:
    array = label_array(function, argument, labels)
    if len(array) != len(points):
        raise ValueError(
            f"{function}: {argument} has {len(array)} values, but must have {len(points)}"
        )
    return array


def retrieval_scores(
    queries: Any,
    query_labels: Any,
    keys: Any = None,
    key_labels: Any = None,
    *,
    ks: Iterable[int] = (1,),
    metric: str = "euclidean",
) -> dict[str, float]:
    """How well each query's nearest keys share its class. It runs eagerly.

    R is the number of keys in a query's class. Queries with R = 0 are left out.

    Args:
        queries: Of shape `(N, D)`.
        query_labels: Of shape `(N,)` or `(N, 1)`: numbers or strings.
        keys: Of shape `(M, D)`. None searches the queries, and leaves out each query itself.
        key_labels: The same for `keys`.
        ks: The values of K for `recall_at_K`.
        metric: As in `nearest_neighbors`.

    Returns:
        `recall_at_K`, the share of queries with a key of their class among the K nearest;
        `r_precision`, the mean share of such keys among the R nearest; and `map_at_r` (Musgrave et
        al. 2020), which also counts their order. All are NaN if an embedding is not finite.

    >>> tf_normops.retrieval_scores([[0.0], [1.0], [1.5], [9.0]], ["a", "a", "b", "b"])
    {'recall_at_1': 0.5, 'r_precision': 0.5, 'map_at_r': 0.5}
    """
    function, own = "retrieval_scores", keys is None
    if not tf.executing_eagerly():
        raise RuntimeError(f"{function}: it must be called eagerly, and not inside a tf.function")
    if own != (key_labels is None):
        raise ValueError(f"{function}: one of keys and key_labels is None, but they go together")
    ks, metric = (
        check_ks(function, ks),
        arguments.choice(function, "metric", metric, SEARCH_METRICS),
    )
    queries, keys = arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    query_labels = _labels_of(function, "query_labels", query_labels, queries)
    key_labels = query_labels if own else _labels_of(function, "key_labels", key_labels, keys)
    query_labels, key_labels = class_numbers(
        function, query_labels=query_labels, key_labels=key_labels
    )

    ordered = np.sort(key_labels)
    relevant = (
        ordered.searchsorted(query_labels, "right") - ordered.searchsorted(query_labels) - own
    )
    # Largest R first, so that the queries of a block need about equally many neighbours.
    scored = np.argsort(-relevant, kind="stable")[: np.count_nonzero(relevant)]
    if not len(scored):
        raise ValueError(
            f"{function}: no query has a key of its own class, so there is nothing to score"
        )
    names = [*(f"recall_at_{k}" for k in ks), "r_precision", "map_at_r"]
    if not all(tf.reduce_all(tf.math.is_finite(side)) for side in (queries, keys)):
        return dict.fromkeys(names, np.nan)

    totals, first = np.zeros(len(names)), 0
    while first < len(scored):
        depth = min(max([int(relevant[scored[first]]), *ks]), len(keys) - own)
        rows = scored[
            first : first + max(_BLOCK_COORDINATES // (depth * max(keys.shape[1], 32)), 1)
        ]
        exclude = rows[:, None] if own else None
        found = nearest_neighbors(tf.gather(queries, rows), keys, depth, metric, exclude=exclude)[1]
        totals += _sums(key_labels[found.numpy()] == query_labels[rows, None], relevant[rows], ks)
        first += len(rows)
    return dict(zip(names, (totals / len(scored)).tolist(), strict=True))


def _sums(hits: np.ndarray, relevant: np.ndarray, ks: list[int]) -> list[float]:
    """Of each score over some queries, given which of their neighbours are of their class."""
    recalls = [hits[:, :k].any(1).sum() for k in ks]
    ranks = np.arange(1, hits.shape[1] + 1)
    hits = hits & (ranks <= relevant[:, None])
    precisions = (hits * hits.cumsum(1) / ranks).sum(1)
    return [*recalls, (hits.sum(1) / relevant).sum(), (precisions / relevant).sum()]
