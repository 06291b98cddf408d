"""Searches and saves in other threads, while a small index grows and shrinks.

A large index hides the faults, since a search then spends little of its time reading variables.
"""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import run_forked, run_python
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_normops
from tf_normops.layers import NearestNeighbors

pytestmark = pytest.mark.full

KEYS = 20
QUERY, WHERE = np.zeros((1, 32), np.float32), np.array([[0]])


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def put_generation(index, generation):
    """Every key moves to the distance of its generation, and the two tenants swap their ids."""
    ids = np.random.default_rng(generation).permutation(KEYS)
    keys = np.zeros((KEYS, 32), np.float32)
    keys[np.arange(KEYS), ids] = generation
    index.update(keys, ids, (ids[:, None] + generation) % 2)


def new_index(capacity=None):
    index = NearestNeighbors(KEYS // 2, capacity=capacity)
    put_generation(index, 1)
    return index


def generation_of(result):
    """Fails unless the result is all the keys of tenant 0, in one generation."""
    distances, ids = (np.ravel(part) for part in result)
    generation = round(float(distances[0]))
    np.testing.assert_allclose(distances, generation, 1e-4)
    np.testing.assert_array_equal(np.sort(ids), np.arange(generation % 2, KEYS, 2))
    return generation


def beside_changes(index, read, rounds, readers=3):
    """Each reader's results. They go on until all have read, and the writer changed, so often."""
    done = threading.Event()
    results = [[] for _ in range(readers)]

    def keep_reading(own):
        while not done.is_set():
            own.append(read())

    with ThreadPoolExecutor(readers) as pool:
        reading = [pool.submit(keep_reading, own) for own in results]
        try:
            for generation in itertools.count(2):
                index.add(np.full((200, 32), 1e4), np.full(200, 999), np.zeros((200, 1), int))
                put_generation(index, generation)
                index.remove([999])
                is_enough = min(generation, *map(len, results)) >= rounds
                if is_enough or any(reader.done() for reader in reading):
                    break
        finally:
            done.set()
        for reader in reading:
            reader.result()
    return results


def model_of(index):
    inputs = [keras.Input((32,)), keras.Input((1,), dtype="int64")]
    return keras.Model(inputs, index(inputs[0], where=inputs[1]))


def eager(index):
    return lambda: index(QUERY, where=WHERE)


def traced(index, jit_compile=False):
    inputs = tf.constant(QUERY), tf.constant(WHERE)
    function = tf.function(lambda x, where: index(x, where=where), jit_compile=jit_compile)
    concrete = function.get_concrete_function(*inputs)
    return lambda: concrete(*inputs)


def compiled(index):
    return traced(index, jit_compile=True)


def stock(index):
    with tf_normops.portable():
        return traced(index)


def compiled_stock(index):
    with tf_normops.for_device("GPU"):
        return compiled(index)


def predicted(index):
    """Keras is asked for XLA, as it asks itself on a GPU."""
    model = model_of(index)
    refused = pytest.warns(match="jit_compile") if not index.capacity else contextlib.nullcontext()
    with refused:
        model.compile(jit_compile=True)
    assert model.jit_compile == bool(index.capacity)
    model.make_predict_function()
    return lambda: model.predict_on_batch([QUERY, WHERE])


@pytest.mark.parametrize(
    ("way", "capacity"),
    [
        *[(way, None) for way in (eager, traced, stock, predicted)],
        *[(way, 220) for way in (traced, compiled, compiled_stock, predicted)],
    ],
)
def test_a_search_sees_one_version(way, capacity):
    index = new_index(capacity)
    for results in beside_changes(index, way(index), 30):
        generations = [generation_of(result) for result in results]
        assert generations == sorted(generations) and len(set(generations)) > 1


@pytest.mark.parametrize("capacity", [None, 220])
@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_one_function_inside_xla_and_outside(device, compiled_first, capacity):
    index = new_index(capacity)
    index.add(np.ones((200, 32)), np.full(200, 999), np.ones((200, 1), int))  # which makes room
    plain = tf.function(lambda x: index(x, where=WHERE))
    ways = [plain, tf.function(lambda x: plain(x), jit_compile=True)]

    def search_both_ways():
        with tf_normops.for_device(device):
            return [way(QUERY) for way in ways[:: -1 if compiled_first else 1]]

    search_both_ways()
    assert plain.experimental_get_tracing_count() == 2
    index.remove([999])
    (results,) = beside_changes(index, search_both_ways, 10, readers=1)
    assert len({generation_of(result) for both in results for result in both}) > 1


def test_xla_refuses_a_concrete_function_that_was_traced_without_it(form):
    index = new_index()
    search = traced(index)
    with pytest.raises(tf.errors.InvalidArgumentError, match="index_was_traced_without_XLA"):
        tf.function(search, jit_compile=True)()


@pytest.mark.kernels
def test_xla_takes_a_loaded_function_since_no_thread_changes_its_keys(tmp_path):
    model_of(new_index()).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert generation_of(tf.function(loaded.serve, jit_compile=True)([QUERY, WHERE])) == 1


@pytest.mark.kernels
def test_a_compiled_search_that_runs_uncompiled_is_right_or_refused():
    index = new_index(220)
    search = tf.function(lambda x: index(x, where=WHERE), jit_compile=True)
    mapped = tf.function(lambda: tf.vectorized_map(search, QUERY[None]))

    def read():
        try:
            return generation_of(mapped())
        except tf.errors.InvalidArgumentError as error:
            assert "has changed during a search" in error.message

    read()
    (generations,) = beside_changes(index, read, 20, readers=1)
    assert len(set(generations) - {None}) > 1


def test_an_index_grows_under_auto_clustering():
    run_python(
        """
        from test_index_threads import *

        index = new_index()
        for results in beside_changes(index, traced(index), 8, readers=2):
            assert len({generation_of(result) for result in results}) > 1
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit --tf_xla_min_cluster_size=2",
    )


def test_an_index_without_a_capacity_changes_within_its_room_beside_xla():
    index = new_index()
    index.add(np.ones((200, 32)), np.full(200, 999), np.ones((200, 1), int))
    search = compiled(index)
    index.remove([999])
    (results,) = beside_changes(index, search, 20, readers=1)
    assert len({generation_of(result) for result in results}) > 1


def test_a_trace_waits_for_a_commit_that_is_under_way():
    """The race is staged, so that it does not depend on luck."""
    index = new_index()
    search, store = traced(index), index._store
    expected, version, ids = search(), store.version.value(), store.variables.ids.value()
    store.version.assign(version + 1)
    store.variables.ids.assign(ids + 100)
    with ThreadPoolExecutor(1) as pool:
        searching = pool.submit(search)
        try:
            assert not wait([searching], timeout=1).done
        finally:
            store.variables.ids.assign(ids)
            store.version.assign(version + 2)
        np.testing.assert_array_equal(searching.result()[1], expected[1])


def test_readers_that_wait_do_not_starve_the_commit():
    run_forked(
        """
        import tensorflow as tf

        tf.config.threading.set_inter_op_parallelism_threads(1)
        from test_index_threads import *

        index = new_index()
        for results in beside_changes(index, traced(index), 60):
            assert len({generation_of(result) for result in results}) > 1
        """
    )


@pytest.mark.parametrize("kind", ["checkpoint", "Keras file", "frozen function", "export"])
def test_a_save_holds_one_version(kind, tmp_path):
    index, numbers = new_index(), itertools.count()
    model = model_of(index)
    concrete = tf.function(eager(index)).get_concrete_function()

    def checkpoint():
        path = tf.train.Checkpoint(index=index).write(str(tmp_path / str(next(numbers))))
        return lambda: tf.train.Checkpoint(index=copy).read(path) and eager(copy)()

    def keras_file():
        model.save_weights(path := tmp_path / f"{next(numbers)}.weights.h5")
        return lambda: model_of(copy).load_weights(path) or eager(copy)()

    def frozen_function():
        frozen = convert_variables_to_constants_v2(concrete)
        return lambda: sorted(frozen(), key=lambda part: part.dtype.is_integer)

    def export():
        model.export(path := tmp_path / str(next(numbers)), verbose=False)
        return lambda: keras.layers.TFSMLayer(str(path))([QUERY, WHERE])

    copy = NearestNeighbors(KEYS // 2)
    saves = {"checkpoint": checkpoint, "Keras file": keras_file, "export": export}
    save = saves.get(kind, frozen_function)
    (searches,) = beside_changes(index, save, 15 if kind == "checkpoint" else 4, readers=1)
    assert len({generation_of(search()) for search in searches}) > 1


def test_first_uses_in_several_threads_lose_no_key():
    def add(index, barrier, value):
        barrier.wait()
        index.add([[value]]) if value else index(np.zeros((1, 1)))

    with ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            index, barrier = NearestNeighbors(), threading.Barrier(3)
            list(pool.map(add, [index] * 3, [barrier] * 3, [0.0, 1.0, 2.0]))
            keys, ids, _ = index.contents()
            assert sorted(np.ravel(keys)) == [1, 2] and list(ids) == [0, 1]
