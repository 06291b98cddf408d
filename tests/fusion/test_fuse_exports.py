"""A fused model's files and exports are those of the unfused model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import run_forked
from test_fuse import ALL_KINDS, KERNELS, X, Y, ops_of, stock_model

import tf_normops
from tf_normops import fuse

SIGNATURE = [tf.TensorSpec([None, 5, 4])]


def test_files_load_without_the_package(tmp_path):
    model = stock_model()
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    config = model.to_json()
    fuse(model)
    assert model.to_json() == config
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    np.savez(tmp_path / "expected.npz", x=X, y=model(X))
    run_forked(
        """
        import sys
        sys.modules["tf_normops"] = None  # which makes its import fail
        import keras, numpy as np, tensorflow as tf

        x, y = np.load(f"{sys.argv[1]}/expected.npz").values()
        model = keras.saving.load_model(f"{sys.argv[1]}/model.keras")
        assert model.optimizer.iterations == 1
        exported = tf.saved_model.load(f"{sys.argv[1]}/export")
        for run in (model, exported.serve):
            np.testing.assert_allclose(run(x), y, atol=1e-5)
        """,
        tmp_path,
    )


def by_a_module(model, folder):
    module = tf.Module()
    module.variables_of_the_model = [weight.value for weight in model.weights]
    module.serve = tf.function(lambda x: model(x), SIGNATURE)
    module.serve(X)
    tf.saved_model.save(module, folder)


def by_an_archive(model, folder):
    """Without a signature, it takes those of the function's earlier calls."""
    serve = tf.function(lambda x: model(x))
    serve(tf.constant(X))
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve)
    archive.write_out(str(folder), verbose=False)


def by_export(model, folder):
    model.export(folder, verbose=False)


def stored_ops(folder):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (graph,) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    return sorted(node.op for f in graph.graph_def.library.function for node in f.node_def)


@pytest.mark.parametrize("save", [by_export, by_a_module, by_an_archive, tf.saved_model.save])
def test_every_route_stores_the_ops_of_keras(save, tmp_path):
    def stored(fuses, folder):
        backbone = stock_model()
        model = keras.Sequential([keras.Input((5, 4)), backbone, keras.layers.Dense(2)])
        assert not fuses or fuse(backbone) == 5
        model.predict(X, verbose=0)
        save(model, folder)
        assert ops_of(model) == (ALL_KINDS if fuses and KERNELS else set())
        return stored_ops(folder)

    assert stored(True, tmp_path / "fused") == stored(False, tmp_path / "plain")


@pytest.mark.kernels
def test_for_device_keeps_the_kernels_and_so_does_a_layer_of_ours(tmp_path):
    model = stock_model(tf_normops.layers.CrossChannelNormalization())
    fuse(model)
    own = {"Normops>CrossChannelNorm"}
    by_export(model, tmp_path / "plain")
    with tf_normops.for_device("CPU"):
        by_export(model, tmp_path / "fused")
    for name, expected in [("plain", own), ("fused", own | ALL_KINDS)]:
        assert {op for op in stored_ops(tmp_path / name) if "Normops" in op} == expected
    loaded = tf.saved_model.load(tmp_path / "fused")
    np.testing.assert_allclose(loaded.serve(X), model(X), 1e-5, 1e-6)


def test_inside_portable_it_traces_to_the_ops_of_keras():
    def op_types(model):
        with tf_normops.portable():
            graph = tf.function(model).get_concrete_function(X).graph
        return [op.type for op in graph.get_operations()]

    model = stock_model()
    expected = op_types(model)
    fuse(model)
    assert op_types(model) == expected
