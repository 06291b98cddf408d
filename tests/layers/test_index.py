"""layers.NearestNeighbors, from adding keys to serving."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from processes import run_forked
from reference import normal

import tf_normops
from tf_normops.layers import NearestNeighbors

KEYS, QUERIES = np.float32(normal((2500, 32), "float32")), np.float32(normal((6, 32), "float32", 1))


def expected(count, k=3, metric="euclidean"):
    return tf_normops.nearest_neighbors(QUERIES, KEYS[:count], k, metric)


def model_of(index):
    queries = keras.Input((32,))
    return keras.Model(queries, index(queries))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_keys_added_after_tracing_are_found(jit_compile, form):
    index = NearestNeighbors(3, capacity=2500 if jit_compile else None)
    search, count = tf.function(model_of(index), jit_compile=jit_compile), 0
    distances, ids = search(QUERIES)
    assert (ids.numpy() == -1).all() and (distances.numpy() == np.inf).all()
    # The last two go into spare rows.
    for total in (2, 2100, 2101, 2500):
        index.add(KEYS[count:total])
        count, k = total, min(total, 3)
        distances, ids = search(QUERIES)
        np.testing.assert_allclose(distances[:, :k], expected(total, k)[0], 1e-5)
        np.testing.assert_array_equal(
            ids, np.pad(expected(total, k)[1], [(0, 0), (0, 3 - k)], constant_values=-1)
        )
    index.reset()
    index.add(KEYS[5:6])
    np.testing.assert_array_equal(search(QUERIES)[1], [[0, -1, -1]] * 6)


def test_adding_copies_each_key_only_a_few_times(monkeypatch):
    index, copied = NearestNeighbors(), []
    index.build((None, 32))
    built = index._store._built

    def counted(*arguments):
        snapshot = built(*arguments)
        copied.append(snapshot.size)
        return snapshot

    monkeypatch.setattr(index._store, "_built", counted)

    def address():
        keys = index._store.variables.keys.value()
        return keys._numpy().ctypes.data  # which, unlike numpy(), is no copy

    index.add(KEYS[:10])
    for first in range(10, 2500, 10):
        before = address(), len(copied)
        index.add(KEYS[first : first + 10])
        assert address() == before[0] or len(copied) > before[1]
    assert sum(copied) < 3 * 2500


@pytest.mark.parametrize("convert", [list, tf.ragged.constant])
def test_exclusions_go_by_id(convert, form):
    index, big = NearestNeighbors(2, "dot"), 2**50
    index.add([[4.0], [3], [2], [1]], [big, big, big + 1, 0])
    products, ids = index(tf.ones((3, 1)), exclude=convert([[], [big], [big, 0]]))
    np.testing.assert_array_equal(ids, [[big, big], [big + 1, 0], [big + 1, -1]])
    np.testing.assert_array_equal(products, [[4, 3], [2, 1], [2, -np.inf]])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_keras_file_holds_the_keys_and_takes_more(policy, tmp_path):
    index = NearestNeighbors(3, "cosine", dtype=policy)
    model = model_of(index)
    for first in (0, 1000):
        index.add(KEYS[first : first + 1000], np.arange(first, first + 1000) + 2**40)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        loaded.predict(QUERIES, verbose=0)[1] - 2**40, expected(2000, 3, "cosine")[1]
    )
    loaded.layers[-1].add(KEYS[2000:], np.arange(2000, 2500) + 2**40)
    np.testing.assert_array_equal(
        loaded.predict(QUERIES, verbose=0)[1] - 2**40, expected(2500, 3, "cosine")[1]
    )


@pytest.mark.dev
@pytest.mark.parametrize(
    ("metric", "device"),
    [slow("euclidean", "GPU"), slow("cosine", "CPU"), slow("dot", "CPU"), ("euclidean", "CPU")],
)
def test_every_export(metric, device, tmp_path):
    # Few ids are compared with every key, and more are looked up.
    index, width = NearestNeighbors(3, metric), 7 if (metric, device) == ("euclidean", "CPU") else 2
    inputs = [
        keras.Input((32,)),
        keras.Input((width,), dtype="int64"),
        keras.Input((1,), dtype="int32"),
    ]
    model = keras.Model(inputs, index(inputs[0], exclude=inputs[1], where=inputs[2]))
    # So many copies of the first query are more than the shortlist holds.
    for keys in (KEYS, np.tile(QUERIES[:1], (90, 1))):
        index.add(keys, attributes=np.arange(len(keys))[:, None] % 2)
    index.add(np.tile(QUERIES[1:2], (40, 1)), [9] * 40, np.ones((40, 1)))
    index.remove([2504])
    # A key with a NaN comes after all others, and a long one is excluded like any other.
    index.add([KEYS[0] * np.nan, KEYS[0], QUERIES[4] * 1e6], [3000, 3001, 9], [[4]] * 3)
    exclude = np.array([[2502, 9, *[-1] * (width - 2)]] * 6)
    where = np.int32([[0], [1], [tf_normops.ANY], [4], [-1], [5]])
    valid_where = np.where(where == -1, 5, where)
    distances, ids = model([QUERIES, exclude, valid_where])
    np.testing.assert_array_equal(
        ids.numpy()[[0, 3, 4, 5]], [[2500, 2506, 2508], [3001, 3000, -1], [-1] * 3, [-1] * 3]
    )
    np.savez(tmp_path / "data.npz", QUERIES, exclude, where, distances, ids)
    model.export(tmp_path / "fused", verbose=False)
    fused = tf.saved_model.load(tmp_path / "fused")
    np.testing.assert_array_equal(fused.serve([QUERIES, exclude, valid_where])[1], ids)
    with tf_normops.portable(), tf_normops.for_device(device):
        for name, kind in [
            ("plain", "tf_saved_model"),
            ("model.onnx", "onnx"),
            ("model.tflite", "litert"),
        ]:
            model.export(str(tmp_path / name), kind, verbose=False)
    run_forked(
        """
        import os, sys
        import numpy as np, onnxruntime, tensorflow as tf
        from ai_edge_litert.interpreter import Interpreter

        os.chdir(sys.argv[1])
        queries, exclude, where, distances, ids = np.load("data.npz").values()
        session = onnxruntime.InferenceSession("model.onnx")
        runner = Interpreter("model.tflite").get_signature_runner()
        plain = tf.saved_model.load("plain")
        by_dtype = {np.float32: queries, np.int64: exclude, np.int32: where}
        feed = {name: by_dtype[d["dtype"]] for name, d in runner.get_input_details().items()}
        for found in (
            plain.serve([queries, exclude, np.where(where == -1, 5, where)]),
            session.run(None, {i.name: x for i, x in zip(session.get_inputs(), by_dtype.values())}),
            runner(**feed).values(),
        ):
            found = sorted(map(np.asarray, found), key=lambda array: array.dtype.kind)
            # LiteRT has the largest finite number in place of inf and NaN.
            worst = np.nan_to_num(distances[-1, -1])
            finite = [np.nan_to_num(side, nan=worst) for side in (found[0], distances)]
            np.testing.assert_allclose(*finite, 1e-5, 1e-6)
            np.testing.assert_array_equal(found[1], ids)
        assert "tf_normops" not in sys.modules
        """,
        tmp_path,
    )


@pytest.mark.dev
def test_odd_filters_in_onnx_runtime(tmp_path):
    import onnxruntime

    index = NearestNeighbors(2)
    index.add([[1.0], [np.nan]])
    inputs = [keras.Input((1,)), keras.Input((None,), dtype="int64")]
    model = keras.Model(inputs, index(inputs[0], exclude=inputs[1])[1])
    model([np.zeros((1, 1)), np.zeros((1, 1), int)])
    with tf_normops.portable():
        model.export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def search(rows, exclude):
        values = np.zeros((rows, 1), np.float32), np.array(exclude, np.int64)
        names = [given.name for given in session.get_inputs()]
        return session.run(None, dict(zip(names, values, strict=True)))[0].tolist()

    assert search(1, [[]]) == [[0, 1]]
    assert search(1, [[0]]) == [[1, -1]]
    # ONNX has no assertions, so with a row missing either some op fails or nothing is found.
    with contextlib.suppress(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        assert search(2, [[0]]) == [[-1, -1]] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda index: index.add(KEYS[:, :3]), ValueError, r"keys has shape \(2500, 3\).*32"),
        (lambda index: index(QUERIES[:, :3]), ValueError, r"queries has shape \(6, 3\).*32"),
        (lambda index: index.add(KEYS[:2], [1]), ValueError, r"ids has shape \(1,\)"),
        (lambda index: index.add(KEYS[:2], [1, -4]), ValueError, "ids holds -4"),
        (lambda index: index.add(KEYS[:2], ["a", "b"]), TypeError, "ids has dtype string"),
        (lambda index: tf.function(index.add)(KEYS), RuntimeError, "eagerly"),
        (lambda index: index.add(KEYS[:2], None, [[1], [2]]), ValueError, "has 0 attributes.* 1"),
        (lambda index: index.add(KEYS[:2], None, [1, 2]), ValueError, r"attributes has shape \(2,"),
        (lambda index: index.update(KEYS[:1], [1], [[-3]]), ValueError, "attributes holds -3"),
        (lambda index: index.update(KEYS[:2, :3], [1, 2]), ValueError, "keys has shape"),
        (lambda index: index.update(KEYS[:2], None), ValueError, "ids is None"),
        (lambda index: index.remove([True]), TypeError, "ids has dtype bool"),
        (lambda index: index(QUERIES, where=[1]), ValueError, "column for each attribute.* 0"),
        (lambda index: index(QUERIES, where=[[1]] * 5), ValueError, r"where has shape \(5, 1"),
        (lambda _: NearestNeighbors(0), ValueError, "k is 0"),
        (lambda _: NearestNeighbors(metric="l1"), ValueError, "metric is 'l1'"),
    ],
)
def test_bad_use_leaves_the_index_as_it_was(call, error, message):
    index = NearestNeighbors(3)
    index.add(KEYS[:9])
    with pytest.raises(error, match=message):
        call(index)
    np.testing.assert_array_equal(index(QUERIES)[1], expected(9)[1])
