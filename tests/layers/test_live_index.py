"""An index that changes, filters, and never loses a key."""

import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import counter, peak_megabytes
from processes import run_forked
from reference import normal
from replicas import on_mirrored
from screening import any_index_is_sketched, forced_screen
from simd_targets import screen_target  # noqa: F401

from tf_normops import ANY
from tf_normops._retrieval.id_lookup import IdLookup
from tf_normops.layers import NearestNeighbors

pytestmark = pytest.mark.full

KEYS, QUERIES = np.float32(normal((2500, 32), "float32")), np.float32(normal((6, 32), "float32", 1))
ATTRIBUTES = np.stack([np.arange(2500) % 50, np.arange(2500) % 3 * 2**40], 1)


def filled(metric="euclidean", rows=2500, **options):
    index = NearestNeighbors(3, metric, name="index", **options)
    index.add(KEYS[:rows], attributes=ATTRIBUTES[:rows])
    return index


def model_of(index, length=32):
    queries = keras.Input((length,))
    return keras.Model(queries, index(queries))


def state(index):
    """All that a user can see of it."""
    return [index.size, *(part.numpy().tolist() for part in (*index.contents(), index(QUERIES)[1]))]


class Catalogue:
    """The index in NumPy. Its coordinates are small integers, so every tie is exact."""

    def __init__(self, length):
        self.keys, self.attributes = np.zeros((0, length)), np.zeros((0, 2), int)
        self.ids, self.ever_added = np.zeros(0, int), 0
        self.largest_id = -1

    def add(self, keys, ids, attributes):
        if ids is None:
            ids = max(self.ever_added, self.largest_id + 1) + np.arange(len(keys))
        self.largest_id = ids.max(initial=self.largest_id)
        self.keys, self.ids = np.r_[self.keys, keys], np.r_[self.ids, ids]
        self.attributes = np.r_[self.attributes, attributes]
        self.ever_added += len(ids)

    def columns(self):
        return self.keys, self.ids, self.attributes

    def remove(self, ids):
        keep = ~np.isin(self.ids, ids)
        self.keys, self.ids = self.keys[keep], self.ids[keep]
        self.attributes = self.attributes[keep]
        return np.count_nonzero(~keep)

    def search(self, queries, k, metric, exclude, where, passes=True, distinct=False):
        found = np.full((len(queries), k), -1)
        for i, query in enumerate(queries):
            worseness = -self.keys @ query if metric == "dot" else ((self.keys - query) ** 2).sum(1)
            eligible = ((self.attributes == where[i]) | (where[i] == ANY)).all(1)
            eligible &= ~np.isin(self.ids, exclude[i]) & passes
            ids = self.ids[eligible][np.argsort(worseness[eligible], kind="stable")]
            best = list(dict.fromkeys(ids) if distinct else ids)[:k]
            found[i, : len(best)] = best
        return found


def draw_filters(rng, queries, near):
    """The index's arguments, and the same with a row for each query. It excludes `near` ids."""
    count, kind = len(queries), rng.integers(5)
    width = rng.choice([1, 3, 40])
    exclude = [rng.choice([*row, -1, 10**9], width) for row in near]
    exclude = [row[: rng.integers(width + 1)] for row in exclude] if kind == 0 else exclude
    given = {0: {"exclude": exclude}, 1: {"exclude": np.array(exclude[0])}, 2: {}}.get(kind)
    exclude = {1: [exclude[0]] * count, 2: [[]] * count}.get(kind, exclude)
    given = {"exclude": np.array(exclude)} if given is None else given
    where, kind = rng.integers(-1, [40, 3], (count, 2)), rng.integers(3)
    where[rng.random(count) < 0.3, 0] = -1
    where[where < 0] = ANY
    where = [where, where[[0] * count], np.full_like(where, ANY)][kind]
    return given | [{"where": where}, {"where": where[0]}, {}][kind], exclude, where


@pytest.mark.parametrize(("metric", "k"), [("sqeuclidean", 5), ("dot", 70)])
def test_a_long_history_of_changes_and_filtered_searches(metric, k, form):
    paths = ["selected_searches", "screened_tasks" if k == 5 else "deep_searches"]
    before = [counter(name) for name in paths] if form == "kernel" else None
    check_a_history(metric, k, 150 if form == "kernel" else 30)
    assert not before or all(counter(name) > n for name, n in zip(paths, before, strict=True))


@pytest.mark.kernels
@pytest.mark.parametrize("metric", ["sqeuclidean", "dot"])
def test_a_long_history_through_the_sketches(metric):
    with any_index_is_sketched(), forced_screen("sketched_tasks"):
        check_a_history(metric, 5, 60)


def check_a_history(metric, k, steps):
    rng, index, model = np.random.default_rng(0), NearestNeighbors(k, metric), Catalogue(32)
    for step in range(steps):
        count, action = rng.choice([0, 1, 7, 300]) if step else 2600, rng.integers(4) if step else 0
        keys, attributes = rng.integers(-2, 3, (count, 32)), rng.integers([40, 3], size=(count, 2))
        ids = rng.integers(model.ever_added // rng.choice([1, 50]) + 5, size=count)
        if action == 3:
            assert index.remove(ids) == model.remove(ids)
        elif action == 2:
            index.update(keys, ids, attributes)
            model.remove(ids)
        else:
            ids = ids if action else None
            index.add(keys, ids, attributes)
        if action < 3:
            model.add(keys, ids, attributes)

        queries = rng.integers(-2, 3, (rng.choice([1, 3, 40]), 32))
        unfiltered = model.search(queries, 30, metric, [[]] * 40, np.full((40, 2), ANY))
        given, exclude, where = draw_filters(rng, queries, unfiltered)
        passes, index.distinct_ids = True, step % 3 == 1
        if "where" not in given and step % 2:
            limit = rng.choice([0, 1, 30])
            given["where"] = lambda a, limit=limit: (a[:, 0] < limit) & (a[:, 1] != 1)
            passes = given["where"](model.attributes)
        given["k"] = [None, 2, tf.Variable(k + 3)][rng.integers(3)]
        wanted = k if given["k"] is None else int(given["k"])
        np.testing.assert_array_equal(
            index(np.float32(queries), **given)[1],
            model.search(queries, wanted, metric, exclude, where, passes, index.distinct_ids),
            f"step {step}",
        )
        asked = rng.choice([*unfiltered[0, :3], -1, 10**9], 4)
        for found, column in zip(index.contents(asked), model.columns(), strict=True):
            np.testing.assert_array_equal(found, column[np.isin(model.ids, asked)])
    assert index.size == len(model.ids)
    for found, expected in zip(index.contents(), model.columns(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("rows", [3, 70])
def test_a_filter_in_the_screen(rows, screen_target):  # noqa: F811
    index, queries, where = filled(), KEYS[:rows] + 0.5, ATTRIBUTES[::-1][:rows].copy()
    where[::2, 0] = ANY
    index.remove(np.arange(0, 2500, 7))
    before, ids = counter("screened_tasks"), index(queries, where=where)[1]
    assert counter("screened_tasks") > before
    for query, wanted, found in zip(queries, where, ids, strict=True):
        eligible = np.flatnonzero(
            ((wanted == ATTRIBUTES) | (wanted == ANY)).all(1) & (np.arange(2500) % 7 > 0)
        )
        np.testing.assert_array_equal(
            found, eligible[np.argsort(((KEYS[eligible] - query) ** 2).sum(1))[:3]]
        )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_trace_of_a_new_index_follows_every_change(jit_compile, form):
    index = NearestNeighbors(3, capacity=2506 if jit_compile else None)
    where, exclude = ATTRIBUTES[:6], np.arange(240).reshape(6, 40) * 10
    traced = tf.function(lambda *args: index(*args)[1], jit_compile=jit_compile)
    assert (traced(QUERIES, exclude, where).numpy() == -1).all()
    for change in (
        lambda: index.add(KEYS, np.arange(2500) // 4 * 10, ATTRIBUTES),
        lambda: index.update(QUERIES, np.arange(6) * 10 + 5000, where),
        lambda: index.remove(np.arange(0, 5020, 2)),
    ):
        change()
        np.testing.assert_array_equal(
            traced(QUERIES, exclude, where), index(QUERIES, exclude, where)[1]
        )


def test_an_id_of_very_many_keys_is_excluded_whole(form):
    index = NearestNeighbors(2)
    index.add(KEYS, np.maximum(np.arange(2500) - 2490, 0))
    ids = index(QUERIES, exclude=np.tile(np.arange(8), (6, 1)))[1]
    np.testing.assert_array_equal(np.sort(ids), [[8, 9]] * 6)


def test_ids_are_found_in_a_column_that_grows():
    rng, lookup = np.random.default_rng(0), IdLookup(2000)
    column = lookup.column[:] = rng.integers(300, size=2000) << 40
    for used in [0, *np.sort(rng.integers(2000, size=100))]:
        ids = rng.integers(-5, 320, rng.integers(20)) << 40
        found = np.sort(lookup.rows(ids, used))
        np.testing.assert_array_equal(found, np.flatnonzero(np.isin(column[:used], ids)))


def test_default_ids_are_never_used_again(tmp_path):
    index = filled(rows=3)
    index.remove([2])
    index.update(KEYS[:1], [0], ATTRIBUTES[:1])
    model_of(index).save(tmp_path / "model.keras")
    for item in (index, keras.saving.load_model(tmp_path / "model.keras").get_layer("index")):
        item.add(KEYS[:1], attributes=ATTRIBUTES[:1])
        np.testing.assert_array_equal(item.contents()[1], [1, 0, 4])
    index.reset()
    index.add(KEYS[:1])
    assert index.contents()[1].numpy().tolist() == [0] and index.contents()[2].shape == (1, 0)


def interrupted(change, step):
    """Runs it with Ctrl-C at that step: a call or a return in the store. False if it has fewer."""
    steps = itertools.count()
    files = (
        "key_store.py",
        "table.py",
        "versioned.py",
        "id_lookup.py",
        "index_file.py",
        "_index.py",
    )

    def on_event(frame, event, _):
        frames = [frame, frame.f_back] if event in ("call", "return") else []
        # An exception that a generator gets as it is closed would be ignored.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if (
            not is_generator
            and any(f.f_code.co_filename.endswith(files) for f in frames)
            and next(steps) == step
        ):
            raise KeyboardInterrupt

    def run():
        sys.setprofile(on_event)
        try:
            change()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    # An interrupt can keep a tf.device scope from closing. That must not reach the next tests.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


CHANGES = {
    "add into spare rows": lambda index, _: index.add(KEYS[:2] + 1, None, ATTRIBUTES[:2]),
    "add that grows": lambda index, _: index.add(KEYS[:40] + 1, None, ATTRIBUTES[:40]),
    "update": lambda index, _: index.update(QUERIES, range(6), ATTRIBUTES[:6]),
    "remove": lambda index, _: index.remove([1, 2]),
    "remove that compacts": lambda index, _: index.remove(range(15)),
    "reset": lambda index, _: index.reset(),
    "load": lambda index, file: index.load_own_variables(file),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_fails_at_any_step_happens_wholly_or_not_at_all(name, monkeypatch):
    # The keys then move in several pieces, and a new table first drops the old codes.
    monkeypatch.setattr("tf_normops._retrieval.key_batch.PIECE_COORDINATES", 32 * 32)
    index, start, file = filled(rows=20), {}, {}
    index.save_own_variables(start)
    filled(rows=9).save_own_variables(file)
    old = state(index)
    CHANGES[name](index, file)
    new, outcomes, traced = state(index), [], tf.function(lambda: index(QUERIES))
    index.load_own_variables(start)
    while interrupted(lambda: CHANGES[name](index, file), len(outcomes)):
        outcomes.append([old, new].index(state(index)))
        assert traced()[1].numpy().tolist() == [old, new][outcomes[-1]][-1]
        if outcomes[-1] or not len(index._store.variables.codes.value()):
            index.load_own_variables(start)
    assert state(index) == new
    assert outcomes.count(0) > 10 and outcomes == sorted(outcomes)


def test_a_file_of_pieces_that_are_removed_wholly_partly_or_not_at_all(monkeypatch):
    monkeypatch.setattr("tf_normops._retrieval.key_batch.PIECE_COORDINATES", 10 * 32)
    index, loaded, file = filled(rows=100), NearestNeighbors(3), {}
    removed = [*range(10), 25, *range(50, 60)]
    index.remove(removed)
    index.save_own_variables(file)
    loaded.load_own_variables(file)
    kept = np.delete(np.arange(100), removed)
    for held in (index, loaded):
        for got, want in zip(held.contents(), (KEYS[kept], kept, ATTRIBUTES[kept]), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.pop("keys"), "has no keys"),
        (lambda file: file.pop("ids"), "has no ids"),
        (lambda file: file.pop("keys_1"), "damaged"),
        (lambda file: file["ids"].write_direct(np.full(100, -1)), "damaged"),
        (lambda file: file.clear(), "no ids and no keys"),
    ],
)
def test_a_damaged_file_is_refused_and_changes_nothing(damage, message, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_normops._retrieval.key_batch.PIECE_COORDINATES", 32 * 32)
    path, index = tmp_path / "index.weights.h5", filled(rows=9)
    model_of(filled(rows=100)).save_weights(path)
    with h5py.File(path, "r+") as file:
        damage(file["layers/nearest_neighbors/vars"])
    before = state(index)
    with pytest.raises(ValueError, match=message):
        model_of(index).load_weights(path)
    assert state(index) == before


def test_keys_of_another_length_are_refused_and_change_nothing(tmp_path):
    index, other = filled(rows=9), NearestNeighbors(3)
    other.add(KEYS[:, :5])
    before, path = state(index), tmp_path / "index.weights.h5"
    model_of(other, 5).save_weights(path)
    with pytest.raises(ValueError, match=r"\(2500, 5\), but this index takes \(rows, 32\)"):
        model_of(index).load_weights(path)
    checkpoint = tf.train.Checkpoint(index=other).write(str(tmp_path / "index"))
    with pytest.raises(ValueError, match=r"takes \(rows, 32\)"):
        tf.train.Checkpoint(index=index).read(checkpoint)
    assert state(index) == before


@pytest.mark.parametrize(
    ("metric", "built"),
    [("cosine", False), slow("cosine", True), slow("dot", False), ("dot", True)],
)
def test_a_checkpoint_fits_an_index_of_any_metric(metric, built, tmp_path, form):
    source, expected = filled(), filled(metric)
    for index in (source, expected):
        index.remove([3, 4])
    index = filled(metric, 5) if built else NearestNeighbors(3, metric)
    status = tf.train.Checkpoint(index=index).read(
        tf.train.Checkpoint(index=source).write(str(tmp_path / "index"))
    )
    np.testing.assert_array_equal(tf.function(index)(QUERIES)[1], expected(QUERIES)[1])
    status.assert_consumed()
    assert state(index) == state(expected)


@pytest.mark.kernels
def test_a_checkpoint_crosses_to_a_machine_without_kernels_and_back(tmp_path):
    index = filled()
    tf.train.Checkpoint(index=index).write(str(tmp_path / "there"))
    run_forked(
        """
        import sys, tensorflow as tf
        from test_live_index import filled, state

        index = filled(rows=5)
        tf.train.Checkpoint(index=index).read(sys.argv[1] + "/there").assert_consumed()
        assert state(index) == state(filled())
        index.remove([1])
        tf.train.Checkpoint(index=index).write(sys.argv[1] + "/back")
        """,
        tmp_path,
        TF_NORMOPS_KERNELS="0",
    )
    back = filled(rows=5)
    tf.train.Checkpoint(index=back).read(str(tmp_path / "back")).assert_consumed()
    index.remove([1])
    assert state(back) == state(index)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_file_keeps_keys_of_any_type(dtype, tmp_path):
    index = filled(dtype=dtype)
    index.update(KEYS[:1], [5], ATTRIBUTES[:1])
    model_of(index).save(tmp_path / "model.keras")
    assert state(keras.saving.load_model(tmp_path / "model.keras").get_layer("index")) == state(
        index
    )


def test_under_a_strategy():
    on_mirrored("""
        import tempfile, keras, numpy as np
        from test_live_index import ATTRIBUTES, KEYS, QUERIES, filled, model_of, state

        with strategy.scope(), tempfile.TemporaryDirectory() as folder:
            model = model_of(filled(rows=9))
            model.get_layer("index").add(KEYS[9:], attributes=ATTRIBUTES[9:])
            model.save(folder + "/model.keras")
            loaded = keras.saving.load_model(folder + "/model.keras")
        assert state(loaded.get_layer("index")) == state(filled())
        np.testing.assert_array_equal(loaded.predict(QUERIES, verbose=0)[1], filled()(QUERIES)[1])

        with strategy.scope():
            inputs = [keras.Input((32,)), keras.Input((2,), dtype="int64")]
            model = keras.Model(inputs, filled()(inputs[0], where=inputs[1])[1])
        found = model.predict([QUERIES, ATTRIBUTES[:6]], verbose=0)
        np.testing.assert_array_equal(found, filled()(QUERIES, where=ATTRIBUTES[:6])[1])
    """)


@pytest.mark.kernels
def test_memory_of_filling_growing_and_saving(tmp_path):
    setup = """
        from test_live_index import *
        keys, index = np.ones((1_000_000, 96), np.float32), NearestNeighbors()
        model = model_of(index, 96)
        index.add(keys[:9]), index.reset()
    """
    code = f"""
        index.add(keys[:970_000]), index.add(keys[970_000:]), index.remove([5])
        model.save({str(tmp_path / "model.keras")!r})
    """
    assert 1.3 < peak_megabytes(setup, code) / (96 * 4e6 / 2**20) < 2.5


@pytest.mark.parametrize("filters", ["none", "shared", "of each"])
def test_vectorized_map(filters, form):
    index, queries = filled(rows=200), QUERIES.reshape(3, 2, 32)
    wheres = ATTRIBUTES[:3]

    def search(example):
        queries, where = example
        if filters == "none":
            return index(queries)
        if filters == "shared":
            return index(queries, where=ATTRIBUTES[:2], exclude=[5, 6])
        return index(queries, where=where, exclude=where[:, None])

    expected = zip(*map(search, zip(queries, wheres, strict=True)), strict=True)
    for found, wanted in zip(tf.vectorized_map(search, (queries, wheres)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("jit_compile", [False, True])
def test_vectorized_map_is_one_search_by_the_kernel(jit_compile):
    index, signature = filled(rows=200), [tf.TensorSpec([None, None, 32])]
    mapped = tf.function(
        lambda x: tf.vectorized_map(index, x)[1], signature, jit_compile=jit_compile
    )
    np.testing.assert_array_equal(
        tf.reshape(mapped(QUERIES.reshape(3, 2, 32)), [6, 3]), index(QUERIES)[1]
    )
    assert "TopK" not in str(mapped.get_concrete_function().graph.as_graph_def())
