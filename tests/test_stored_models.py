"""Models stored by earlier releases still load, and give the outputs they gave then.

Never change a folder of tests/stored. To add one for a release: make store
"""

import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import counter
from op_table import OPS, model_of_every_layer
from packaging.version import Version
from reference import normal
from screening import any_index_is_sketched, forced_screen

import tf_normops
from tf_normops import layers, losses

STORED = Path(__file__).with_name("stored")
every_release = pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda f: f.name)


def every_op_with_gradients():
    results = {}
    for name, op in OPS.items():
        inputs = op.inputs("float32")
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = op.function(*inputs)
        for i, result in enumerate([output, *tape.gradient(output, inputs, output + 1)]):
            results[f"{name} {i}"] = result
    found = tf_normops.neighbors_within(normal((9, 2), "float32"), radius=1.0)
    return results | {f"neighbors_within {i}": part.flat_values for i, part in enumerate(found)}


def model_of_the_losses_and_the_index():
    inputs = [keras.Input((4, 3)), keras.Input((), dtype="int32")]
    embeddings = keras.layers.Dense(6)(keras.layers.Flatten()(inputs[0]))
    index = layers.NearestNeighbors(2, "cosine")
    index.add(normal((5, 6), "float32"), [7, 8, 9, 2**40, 7])
    with_losses = [
        (embeddings, losses.TripletSemiHardLoss(0.5, "cosine", across_replicas=True)),
        (embeddings * 2, losses.TripletHardLoss(0.5, True)),
        (embeddings * 3, losses.LiftedStructLoss(0.5)),
        (embeddings * 4, losses.SupConLoss(0.5)),
        (embeddings[:, 0], losses.ContrastiveLoss(2.0)),
        (keras.layers.Reshape((2, 3))(embeddings), losses.InfoNCELoss(0.5, symmetric=True)),
        (layers.ArcFace(2, keras.Variable(4.0), 0.3)([embeddings, inputs[1]]), "mse"),
        (layers.CosFace(2, 4.0, 0.3)([embeddings, inputs[1]]), "mse"),
        (layers.InfoNCE(0.5, learn_temperature=True)(embeddings, embeddings**2, inputs[1]), "mse"),
        (index(embeddings)[0][:, 1], "mse"),
        (layers.ClassCenters(2)(embeddings), losses.ArcFaceLoss(4.0, 0.3)),
        (layers.ClassCenters(3)(embeddings), losses.CosFaceLoss(4.0, 0.3)),
    ]
    model = keras.Model(inputs, [output for output, _ in with_losses])
    model.compile("sgd", [loss for _, loss in with_losses])
    return model


def all_losses(model):
    x, labels = np.float32(normal((8, 4, 3), "float32")), np.int32(np.arange(8) % 2)
    return model.evaluate([x, labels], [labels] * len(model.outputs), verbose=0)


def model_of_an_index():
    queries = keras.Input((32,))
    return keras.Model(queries, layers.NearestNeighbors(3, name="index")(queries))


# Enough keys for the screen, so that a search reads the codes in a checkpoint.
INDEX_KEYS = np.float32(normal((2100, 4), "float32") @ normal((4, 32), "float32", 1) + 5)


def store_index(folder):
    """The index has grown, and so has spare rows."""
    model = model_of_an_index()
    for rows in (np.arange(100), np.arange(100, 2100)):
        model.get_layer("index").add(INDEX_KEYS[rows], rows + 2**40)
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint/index"))
    model.save_weights(folder / "index.weights.h5")


def store_catalogue(folder):
    """An index with attributes, from which the last key has been removed."""
    model = model_of_an_index()
    model.get_layer("index").add(INDEX_KEYS[:9], attributes=np.arange(18).reshape(9, 2))
    model.get_layer("index").remove([8])
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint/index"))
    model.save_weights(folder / "index.weights.h5")


def store_served_index(folder):
    """It holds the codes, and the kernel that reads them. Version 0.2.0 had no attributes."""
    index, inputs = layers.NearestNeighbors(3), [keras.Input((32,))]
    if tf_normops.__version__ == "0.2.0":
        index.add(INDEX_KEYS, np.arange(2100) + 2**40)
        outputs = index(inputs[0])
    else:
        index.add(INDEX_KEYS, np.arange(2100) + 2**40, np.arange(2100)[:, None] % 2)
        index.remove([2**40])
        inputs.append(keras.Input((1,), dtype="int64"))
        outputs = index(inputs[0], where=inputs[1])
    keras.Model(inputs, outputs).export(folder / "served_index", verbose=False)


# One metric for each form of codes. The noise gives each sketch a rest.
SKETCHED_METRICS = ("euclidean", "cosine", "dot")
SKETCHED_KEYS = np.float16(INDEX_KEYS + normal(INDEX_KEYS.shape, "float32", 2) / 4)


def store_sketched_index(folder):
    """An index this small would get no sketches by itself."""
    queries = keras.Input((32,), dtype="float16")
    ids = {}
    with any_index_is_sketched():
        for metric in SKETCHED_METRICS:
            index = layers.NearestNeighbors(3, metric, dtype="float16")
            index.add(SKETCHED_KEYS)
            ids[metric] = index(queries)[1]
        keras.Model(queries, ids).export(folder / "sketched_index", verbose=False)


def store(folder):
    (folder / "catalogue").mkdir(parents=True)
    store_catalogue(folder / "catalogue")
    store_index(folder)
    store_served_index(folder)
    store_sketched_index(folder)
    keras.utils.set_random_seed(0)
    model, x = model_of_every_layer(), normal((8, 4, 3), "float32").astype(np.float32)
    model.compile("sgd", "mse")
    model.fit(x, np.zeros(8), verbose=0)
    model.save(folder / "model.keras")
    heads = model_of_the_losses_and_the_index()
    np.save(folder / "losses.npy", all_losses(heads))
    heads.save(folder / "losses.keras")
    module = tf.Module()
    module.run = tf.function(every_op_with_gradients, [])
    tf.saved_model.save(module, folder / "saved_model")
    np.savez(folder / "expected.npz", x=x, y=model(x), **module.run())


def load(path):
    """Keras cannot read a newer one's files. From 0.4.0 on, the oldest Keras has written them."""
    writer = json.loads(zipfile.ZipFile(path).read("metadata.json"))["keras_version"]
    if Version(keras.__version__) < Version(writer):
        pytest.skip(f"Keras {writer} wrote {path.name}")
    return keras.saving.load_model(path)


@every_release
def test_keras_file(folder):
    expected = np.load(folder / "expected.npz")
    model = load(folder / "model.keras")
    np.testing.assert_allclose(model(expected["x"]), expected["y"], 1e-5)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/losses.keras")), ids=lambda p: p.parent.name)
def test_keras_file_of_the_losses_and_the_index(path):
    np.testing.assert_allclose(all_losses(load(path)), np.load(path.with_suffix(".npy")), 1e-4)


def restore_checkpoint(model, folder):
    status = tf.train.Checkpoint(model=model).read(str(folder / "checkpoint/index"))
    status.assert_nontrivial_match().assert_existing_objects_matched().assert_consumed()


def load_weights(model, folder):
    model.load_weights(folder / "index.weights.h5")


@pytest.mark.parametrize("restore", [restore_checkpoint, load_weights])
@pytest.mark.parametrize("path", sorted(STORED.glob("*/checkpoint")), ids=lambda p: p.parent.name)
def test_a_stored_index_finds_its_keys_and_takes_more(path, restore):
    model, queries = model_of_an_index(), INDEX_KEYS[::100] + np.float32(0.01)
    restore(model, path.parent)
    expected = tf_normops.nearest_neighbors(queries, INDEX_KEYS, 3)[1] + 2**40
    np.testing.assert_array_equal(model(queries)[1], expected)
    model.get_layer("index").add(queries)
    np.testing.assert_array_equal(model(queries)[1][:, 0], 2**40 + 2100 + np.arange(len(queries)))


@pytest.mark.parametrize("restore", [restore_checkpoint, load_weights])
@pytest.mark.parametrize("path", sorted(STORED.glob("*/catalogue")), ids=lambda p: p.parent.name)
def test_a_stored_catalogue_keeps_its_attributes_and_its_next_id(path, restore):
    model = model_of_an_index()
    restore(model, path)
    model.get_layer("index").add(INDEX_KEYS[8:9], attributes=[[16, 17]])
    expected = INDEX_KEYS[:9], [*range(8), 9], np.arange(18).reshape(9, 2)
    for found, wanted in zip(model.get_layer("index").contents(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-6)


@pytest.mark.kernels
@every_release
def test_saved_model(folder):
    expected, loaded = np.load(folder / "expected.npz"), tf.saved_model.load(folder / "saved_model")
    results = loaded.run()
    assert set(results) == set(expected) - {"x", "y"}
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], 1e-5, 1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("version", ["0.2.0", "0.3.0", "0.4.0", "0.5.0"])
def test_a_served_index_searches_by_its_stored_codes(version):
    loaded = tf.saved_model.load(STORED / version / "served_index")
    # For so few queries the kernel makes no codes of its own.
    queries = INDEX_KEYS[::300] + np.float32(0.01)
    anything = -1 if version == "0.3.0" else tf_normops.ANY
    cases = [([queries], [])]
    if version != "0.2.0":
        even = np.arange(0, 2100, 2)
        cases = [([queries, np.full((7, 1), n)], out) for n, out in [(anything, [0]), (1, even)]]
    for inputs, excluded in cases:
        before = counter("screened_tasks")
        found = tf.nest.flatten(loaded.serve(inputs))
        assert counter("screened_tasks") > before
        distances, indices = tf_normops.nearest_neighbors(queries, INDEX_KEYS, 3, exclude=excluded)
        np.testing.assert_allclose(found[0], distances, 1e-4)
        np.testing.assert_array_equal(found[1], indices + 2**40)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/sketched_index")), ids=lambda p: p.parent.name
)
def test_a_served_index_searches_by_its_stored_sketches(path):
    loaded = tf.saved_model.load(path)
    queries = np.float16(SKETCHED_KEYS[::30] + normal((70, 32), "float32", 3) / 4)
    with forced_screen("sketched_tasks"):
        found = loaded.serve(queries)
    for metric in SKETCHED_METRICS:
        points = np.float64(queries), np.float64(SKETCHED_KEYS)
        expected = tf_normops.nearest_neighbors(*points, 3, metric)[1]
        np.testing.assert_array_equal(found[metric], expected)


def test_every_op_and_layer_is_stored():
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.python.framework import kernels

    stored_ops = set()
    for path in STORED.glob("*/saved_model/saved_model.pb"):
        (graph,) = SavedModel.FromString(path.read_bytes()).meta_graphs
        stored_ops |= {node.op for f in graph.graph_def.library.function for node in f.node_def}
    names = {kernel.op for kernel in kernels.get_all_registered_kernels().kernel}
    assert {name for name in names if name.startswith("Normops>")} <= stored_ops
    models = map(keras.saving.load_model, STORED.glob(f"{tf_normops.__version__}/*.keras"))
    stored = {type(layer).__name__ for model in models for layer in model.layers}
    assert stored >= set(layers.__all__)


if __name__ == "__main__":
    store(STORED / tf_normops.__version__)
