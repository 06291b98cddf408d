"""The index beside faiss's HNSW, and beside itself without sketches, up to a million keys.

It draws the chart of docs/retrieval.md.
"""

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.common.table import Table, chosen  # isort: skip

import faiss
import numpy as np
import tensorflow as tf

from benchmarks.common import charts, real_data
from benchmarks.common.steps import traced
from benchmarks.common.timing import Runner
from tf_normops import nearest_neighbors
from tf_normops._retrieval import sketches
from tf_normops.layers import NearestNeighbors

QUERIES, K = 1000, 10
SIZES = (10_000, 100_000, 500_000, 1_000_000)

# For a number of queries at once, the seconds of each rival.
Seconds = dict[int, dict[str, float]]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def filled(keys: np.ndarray) -> tuple[NearestNeighbors, float]:
    index = NearestNeighbors(K)
    index.build(keys.shape)
    return index, timed(lambda: index.add(keys))


def filled_without_sketches(keys: np.ndarray) -> tuple[NearestNeighbors, float]:
    with mock.patch.object(sketches, "max_width", return_value=0):
        return filled(keys)


class Hnsw:
    """faiss's graph, which grows with the keys so that a series of sizes builds it only once."""

    def __init__(self, length: int) -> None:
        self._index = faiss.index_factory(length, "HNSW32")
        self._build_seconds = 0.0

    def prepare(self, keys: np.ndarray, queries: np.ndarray, exact: np.ndarray) -> str:
        """Adds the new keys, and takes the fastest setting that finds 99 % of the nearest."""
        self._build_seconds += timed(lambda: self._index.add(keys[self._index.ntotal :]))
        for effort in np.unique(np.geomspace(10, 2048, 36).astype(int)):
            self._index.hnsw.efSearch = int(effort)
            recall = (self.search(queries)[:, :, None] == exact[:, None]).any(2).mean()
            if recall >= 0.99:
                break
        return f"HNSW in {self._build_seconds:.1f} s, recall {recall:.3f} at efSearch = {effort}"

    def search(self, queries: np.ndarray) -> np.ndarray:
        return self._index.search(queries, K)[1]


def in_turn(search: Callable[..., object], batches: list[object]) -> Runner:
    """A query that was repeated would keep its own keys in cache."""
    turns = itertools.cycle(batches)
    return lambda: search(next(turns))


def compare(
    table: Table, name: str, queries: np.ndarray, keys: np.ndarray, graph: Hnsw | None = None
) -> Seconds:
    filled(keys[:10])  # so that neither of the timed fillings pays for a first call
    index, fill_seconds = filled(keys)
    plain, plain_seconds = filled_without_sketches(keys)
    exact = index(queries)[1].numpy()
    assert np.array_equal(exact, plain(queries)[1])
    width = int(index._store.snapshot().columns.sketch_width)
    notes = [f"filled in {fill_seconds:.2f} s with {width} axes, and {plain_seconds:.2f} s without"]
    if graph is not None:
        notes.append(graph.prepare(keys, queries, exact))
    print(f"{name}: {'; '.join(notes)}", file=sys.stderr)

    stored = tf.constant(keys)
    seconds = {}
    for rows in (QUERIES, 1):
        arrays = np.split(queries, QUERIES // rows)
        tensors = list(map(tf.constant, arrays))
        runners = {
            "ours": in_turn(traced(index, tensors[0]), tensors),
            "no sketches": in_turn(traced(plain, tensors[0]), tensors),
        }
        if rows > 1 and len(keys) < 100_000:
            function = traced(partial(nearest_neighbors, k=K), tensors[0], stored)
            runners["the function"] = partial(function, tensors[0], stored)
        if graph is not None:
            runners["HNSW"] = in_turn(graph.search, arrays)
        if rows == 1:
            runners["bare matmul"] = in_turn(
                partial(tf.matmul, b=stored, transpose_b=True), tensors
            )
            runners["an empty call"] = in_turn(traced(tf.negative, tensors[0]), tensors)
        case = f"{name}, {len(keys):,} x {keys.shape[1]}, {rows} at once"
        seconds[rows] = table.add(case, runners, rounds=5)
    return seconds


def draw(by_size: dict[int, Seconds]) -> None:
    figure = charts.new_figure()
    panels = figure.subplots(1, 2, sharey=True)
    titles = {QUERIES: f"{QUERIES:,} queries at once", 1: "One query at a time"}
    labels = {"ours": "this index, exact", "HNSW": "HNSW, 99 % recall", "bare matmul": "a matmul"}
    for axes, (rows, title) in zip(panels, titles.items(), strict=True):
        for rival, label in labels.items():
            times = [1e3 * s[rows][rival] / rows for s in by_size.values() if rival in s[rows]]
            if times:
                axes.loglog(list(by_size), times, "o-", label=label)
        axes.set(title=title, xlabel="keys")
    panels[0].set_ylabel("milliseconds for a query")
    panels[1].legend(frameon=False)
    charts.save(figure, "index")


def growing_catalogue(table: Table) -> None:
    queries, keys = real_data.moved_images(QUERIES, max(SIZES))
    graph = Hnsw(keys.shape[1])
    draw({size: compare(table, "moved images", queries, keys[:size], graph) for size in SIZES})


def drifted_keys(table: Table) -> None:
    """The axes are fitted to keys that then give way to others, with their coordinates shuffled."""
    glosses = real_data.glosses()
    queries, keys = np.split(np.random.default_rng(0).permuted(glosses[:15_000], axis=1), [QUERIES])
    indexes = {}
    for form, fill in [("ours", filled), ("no sketches", filled_without_sketches)]:
        index, _ = fill(glosses[:20_000])
        with mock.patch.object(sketches, "max_width", wraps=sketches.max_width) as max_width:
            if form != "ours":
                max_width.return_value = 0
            index.add(glosses[20_000:30_000])  # which makes room
        index.add(keys)
        indexes[form] = tf.function(index)
    for rows in (QUERIES, 1):
        tensors = list(map(tf.constant, np.split(queries, QUERIES // rows)))
        runners = {form: in_turn(search, tensors) for form, search in indexes.items()}
        table.add(f"keys that have drifted, {rows} at once", runners)


def small_batches() -> None:
    table = Table("Small batches among the glosses", "no sketches")
    queries, keys = np.split(real_data.glosses(), [QUERIES])
    indexes = {"ours": filled(keys)[0], "no sketches": filled_without_sketches(keys)[0]}
    for rows in (2, 4, 8, 16, 32, 64, 128):
        tensors = list(map(tf.constant, np.split(queries[:896], 896 // rows)))
        runners = {form: in_turn(traced(i, tensors[0]), tensors) for form, i in indexes.items()}
        table.add(f"{rows} at once", runners)


def awkward_keys() -> None:
    """One query, beside the same search of ordinary keys."""
    table = Table("Awkward keys among the glosses", "ordinary")
    queries, keys = np.split(real_data.glosses(), [QUERIES])
    tensors = list(map(tf.constant, np.split(queries, QUERIES)))

    def runner(keys: np.ndarray, k: int = K, **options: Any) -> Runner:
        index = NearestNeighbors(k, **options)
        index.add(keys, np.arange(len(keys)) // 2)
        return in_turn(traced(index, tensors[0]), tensors)

    blanked = keys * np.float32(np.arange(len(keys)) % 10 > 0)[:, None]
    far_first = np.concatenate([np.full_like(keys[:1], 9999), keys[1:]])
    pairs = {
        "cosine, a tenth of them zero": [runner(x, metric="cosine") for x in (blanked, keys)],
        "a first key of 9999": [runner(far_first), runner(keys)],
    }
    for k in (4000, 16_000):
        pairs[f"distinct ids, k = {k:,}"] = [runner(keys, k, distinct_ids=True), runner(keys, k)]
    for case, (ours, ordinary) in pairs.items():
        table.add(case, {"ours": ours, "ordinary": ordinary})


def main() -> None:
    table = Table(
        "The 10 nearest", "HNSW", "no sketches", "the function", "bare matmul", "an empty call"
    )
    for name, load in [("images", real_data.images), ("glosses", real_data.glosses)]:
        if chosen(name):
            queries, keys = np.split(load(), [QUERIES])
            compare(table, name, queries, keys, Hnsw(keys.shape[1]))
    if chosen("moved images"):
        growing_catalogue(table)
    noise = np.random.default_rng(0).standard_normal((40_000, 384), np.float32) / 384**0.5
    if chosen("no leading directions"):
        compare(table, "no leading directions", *np.split(noise, [QUERIES]))
    if chosen("queries unlike the keys"):
        compare(table, "queries unlike the keys", noise[:QUERIES], real_data.glosses())
    if chosen("keys that have drifted"):
        drifted_keys(table)
    if chosen("small batches"):
        small_batches()
    if chosen("awkward keys"):
        awkward_keys()


if __name__ == "__main__":
    main()
