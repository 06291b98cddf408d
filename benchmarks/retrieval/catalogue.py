"""An index that changes and filters, the search within a radius, and scores."""

from benchmarks.common.table import Table, chosen  # isort: skip

import contextlib
import itertools
import resource
import sys
import tempfile
import time
import timeit
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common import real_data
from benchmarks.common.steps import resident_bytes, traced
from benchmarks.common.timing import Runner
from tf_normops import ANY
from tf_normops.layers import NearestNeighbors


def index_of(keys: np.ndarray, ids: np.ndarray | None = None) -> NearestNeighbors:
    """Each key has one of 100 categories, and one of two regions."""
    index = NearestNeighbors(10)
    index.add(keys, ids, np.random.default_rng(0).integers([100, 2], size=(len(keys), 2)))
    return index


def filtered_search(
    index: NearestNeighbors, queries: tf.Tensor, argument: str, value: Any
) -> Runner:
    if callable(value):
        return partial(traced(partial(index, where=value), queries), queries)
    inputs = queries, value if tf.is_tensor(value) else tf.constant(value)
    return partial(traced(lambda x, given: index(x, **{argument: given}), *inputs), *inputs)


def filters(form: str) -> None:
    table, glosses = Table(f"Filters, by the {form}", "unfiltered"), real_data.glosses()
    queries, keys = tf.constant(glosses[:1024]), glosses[1024:]
    index, grouped = index_of(keys), index_of(keys, np.arange(len(keys)) // 50)
    rng, many = np.random.default_rng(1), tf.constant(glosses[:10_000])
    lengths = np.r_[20_000, [20] * 9999]
    nearest = tf_normops.nearest_neighbors(queries, keys, 2000)[1]
    cases = {
        "a category for each query": (
            index,
            queries,
            "where",
            np.c_[rng.integers(100, size=1024), [ANY] * 1024],
        ),
        "a region for each query": (
            index,
            queries,
            "where",
            np.c_[[ANY] * 1024, rng.integers(2, size=1024)],
        ),
        "one category for all": (index, queries, "where", [7, ANY]),
        "one region for all": (index, queries, "where", [ANY, 1]),
        "a function that 1 % pass": (index, queries, "where", lambda a: a[:, 0] == 7),
        "a function that 10 % pass": (index, queries, "where", lambda a: a[:, 0] % 10 == 7),
        "a function that 60 % pass": (index, queries, "where", lambda a: a[:, 0] < 60),
        "a function that 1 % pass, one query": (
            index,
            queries[:1],
            "where",
            lambda a: a[:, 0] == 7,
        ),
        "a function that 60 % pass, one query": (
            index,
            queries[:1],
            "where",
            lambda a: a[:, 0] < 60,
        ),
        "the 20 nearest excluded": (index, queries, "exclude", nearest[:, :20]),
        "the 2,000 nearest excluded": (index, queries, "exclude", nearest),
        "2,000 excluded at random": (
            index,
            queries,
            "exclude",
            rng.integers(len(keys), size=(1024, 2000)),
        ),
        "an id of 50 keys excluded": (grouped, queries, "exclude", nearest[:, :1] // 50),
        "one row of 20,000 among 10,000 of 20": (
            index,
            many,
            "exclude",
            tf.RaggedTensor.from_row_lengths(rng.integers(len(keys), size=lengths.sum()), lengths),
        ),
    }
    for case, (searched, asked, argument, value) in cases.items():
        if not chosen(f"{case}, {form}"):
            continue
        with tf_normops.portable() if form == "stock form" else contextlib.nullcontext():
            runners = {
                "ours": filtered_search(searched, asked, argument, value),
                "unfiltered": partial(traced(searched, asked), asked),
            }
        table.add(case, runners, 3 if asked is many else 5)


def distinct_ids(form: str) -> None:
    """Each document has five chunks that lie close together."""
    glosses, rng = real_data.glosses(), np.random.default_rng(0)
    queries, documents = tf.constant(glosses[:1024]), np.arange(39_000) // 5
    chunks = glosses[1024:][documents] + 0.3 * rng.permutation(glosses)[: len(documents)]
    runners = {}
    for name, distinct in [("ours", True), ("repeated ids", False)]:
        index = NearestNeighbors(10, distinct_ids=distinct)
        index.add(chunks, documents)
        with tf_normops.portable() if form == "stock form" else contextlib.nullcontext():
            runners[name] = partial(traced(index, queries), queries)
    Table(f"Distinct ids, by the {form}", "repeated ids").add("10 documents", runners, 5)


def near_duplicates() -> None:
    glosses = tf.constant(real_data.glosses())
    within = partial(tf_normops.neighbors_within, glosses, radius=0.45)
    runners = {"ours": within, "k = 10": partial(tf_normops.nearest_neighbors, glosses, None, 10)}
    Table("neighbors_within", "k = 10").add(
        f"{len(within()[1].flat_values):,} pairs among the glosses", runners, 3
    )


def numpy_search(queries: np.ndarray, keys: np.ndarray, k: int) -> None:
    """Best first, as ours is."""
    halves = (keys * keys).sum(1) / 2
    for block in np.array_split(queries, len(queries) // 256):
        worseness = halves - block @ keys.T
        best = np.argpartition(worseness, k - 1)[:, :k]
        np.take_along_axis(best, np.take_along_axis(worseness, best, 1).argsort(), 1)


def large_k() -> None:
    table = Table("1,024 queries among 20,000 glosses at D = 128", "NumPy")
    keys = real_data.glosses()[:20_000, :128].copy()
    for k in (30, 63, 100, 150, 300, 1000, 6000, 20_000):
        ours = partial(tf_normops.nearest_neighbors, tf.constant(keys[:1024]), tf.constant(keys), k)
        table.add(
            f"k = {k}", {"ours": ours, "NumPy": partial(numpy_search, keys[:1024], keys, k)}, 3
        )
    start = time.perf_counter()
    tf_normops.retrieval_scores(keys, np.arange(len(keys)) % 10)
    print(f"\nretrieval_scores of those 20,000 in 10 classes: {time.perf_counter() - start:.1f} s.")


def changes() -> None:
    keys = real_data.moved_images(0, 10**6)[1]
    index, ids = index_of(keys), itertools.count(0, 7)
    print("\nMedian milliseconds for one key among a million, over 1,000 calls.\n")
    for name, change in {
        "add": lambda: index.add(keys[:1], None, [[1, 1]]),
        "update": lambda: index.update(keys[:1], [next(ids)], [[1, 1]]),
        "remove": lambda: index.remove([next(ids)]),
        "contents": lambda: index.contents([next(ids)]),
    }.items():
        print(f"- {name}: {1e3 * np.median(timeit.repeat(change, number=1, repeat=1000)):.2f}")
    start = time.perf_counter()
    index.remove(np.arange(300_000))
    print(f"\nThe removal that compacts them takes {time.perf_counter() - start:.2f} s.")


def four_gigabytes() -> None:
    """The keys come in batches, as from an embedder."""
    resource.setrlimit(resource.RLIMIT_DATA, (16 * 10**9, 16 * 10**9))
    rng, index, queries = np.random.default_rng(0), NearestNeighbors(), keras.Input((96,))
    model = keras.Model(queries, index(queries))
    before = resident_bytes("VmRSS")
    start = time.perf_counter()

    def report(step: str) -> None:
        peak = (resident_bytes("VmHWM") - before) / (size * 96 * 4)
        print(f"- {step}: {time.perf_counter() - start:.0f} s, at most {peak:.2f} times the keys")

    for _ in range(105):
        index.add(batch := rng.random((100_000, 96), np.float32))
    size = index.size
    print(f"\n{size * 96 * 4 / 1e9:.1f} GB of keys, with the process limited to 16 GB.\n")
    report("added")
    np.testing.assert_array_equal(model(batch[-9:])[1][:, 0], range(size - 9, size))
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/index.keras")
        report("searched and saved")
        index.reset()
        loaded = keras.saving.load_model(f"{folder}/index.keras")
    np.testing.assert_array_equal(loaded(batch[-9:])[1][:, 0], range(size - 9, size))
    report("loaded and searched")


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        return four_gigabytes()
    for form in ("kernel", "stock form"):
        filters(form)
        if chosen(f"distinct ids, {form}"):
            distinct_ids(form)
    for part in (near_duplicates, large_k, changes):
        if chosen(part.__name__):
            part()


if __name__ == "__main__":
    main()
