"""Our LayerNormalization, RMSNormalization and GroupNormalization, beside Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops
from reference import normal

import tf_normops
from tf_normops import layers

X = np.float32(normal((6, 3, 4), "float32"))
CONFIGS = [
    ("LayerNormalization", {}),
    ("LayerNormalization", {"axis": [2, 1], "epsilon": 0.1, "center": False}),
    ("LayerNormalization", {"axis": 1, "scale": False, "beta_regularizer": "l2"}),
    ("RMSNormalization", {"epsilon": 0.1}),
    ("RMSNormalization", {"axis": [1, 2]}),
    ("GroupNormalization", {"groups": 2, "gamma_constraint": "non_neg"}),
    ("GroupNormalization", {"groups": -1, "axis": 1, "center": False}),
]


def trained(module, name, config, epochs):
    keras.utils.set_random_seed(0)
    layer = getattr(module, name)(**config)
    model = keras.Sequential([keras.Input((3, 4)), keras.layers.Dense(4), layer])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    if epochs:
        model.fit(X, X[::-1], batch_size=4, epochs=epochs, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_it_trains_as_keras_does_and_weights_files_pass_both_ways(name, config, tmp_path):
    modules = keras.layers, layers
    theirs, ours = (trained(module, name, config, epochs=2) for module in modules)
    assert isinstance(ours.layers[1], type(theirs.layers[1]))
    np.testing.assert_allclose(ours(X), theirs(X), atol=1e-5)
    for source, module in [(ours, keras.layers), (theirs, layers)]:
        source.save_weights(tmp_path / "norm.weights.h5")
        target = trained(module, name, config, epochs=0)
        target.optimizer.build(target.trainable_weights)
        target.load_weights(tmp_path / "norm.weights.h5")
        np.testing.assert_allclose(target(X), source(X), atol=1e-5)

    ours.save(tmp_path / "ours.keras")
    loaded = keras.saving.load_model(tmp_path / "ours.keras")
    assert type(loaded.layers[1]) is getattr(layers, name)
    np.testing.assert_array_equal(loaded(X), ours(X))
    used = custom_ops(tf.function(loaded).get_concrete_function(X))
    assert bool(used) == tf_normops.build_info()["kernels"]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_a_constant_vector_with_the_epsilon_of_bert(device, jit_compile):
    for layer in (
        layers.LayerNormalization(epsilon=1e-12),
        layers.GroupNormalization(1, epsilon=1e-12),
    ):
        with tf_normops.for_device(device):
            y = tf.function(layer, jit_compile=jit_compile)(tf.fill((2, 768), 10.1))
        assert not y.numpy().any()


def test_the_scale_of_rms_lies_along_its_axis(form):
    layer = layers.RMSNormalization(axis=1)
    layer.build((1, 2, 2))
    layer.scale.assign([1, 2])
    np.testing.assert_allclose(layer(tf.ones((1, 2, 2))), [[[1, 1], [2, 2]]], 1e-5)


def test_the_scale_of_rms_follows_axes_of_both_signs():
    layer = layers.RMSNormalization(axis=[-1, 1])
    layer.build(X.shape)
    layer.scale.assign(np.arange(12).reshape(4, 3))
    np.testing.assert_allclose(layer(np.ones_like(X))[0], np.arange(12).reshape(4, 3).T, 1e-5)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (layers.RMSNormalization, [0.8485, 1.1314]),
        (layers.LayerNormalization, [-1, 1]),
        (lambda **options: layers.GroupNormalization(1, **options), [-1, 1]),
    ],
)
def test_mixed_precision_rounds_only_the_result(make, expected, form):
    layer = make(dtype="mixed_float16")
    y = layer(np.float32([[6e4, 8e4]]))
    assert y.dtype == tf.float16
    np.testing.assert_allclose(y[0], expected, 1e-3)
    # In float16 this scale would be inf.
    layer.weights[0].assign([1e5, 1e5])
    layer.epsilon = 1e12
    assert np.isfinite(layer(np.float16([[1, 2]]))).all()


@pytest.mark.parametrize(
    "layer",
    [layers.RMSNormalization, lambda: layers.LayerNormalization(beta_initializer="ones")],
)
def test_a_mask_is_passed_on(layer):
    steps = [keras.layers.Masking(), layer(), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((2, 1)), *steps])
    np.testing.assert_allclose(model(np.float32([[[5], [0]]])), [[1]], 1e-5)
    assert model.layers[1].supports_masking


def test_pixels_are_cast_to_floats():
    np.testing.assert_allclose(layers.LayerNormalization()(np.uint8([[0, 200]])), [[-1, 1]], 1e-5)


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling")
def test_rms_scaling_is_left_to_keras():
    ours, theirs = (m.LayerNormalization(rms_scaling=True)(X) for m in (layers, keras.layers))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.LayerNormalization(axis=3), "LayerNormalization: axis is 3"),
        (lambda: layers.RMSNormalization(axis=1), "axis 1 of input shape .* is unknown"),
        (lambda: layers.RMSNormalization(epsilon=-1.0), "epsilon is -1.0"),
        (lambda: layers.GroupNormalization(3), "groups is 3, but must divide the 4 channels"),
        (lambda: layers.GroupNormalization(1, axis=0), "holds the samples"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()(keras.Input((None, 4)))
