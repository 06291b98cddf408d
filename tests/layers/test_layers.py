"""The Keras layers: in every kind of model, under mixed precision, saved and loaded."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import normal
from processes import run_forked

import tf_normops
from tf_normops.layers import (
    CosineSimilarity,
    CrossChannelNormalization,
    L2Distance,
    L2Normalization,
    SquaredL2Distance,
)

X = normal((16, 6), "float32").astype(np.float32)
TARGET = np.full((16, 1), 0.5, np.float32)


def trunk():
    return [keras.layers.Dense(8), CrossChannelNormalization(), keras.layers.Dense(4)]


def sequential():
    return keras.Sequential([keras.Input((6,)), *trunk(), L2Normalization(), keras.layers.Dense(1)])


def functional():
    x = keras.Input((6,))
    left, right = (L2Normalization()(keras.Sequential(trunk())(x)) for _ in range(2))
    return keras.Model(x, SquaredL2Distance()([left, right]))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.trunk = keras.Sequential([*trunk(), L2Normalization()])
        self.distance = SquaredL2Distance()

    def call(self, x):
        return self.distance([self.trunk(x), self.trunk(x[:1] + 1)])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("make_model", [slow(sequential), functional, Subclassed])
def test_trains(make_model, policy):
    keras.mixed_precision.set_global_policy(policy)
    model = make_model()
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(X, TARGET, batch_size=4, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    scales = [weight for weight in model.weights if weight.name == "scale"]
    assert scales
    for scale in scales:
        assert scale.dtype == ("float64" if policy == "float64" else "float32")
        assert (scale.numpy() != 20).any()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_dtypes(policy):
    half = policy.removeprefix("mixed_")
    for layer in (L2Normalization(dtype=policy), CrossChannelNormalization(dtype=policy)):
        assert layer(X).dtype == layer(keras.Input((6,))).dtype == half
    distance = SquaredL2Distance(dtype=policy)
    assert distance([keras.Input((1,), dtype=half)] * 2).dtype == "float32"
    # The first would overflow float16; the others would round to 0 in either 16-bit type.
    assert distance([tf.constant([[384]], half), tf.zeros((1, 1), half)]) == 384.0**2
    assert distance([tf.constant([[4097.0]]), tf.constant([[4096.0]])]) == 1
    assert distance([tf.constant([[4097.0]]), tf.constant([[4096]], half)]) == 1


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_distance_and_cosine_do_not_pass_through_16_bits(policy):
    x, y = (tf.constant(row, policy.removeprefix("mixed_")) for row in ([[1, 1]], [[0, 2]]))
    for layer, expected in [(L2Distance, 2**0.5), (CosineSimilarity, 0.5**0.5)]:
        assert layer(dtype=policy)([keras.Input((2,))] * 2).dtype == "float32"
        np.testing.assert_allclose(np.ravel(layer(dtype=policy)([x, y])), [expected], 1e-6)


def test_cosine_masks_the_vectors_that_either_input_masks():
    inputs = [keras.Input((None, 2)), keras.Input((1, 2))]
    cosines = CosineSimilarity()([keras.layers.Masking()(inputs[0]), inputs[1]])
    assert cosines.shape == (None, None)
    result = keras.Model(inputs, cosines)([np.float32([[[3, 4], [0, 0]]]), np.float32([[[1, 0]]])])
    np.testing.assert_allclose(result, [[0.6, 0]], 1e-6)
    np.testing.assert_array_equal(result._keras_mask, [[True, False]])


def test_layers_compute_their_functions():
    x = tf.reshape(X, (4, 4, 6))
    np.testing.assert_array_equal(
        L2Normalization([0, 2], 30.0, "max_norm")(x),
        tf_normops.l2_normalize(x, [0, 2], 30.0, epsilon_mode="max_norm"),
    )
    np.testing.assert_array_equal(
        CrossChannelNormalization(1, 7.0, "max_squared", scale_initializer=3)(x),
        tf_normops.cross_channel_norm(x, 3.0, 1, 7.0, epsilon_mode="max_squared"),
    )
    np.testing.assert_array_equal(
        SquaredL2Distance()([x, x[:1]]), tf_normops.squared_l2_distance(x, x[:1])
    )


def test_scale_options():
    layer = CrossChannelNormalization(
        channel_shared=True,
        scale_initializer="ones",
        scale_regularizer="l2",
        scale_constraint="non_neg",
    )
    layer(keras.Input((None,)))
    assert [(weight.name, tuple(weight.shape)) for weight in layer.weights] == [("scale", ())]
    np.testing.assert_allclose(layer.losses, [0.01], 1e-6)
    assert isinstance(layer.scale.constraint, keras.constraints.NonNeg)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: L2Normalization(np.array([-1, 0]), np.float32(0.5), "max_norm"),
        lambda: L2Normalization(None),
        lambda: CrossChannelNormalization(0, 1e-10, "max_squared", True, 3, "l1", "non_neg"),
    ],
)
def test_config_round_trip(make_layer):
    layer = make_layer()
    config = json.dumps(layer.get_config())
    copy = type(layer).from_config(json.loads(config))
    np.testing.assert_array_equal(copy(X), layer(X))
    assert json.dumps(copy.get_config()) == json.dumps(layer.get_config()) == config


def test_masks_reach_later_layers():
    model = keras.Sequential(
        [
            keras.layers.Embedding(5, 3, mask_zero=True),
            L2Normalization(),
            CrossChannelNormalization(),
            keras.layers.GlobalAveragePooling1D(),
        ]
    )
    np.testing.assert_allclose(model(np.array([[1, 2, 0, 0]])), model(np.array([[1, 2]])), 1e-6)


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_distance_masks_the_rows_that_either_input_masks(shape):
    x = np.reshape([[1, 1], [0, 0], [1, 1]], (3, *shape)).astype(np.float32)
    y = np.reshape([[0, 0], [1, 1], [2, 2]], (3, *shape)).astype(np.float32)
    inputs = [keras.Input(shape), keras.Input(shape)]
    masking = keras.layers.Masking()
    model = keras.Model(inputs, SquaredL2Distance()([masking(item) for item in inputs]))
    np.testing.assert_array_equal(model([x, y])._keras_mask, [False, False, True])
    broadcast = SquaredL2Distance()([masking(x[:1]), tf.constant(y)])
    np.testing.assert_array_equal(broadcast._keras_mask, [True, True, True])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L2Normalization(epsilon=-1), "L2Normalization: epsilon is -1"),
        (lambda: L2Normalization(epsilon_mode="max"), "epsilon_mode is 'max'"),
        (lambda: L2Normalization(2)(keras.Input((3,))), "axis is 2"),
        (lambda: CrossChannelNormalization(-3)(keras.Input((3,))), "axis is -3"),
        (lambda: CrossChannelNormalization()(keras.Input((None,))), "must be known"),
        (lambda: SquaredL2Distance()(keras.Input((3,))), "a list of two tensors"),
        (lambda: SquaredL2Distance()([X, X, X]), "a list of two tensors"),
        (lambda: SquaredL2Distance()([keras.Input((3,)), keras.Input((4,))]), "equally many"),
    ],
)
def test_bad_use(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_loads_in_a_new_process(tmp_path, policy):
    keras.mixed_precision.set_global_policy(policy)
    model = functional()
    model.compile("adam", "mse")
    model.fit(X, TARGET, verbose=0)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    np.savez(tmp_path / "data.npz", x=X, y=model(X))
    run_forked(
        """
        import os, sys
        import keras, numpy as np, tensorflow as tf
        import tf_normops

        os.chdir(sys.argv[1])
        data = np.load("data.npz")
        np.testing.assert_array_equal(keras.saving.load_model("model.keras")(data["x"]), data["y"])
        exported = tf.saved_model.load("exported")
        served = exported.serve(data["x"])
        np.testing.assert_allclose(served, data["y"], rtol=float(sys.argv[2]))
        """,
        tmp_path,
        1e-5 if policy == "float32" else 1e-2,
    )


def test_a_saved_model_trains_further(tmp_path):
    model = functional()
    module = tf.Module()
    module.weights = [weight.value for weight in model.trainable_weights]
    module.call = tf.function(model, input_signature=[tf.TensorSpec((None, 6))])
    tf.saved_model.save(module, tmp_path)

    loaded = tf.saved_model.load(tmp_path)
    losses = []
    for _ in range(20):
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean(loaded.call(X)))
        for weight, gradient in zip(
            loaded.weights, tape.gradient(losses[-1], loaded.weights), strict=True
        ):
            weight.assign_sub(0.2 * gradient)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize(
    "layer",
    [L2Normalization, CrossChannelNormalization, L2Distance, SquaredL2Distance, CosineSimilarity],
)
def test_layers_cast_integers(layer, policy):
    pixels = np.uint8([[30, 40], [200, 0]])
    inputs = pixels if "Norm" in layer.__name__ else [pixels, pixels[::-1]]
    symbols = keras.tree.map_structure(lambda _: keras.Input((2,), dtype="uint8"), inputs)
    model = keras.Model(symbols, layer(dtype=policy)(symbols))
    expected = layer(dtype=policy)(keras.tree.map_structure(np.float32, inputs))
    assert model.output.dtype == expected.dtype
    np.testing.assert_array_equal(model.predict(inputs, verbose=0), expected)


@keras.saving.register_keras_serializable("tests")
def distances_to_two(x):
    return tf_normops.pairwise_distance(x, tf.eye(2, 3))


@pytest.mark.parametrize("function", [distances_to_two, tf_normops.pairwise_distance])
def test_the_lambda_that_an_error_advises_saves_and_reloads(function, tmp_path):
    x = keras.Input((4, 3))
    with pytest.raises(TypeError, match=r"register_keras_serializable.*Lambda"):
        function(x)
    model, data = keras.Model(x, keras.layers.Lambda(function)(x)), normal((2, 4, 3), "float32")
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(data), model(data)
    )
