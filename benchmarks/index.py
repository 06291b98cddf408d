"""The index beside faiss's HNSW, and beside itself without sketches, up to a million keys."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

from benchmarks.common.table import Table, chosen  # isort: skip

import faiss
import numpy as np
import tensorflow as tf

from benchmarks.common import real_data
from benchmarks.common.steps import traced
from benchmarks.common.timing import Runner
from tf_normops._retrieval import sketches
from tf_normops.layers import NearestNeighbors

QUERIES, K = 1000, 10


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


def hnsw(keys: np.ndarray, queries: np.ndarray, exact: np.ndarray) -> tuple[faiss.Index, str]:
    """At its fastest setting that finds 99 % of the nearest."""
    index = faiss.index_factory(keys.shape[1], "HNSW32")
    seconds = timed(lambda: index.add(keys))
    for effort in np.unique(np.geomspace(10, 2048, 36).astype(int)):
        index.hnsw.efSearch = int(effort)
        recall = (index.search(queries, K)[1][:, :, None] == exact[:, None]).any(2).mean()
        if recall >= 0.99:
            break
    return index, f"HNSW in {seconds:.1f} s, with recall {recall:.3f} at efSearch = {effort}"


def in_turn(search: Callable[..., object], batches: list[object]) -> Runner:
    """A query that was repeated would keep its own keys in cache."""
    turns = itertools.cycle(batches)
    return lambda: search(next(turns))


def compare(
    table: Table, name: str, queries: np.ndarray, keys: np.ndarray, with_hnsw: bool
) -> None:
    (index, seconds), (plain, plain_seconds) = filled(keys), filled_without_sketches(keys)
    exact = index(queries)[1].numpy()
    assert np.array_equal(exact, plain(queries)[1])
    width = int(index._store.snapshot().columns.sketch_width)
    notes = [f"filled in {seconds:.2f} s with {width} axes, and {plain_seconds:.2f} s without"]
    graph = None
    if with_hnsw:
        graph, note = hnsw(keys, queries, exact)
        notes.append(note)
    print(f"{name}: {'; '.join(notes)}", file=sys.stderr)

    stored = tf.constant(keys)
    for rows in (QUERIES, 1):
        arrays = np.split(queries, QUERIES // rows)
        tensors = list(map(tf.constant, arrays))
        runners = {
            form: in_turn(traced(layer, tensors[0]), tensors)
            for form, layer in [("ours", index), ("no sketches", plain)]
        }
        if graph is not None:
            runners["HNSW"] = in_turn(lambda x: graph.search(x, K), arrays)
        if rows == 1:
            runners["bare matmul"] = in_turn(
                lambda x: tf.matmul(x, stored, transpose_b=True), tensors
            )
            runners["an empty call"] = in_turn(traced(tf.negative, tensors[0]), tensors)
        table.add(f"{name}, {len(keys):,} x {keys.shape[1]}, {rows} at once", runners)


def cases() -> Iterator[tuple[str, Callable[[], tuple[np.ndarray, np.ndarray]], bool]]:
    def split(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return points[:QUERIES], points[QUERIES:]

    def noise(rows: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((rows, 384), np.float32) / 384**0.5

    yield "images", lambda: split(real_data.images()), True
    yield "glosses", lambda: split(real_data.glosses()), True
    for count in (10_000, 100_000, 500_000, 1_000_000):
        yield f"{count:,} moved images", lambda n=count: real_data.moved_images(QUERIES, n), True
    yield "no leading directions", lambda: split(noise(40_000)), False
    yield "queries unlike the keys", lambda: (noise(QUERIES), real_data.glosses()), False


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


def main() -> None:
    table = Table("The 10 nearest", "HNSW", "no sketches", "bare matmul", "an empty call")
    for name, load, with_hnsw in cases():
        if chosen(name):
            compare(table, name, *load(), with_hnsw)
    if chosen("keys that have drifted"):
        drifted_keys(table)


if __name__ == "__main__":
    main()
