"""An index under XLA, whose variables must keep their shapes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from test_live_index import ATTRIBUTES, KEYS, QUERIES, filled, model_of, state

import tf_normops
from tf_normops.layers import NearestNeighbors


def shapes(index):
    return [variable.value().shape for variable in index._store.variables]


def test_with_a_capacity_no_shape_changes(tmp_path):
    index = NearestNeighbors(3, capacity=100, name="index")
    search = tf.function(lambda: index(QUERIES, where=ATTRIBUTES[:6])[1], jit_compile=True)
    search()
    before = shapes(index)
    model_of(filled(rows=70)).save_weights(path := tmp_path / "index.weights.h5")
    for change in (
        lambda: index.add(KEYS[:100], None, ATTRIBUTES[:100]),
        lambda: index.update(KEYS[100:200], range(100), ATTRIBUTES[:100]),
        lambda: index.update(QUERIES[:1], [7], ATTRIBUTES[:1]),
        lambda: index.remove(range(5, 100)),
        index.reset,
        lambda: model_of(index).load_weights(path),
    ):
        change()
        assert shapes(index) == before
        np.testing.assert_array_equal(search(), index(QUERIES, where=ATTRIBUTES[:6])[1])


def test_a_full_index_is_updated_without_copying_its_keys():
    index = filled(rows=64, capacity=64)
    address = index._store.variables.keys.value()._numpy().ctypes.data
    index.update(QUERIES[:2], [0, 1], ATTRIBUTES[:2])
    assert index._store.variables.keys.value()._numpy().ctypes.data == address


def test_a_change_past_the_capacity_is_refused_whole(tmp_path):
    model_of(filled(rows=9, capacity=10)).save(tmp_path / "model.keras")
    index = keras.saving.load_model(tmp_path / "model.keras").get_layer("index")
    model_of(filled(rows=11)).save_weights(path := tmp_path / "index.weights.h5")
    before = state(index)
    for change in (
        lambda: index.add(KEYS[:2], None, ATTRIBUTES[:2]),
        lambda: index.update(KEYS[:3], [0, 20, 21], ATTRIBUTES[:3]),
        lambda: model_of(index).load_weights(path),
    ):
        with pytest.raises(ValueError, match="hold 11 keys, but its capacity is 10"):
            change()
        assert state(index) == before
    index.reset()
    with pytest.raises(ValueError, match="has 2 attributes, but these have 0"):
        index.add(KEYS[:1])


def test_without_a_capacity_xla_keeps_the_room():
    index = filled(rows=20)
    search = tf.function(lambda: index(QUERIES)[1], jit_compile=True)
    search()
    before = shapes(index)
    index.add(KEYS[20:32], None, ATTRIBUTES[20:32])
    with pytest.raises(ValueError, match=r"hold 33 keys, but has room for 32.*XLA.*capacity"):
        index.add(KEYS[:1], None, ATTRIBUTES[:1])
    index.remove(range(25))
    assert index.size == 7 and shapes(index) == before
    np.testing.assert_array_equal(search(), index(QUERIES)[1])


@pytest.mark.parametrize("capacity", [0, 2**31, 1.5])
def test_a_bad_capacity(capacity):
    with pytest.raises((TypeError, ValueError), match=f"capacity is {capacity}"):
        NearestNeighbors(capacity=capacity)


def test_a_model_trains_beside_an_index_that_changes():
    index, queries = filled(rows=50, capacity=200), keras.Input((32,))
    model = keras.Model(queries, index(keras.layers.Dense(32)(queries))[0])
    model.compile("adam", "mse", jit_compile=True)
    grow = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: index.add(KEYS[50:90], None, ATTRIBUTES[:40])
    )
    history = model.fit(KEYS[100:150], np.zeros((50, 3)), 16, 3, 0, [grow]).history
    assert model.jit_compile and index.size == 170
    assert history["loss"][-1] < history["loss"][0]


def test_tracing_and_exporting_leave_the_index_alone(tmp_path):
    index = filled(rows=100)
    index.remove([3])
    before = index._store.snapshot()
    with tf_normops.portable():
        model_of(index).export(tmp_path / "model", verbose=False)
    assert index._store.snapshot() is before


def test_on_an_accelerator_a_change_downloads_no_column(monkeypatch):
    """Here the CPU stands in for one."""
    monkeypatch.setattr("tf_normops._retrieval.buffers.is_host", lambda _: False)
    index, downloads = filled(rows=500), []
    tensor_type = type(tf.constant(0))

    def download(tensor, original=tensor_type._numpy):
        downloads.append(tensor.shape.num_elements())
        return original(tensor)

    def changes(index):
        index.update(KEYS[:2], [1, 2], ATTRIBUTES[:2])
        index.add(KEYS[:20], None, ATTRIBUTES[:20])  # which grows
        index.remove(range(300))  # which compacts

    with monkeypatch.context() as patch:
        patch.setattr(tensor_type, "_numpy", download)
        changes(index)
    assert 0 < max(downloads) <= 20
    found = state(index)
    monkeypatch.undo()
    changes(on_host := filled(rows=500))
    assert found == state(on_host)
