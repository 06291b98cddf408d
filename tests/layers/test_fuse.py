"""fuse changes how a model runs, and nothing else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops
from processes import run_forked
from reference import normal

import tf_normops
from tf_normops import fuse

KERNELS = tf_normops.build_info()["kernels"]
ALL_FOUR = {f"Normops>{name}" for name in ("LayerNorm", "RmsNorm", "GroupNorm", "L2Normalize")}
X, Y = np.float32(normal((2, 8, 5, 4), "float32"))


class Block(keras.Layer):
    """Like keras-hub's layers, it makes its parts in `build` and keeps them private."""

    def build(self, shape):
        self._parts = {"norm": keras.layers.LayerNormalization(epsilon=1e-5)}
        self._parts["norm"].build(shape)

    def call(self, x):
        return x + self._parts["norm"](inputs=x)


def stock_model(*more_layers):
    """It has four normalisations, of which one is used twice and one is in a nested model."""
    keras.utils.set_random_seed(0)
    shared = keras.layers.LayerNormalization([1, 2])
    nested = keras.Sequential([keras.layers.Dense(4), keras.layers.GroupNormalization(2)])
    y = x = keras.Input((5, 4))
    for layer in (shared, nested, keras.layers.RMSNormalization(), shared, *more_layers):
        y = layer(y)
    model = keras.Model(x, keras.layers.UnitNormalization()(y))
    for weight in model.weights:
        weight.assign(weight + normal(weight.shape, "float32") / 4)
    return model


def ops_of(model, x=X):
    return custom_ops(tf.function(model).get_concrete_function(x))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_goes_on_as_it_would_have(jit_compile):
    plain, fused = stock_model(Block()), stock_model(Block())
    for model in (plain, fused):
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", jit_compile=jit_compile)
        model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    assert (fuse(fused), fuse(fused)) == (5, 0)
    for model in (plain, fused):
        model.fit(X, Y, batch_size=5, epochs=2, shuffle=False, verbose=0)
    for found, expected in zip(fused.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert ops_of(fused) == (ALL_FOUR if KERNELS else set())


def test_steps_that_were_traced_are_traced_again():
    """Keras's own layer is far from 0 on this input."""
    norm = keras.layers.LayerNormalization(epsilon=1e-12)
    model, x = keras.Sequential([keras.Input((768,)), norm]), np.full((2, 768), 10.1, np.float32)
    model.compile(keras.optimizers.SGD(0.0), "mae")

    def sizes():
        runs = (
            model.fit(x, x * 0, verbose=0).history["loss"][0],
            model.evaluate(x, x * 0, verbose=0),
        )
        return np.array([*runs, np.abs(model.predict(x, verbose=0)).max()])

    assert sizes().all()
    fuse(model)
    assert not sizes().any()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["Layer", "RMS", "Group", "Unit"])
def test_casts_and_masks_stay_those_of_keras(name, dtype, policy):
    options = {"groups": 2} if name == "Group" else {}
    layer = getattr(keras.layers, f"{name}Normalization")(dtype=policy, **options)
    x, supports_masking = tf.cast(X, dtype), layer.supports_masking
    expected = layer(x)
    assert fuse(layer) == 1
    found = layer(x)
    assert found.dtype == expected.dtype and layer.supports_masking == supports_masking
    np.testing.assert_allclose(
        tf.cast(found, tf.float32), tf.cast(expected, tf.float32), 0.02, 0.02
    )


class OwnCall(keras.layers.LayerNormalization):
    def call(self, inputs):
        return 2 * super().call(inputs)


class OwnHelper(keras.layers.GroupNormalization):
    def _apply_normalization(self, *arguments):
        return 2 * super()._apply_normalization(*arguments)


class OwnDefaults(keras.layers.LayerNormalization):
    def __init__(self):
        super().__init__(epsilon=0.5)


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling")
@pytest.mark.parametrize(
    ("make", "count"),
    [
        (OwnCall, 0),
        (lambda: OwnHelper(2), 0),
        (lambda: keras.layers.LayerNormalization(rms_scaling=True), 0),
        (lambda: keras.layers.RMSNormalization(axis=1), 0),
        (tf_normops.layers.LayerNormalization, 0),
        (OwnDefaults, 1),
        (lambda: keras.layers.RMSNormalization(axis=[1, 2]), 1),
        (lambda: keras.layers.GroupNormalization(2, axis=-2), 1),
        (lambda: keras.layers.UnitNormalization([0, 2]), 1),
    ],
)
def test_a_layer_is_fused_only_where_the_result_stays(make, count):
    layer, x = make(), X[:, :4]
    layer(x)
    for weight in layer.weights:
        weight.assign(normal(weight.shape, "float32"))
    expected = layer(x)
    assert fuse(layer) == count
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


def test_a_layer_that_is_not_built_yet():
    layer = keras.layers.GroupNormalization(-1)
    assert fuse(layer) == 1
    np.testing.assert_allclose(layer(X), keras.layers.GroupNormalization(-1)(X), atol=1e-5)
    assert bool(ops_of(layer)) == KERNELS


def test_files_load_without_the_package(tmp_path):
    model = stock_model()
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    config = model.to_json()
    fuse(model)
    assert model.to_json() == config
    model.save(tmp_path / "model.keras")
    with tf_normops.portable():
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


def test_inside_portable_it_traces_to_the_ops_of_keras():
    def op_types(model):
        with tf_normops.portable():
            graph = tf.function(model).get_concrete_function(X).graph
        return [op.type for op in graph.get_operations()]

    model = stock_model()
    expected = op_types(model)
    fuse(model)
    assert op_types(model) == expected


def test_only_a_keras_layer_is_taken():
    with pytest.raises(TypeError, match=r"fuse: model is a .*Module, but must be a Keras 3 model"):
        fuse(tf.Module())
