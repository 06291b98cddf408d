"""No file loses a key, and none keeps a removed one."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from test_live_index import ATTRIBUTES, KEYS, QUERIES, filled, model_of, state
from test_stored_models import STORED

import tf_normops
from tf_normops.layers import NearestNeighbors


def write(index, path, **options):
    return tf.train.Checkpoint(index=index).write(str(path), **options)


def read(index, path):
    tf.train.Checkpoint(index=index).read(str(path)).assert_nontrivial_match().assert_consumed()
    return index


def test_a_checkpoint_is_whole_in_an_index_that_has_not_been_used(tmp_path):
    path = write(filled(rows=8), tmp_path / "first")
    index = read(NearestNeighbors(3), path)
    assert index.size == 8 and index.remove([7]) == 1
    again = read(NearestNeighbors(3), write(index, tmp_path / "second"))
    assert again.contents()[1].numpy().tolist() == list(range(7))
    read(again, path).reset()
    assert again.size == 0


def test_a_checkpoint_that_lacks_the_index_does_not_pass_for_whole(tmp_path):
    index = read(NearestNeighbors(3), write(filled(rows=8), tmp_path / "full"))
    with pytest.raises(AssertionError, match="not bound"):
        read(index, write(NearestNeighbors(3), tmp_path / "unused"))
    assert index.size == 8


def test_building_again_keeps_the_keys():
    index = filled(rows=8)
    index.build((None, 32))
    assert index.size == 8


@pytest.mark.parametrize("way", ["traced", "asynchronous"])
def test_other_ways_to_write_a_checkpoint(way, tmp_path):
    index, path = filled(rows=8), str(tmp_path / "index")
    checkpoint = tf.train.Checkpoint(index=index)
    options = tf.train.CheckpointOptions(enable_async=way == "asynchronous")

    def save():
        return checkpoint.write(path, options)

    save = tf.function(save) if way == "traced" else save
    for removed in (3, 4, 5):
        index.remove([removed])
        save()
        checkpoint.sync()
        assert state(read_partly(path)) == state(index)


SHARDS = tf.train.experimental.MaxShardSizePolicy(2000)


@pytest.mark.parametrize("way", ["eager", "traced", "asynchronous"])
def test_a_checkpoint_in_shards(way, tmp_path):
    """An index without attributes has the most entries that are empty."""
    index, path = NearestNeighbors(3), str(tmp_path / "index")
    index.add(KEYS[:100])
    checkpoint = tf.train.Checkpoint(index=index)
    options = tf.train.CheckpointOptions(
        enable_async=way == "asynchronous", experimental_sharding_callback=SHARDS
    )

    def save():
        return checkpoint.write(path, options)

    (tf.function(save) if way == "traced" else save)()
    checkpoint.sync()
    # Only eagerly are the shapes known, which a policy needs to split the keys.
    assert way == "traced" or len(list(tmp_path.glob("index.data*"))) > 5
    assert state(read_partly(path)) == state(index)


def read_partly(path):
    tf.train.Checkpoint(index=(index := NearestNeighbors(3))).read(path).expect_partial()
    return index


def test_a_saved_model_in_shards(tmp_path):
    index, where = filled(rows=100), [tf_normops.ANY, 0]
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=SHARDS)
    tf.saved_model.save(Service(index), tmp_path, options=options)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.serve(QUERIES, where), index(QUERIES, where=where)[1])


def test_an_export_is_a_layer_of_another_model(tmp_path, form):
    model = model_of(filled(rows=100))
    model.export(tmp_path, verbose=False)
    queries = keras.Input((32,))
    outer = keras.Model(queries, keras.layers.TFSMLayer(str(tmp_path))(queries))
    np.testing.assert_array_equal(outer.predict(QUERIES, verbose=0)[1], model(QUERIES)[1])


def test_a_failed_export_leaves_nothing_for_the_next_save(tmp_path):
    index = filled(rows=8)
    (tmp_path / "variables").write_text("a file, where the export needs a folder")
    with pytest.raises(tf.errors.OpError):
        model_of(index).export(tmp_path, verbose=False)
    index.remove([0])
    assert state(read(NearestNeighbors(3), write(index, tmp_path / "index"))) == state(index)


class Service(tf.Module):
    def __init__(self, index):
        self.index = index

    @tf.function(input_signature=[tf.TensorSpec([None, 32]), tf.TensorSpec([2], tf.int64)])
    def serve(self, queries, where):
        return self.index(queries, where=where)[1]


def test_a_newer_checkpoint_in_a_loaded_saved_model(tmp_path, form):
    index = filled(rows=100)
    index.remove([0])
    tf.saved_model.save(Service(index), tmp_path / "model")
    loaded, where = tf.saved_model.load(tmp_path / "model"), [tf_normops.ANY, 0]
    assert state(read(NearestNeighbors(3), write(loaded.index, tmp_path / "back"))) == state(index)

    newer = filled("dot")
    newer.update(QUERIES, range(6), ATTRIBUTES[:6] * 0)
    read(loaded.index, write(newer, tmp_path / "newer"))
    expected = read(NearestNeighbors(3), tmp_path / "newer")(QUERIES, where=where)[1]
    np.testing.assert_array_equal(loaded.serve(QUERIES, where), expected)


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_a_loaded_saved_model_refuses_an_older_format(version, tmp_path):
    tf.saved_model.save(model_of(filled(rows=9)), tmp_path)
    checkpoint = tf.train.Checkpoint(model=tf.saved_model.load(tmp_path))
    with pytest.raises(ValueError, match=r"index_of_tf_normops_0\.4_or_later"):
        checkpoint.read(str(STORED / version / "checkpoint/index")).expect_partial()


def test_a_count_below_the_size_is_repaired(tmp_path):
    model_of(filled(rows=9)).save_weights(path := tmp_path / "index.weights.h5")
    with h5py.File(path, "r+") as file:
        entries = file["layers/nearest_neighbors/vars"]
        entries["ever_added"][...] = 0
        del entries["next_id"]
    model_of(index := NearestNeighbors(3)).load_weights(path)
    index.add(KEYS[9:10], attributes=ATTRIBUTES[9:10])
    assert state(index) == state(filled(rows=10))


def test_the_legacy_format_is_refused(tmp_path):
    inner = model_of(filled(rows=9))
    queries = keras.Input((32,))
    for model in (inner, keras.Model(queries, inner(queries))):
        with pytest.raises(ValueError, match=r"legacy \.h5 format.*\.keras"):
            model.save(tmp_path / "model.h5")


def test_default_ids_pass_every_id_that_was_held(tmp_path):
    index = NearestNeighbors()
    index.add([[0.0]], [1])
    index.add([[5.0]])
    index.add([[6.0], [7.0]], [70, 3])
    index.remove([70])
    model_of(index, 1).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[-1]
    for item in (loaded, read(NearestNeighbors(), write(index, tmp_path / "index")), index):
        item.add([[8.0]], [4])
        item.add([[9.0]])
        assert item.contents()[1].numpy().tolist() == [1, 2, 3, 4, 71]
    index.add([[0.0]], [2**63 - 1])
    with pytest.raises(ValueError, match="pass the largest int64"):
        index.add([[0.0]])


def file_bytes(path):
    files = [file for file in path.rglob("*") if file.is_file()]
    archives = [zipfile.ZipFile(file) for file in files if file.suffix == ".keras"]
    members = [archive.read(name) for archive in archives for name in archive.namelist()]
    return b"".join([*(file.read_bytes() for file in files), *members])


def save_twice(model, folder, between):
    service = Service(model.get_layer("index"))
    with tf_normops.portable():
        tf.saved_model.save(service, folder.parent / "first")
        between()
        tf.saved_model.save(service, folder)


def export(model, folder, name, kind):
    with tf_normops.portable():
        model.export(str(folder / name), kind, verbose=False)


def convert_directly(model, folder):
    """It freezes the variables, where Keras's export goes through a SavedModel."""
    with tf_normops.portable():
        function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([1, 32]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    (folder / "model.tflite").write_bytes(converter.convert())


SAVES = {
    "checkpoint": lambda model, folder: tf.train.Checkpoint(model).write(str(folder / "index")),
    "keras": lambda model, folder: model.save(folder / "model.keras"),
    "export": lambda model, folder: model.export(folder, verbose=False),
    "second save": None,
    "onnx": lambda model, folder: export(model, folder, "model.onnx", "onnx"),
    "litert": convert_directly,
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[pytest.mark.dev] * (k in ("onnx", "litert"))) for k in SAVES],
)
def test_no_file_holds_a_removed_key(kind, tmp_path):
    """The secret is the first key, and so it is the centre of the codes too."""
    secret, secret_id, tenant = KEYS[-1], 0x1122334455667788, 0x0123456789ABCDEF
    index = NearestNeighbors(3, name="index")
    index.add([secret], [secret_id], [[tenant, tenant]])
    index.add(KEYS[:20], np.arange(20) + secret_id + 5, ATTRIBUTES[:20])
    columns = index._store.snapshot().columns
    np.testing.assert_array_equal(columns.centre, secret)
    codes = columns.codes[1].numpy()  # which are about that centre
    model, folder = model_of(index), tmp_path / "files"
    folder.mkdir()
    model(QUERIES)
    if kind == "second save":
        save_twice(model, folder, lambda: index.remove([secret_id]))
    else:
        index.remove([secret_id])
        SAVES[kind](model, folder)

    assert index._store.snapshot().used == 21
    data = file_bytes(folder)
    assert KEYS[5].tobytes() in data
    for trace in (secret[:2], codes, np.int64(secret_id), np.int64(tenant), columns.squares[:2]):
        assert not np.size(trace) or np.asarray(trace).tobytes() not in data
