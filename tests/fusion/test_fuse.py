"""Which layers fuse takes, and that their results stay."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops
from reference import normal

import tf_normops
from tf_normops import fuse
from tf_normops._fusion import batch_normalization, kinds, trial

KERNELS = tf_normops.build_info()["kernels"]
ALL_KINDS = {
    f"Normops>{name}" for name in ("LayerNorm", "RmsNorm", "GroupNorm", "BatchNorm", "L2Normalize")
}
X, Y = np.float32(normal((2, 8, 5, 4), "float32"))


class Block(keras.Layer):
    """Like keras-hub's layers, it makes its parts in `build` and keeps them private."""

    def build(self, shape):
        self._parts = {"norm": keras.layers.LayerNormalization(epsilon=1e-5)}
        self._parts["norm"].build(shape)

    def call(self, x):
        return x + self._parts["norm"](inputs=x)


def stock_model(*more_layers):
    """It has five normalisations, of which one is used twice and one is in a nested model."""
    keras.utils.set_random_seed(0)
    shared = keras.layers.LayerNormalization([1, 2])
    nested = keras.Sequential([keras.layers.Dense(4), keras.layers.GroupNormalization(2)])
    activated = keras.layers.BatchNormalization(), keras.layers.Activation("silu")
    y = x = keras.Input((5, 4))
    for layer in (
        shared,
        nested,
        keras.layers.RMSNormalization(),
        shared,
        *activated,
        *more_layers,
    ):
        y = layer(y)
    model = keras.Model(x, keras.layers.UnitNormalization()(y))
    for weight in model.weights:
        weight.assign(weight + normal(weight.shape, "float32") / 4)
    return model


def ops_of(model, x=X):
    return custom_ops(tf.function(model).get_concrete_function(x))


@pytest.mark.full
@pytest.mark.parametrize("jit_compile", [False, True])
def test_training_goes_on_as_it_would_have(jit_compile):
    plain, fused = stock_model(Block()), stock_model(Block())
    for model in (plain, fused):
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", jit_compile=jit_compile)
        model.fit(X, Y, batch_size=5, shuffle=False, verbose=0)
    assert (fuse(fused), fuse(fused)) == (6, 0)
    for model in (plain, fused):
        model.fit(X, Y, batch_size=5, epochs=2, shuffle=False, verbose=0)
    for found, expected in zip(fused.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert ops_of(fused) == (ALL_KINDS if KERNELS else set())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["Layer", "RMS", "Group", "Batch", "Unit"])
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


class ScalarScale(keras.layers.RMSNormalization):
    def build(self, shape):
        self.axis, self.scale = [-1], self.add_weight((), "ones")


class ScaleOfEachHead(keras.layers.RMSNormalization):
    def build(self, shape):
        self.axis, self.scale = [-1], self.add_weight(shape[-2:], "ones")


def without_its_center():
    layer = keras.layers.GroupNormalization(2)
    layer.build(X.shape)
    layer.center = False
    return layer


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling", "ignore:fuse. no layer")
@pytest.mark.parametrize(
    ("make", "count"),
    [
        (OwnCall, 0),
        (lambda: OwnHelper(2), 0),
        (lambda: keras.layers.LayerNormalization(rms_scaling=True), 0),
        (lambda: keras.layers.RMSNormalization(axis=1), 0),
        (tf_normops.layers.LayerNormalization, 0),
        (lambda: keras.layers.RMSNormalization(epsilon=None), 0),
        (ScalarScale, 0),
        (ScaleOfEachHead, 0),
        (without_its_center, 0),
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


def check_same(fused, plain, x):
    """With the same random weights."""
    for own, other in zip(fused.weights, plain.weights, strict=True):
        for weight in (own, other):
            weight.assign(normal(own.shape, "float32"))
    found, expected = fused(x), plain(x)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("make", [ScalarScale, lambda: keras.layers.RMSNormalization(axis=1)])
def test_a_layer_that_fails_its_trial_at_its_first_call_stays_as_it_is(make):
    fused, plain, x = make(), make(), X[:, :4]
    assert fuse(fused) == 1
    fused(x), plain(x)
    check_same(fused, plain, x)
    assert not ops_of(fused, x)
    with pytest.warns(match="1 left, since"):
        assert fuse(fused) == 0


@pytest.mark.parametrize(
    ("make", "built_on", "called_on"),
    [
        (keras.layers.RMSNormalization, (None, 1), (8, 4)),
        (keras.layers.RMSNormalization, (None, 4), (8, 1)),
        (lambda: keras.layers.RMSNormalization(axis=1), (None, 4), (8, 4, 4)),
    ],
)
def test_a_later_call_that_ours_cannot_take_is_that_of_keras(make, built_on, called_on):
    fused, plain = make(), make()
    fused.build(built_on), plain.build(built_on)
    assert fuse(fused) == 1
    check_same(fused, plain, np.float32(normal(called_on, "float32")))
    assert bool(ops_of(fused, np.ones((2, built_on[1]), np.float32))) == KERNELS


def test_an_option_that_is_changed_after_fusing():
    fused, plain = (keras.layers.GroupNormalization(2) for _ in range(2))
    fuse(fused)
    fused(X), plain(X)
    fused.center = plain.center = False
    check_same(fused, plain, X)


def test_a_float32_layer_rounds_nothing_to_the_16_bits_of_its_input():
    layer, x = keras.layers.LayerNormalization(), tf.cast(X, tf.bfloat16)
    expected = layer(tf.cast(x, tf.float32))
    assert fuse(layer) == 1
    np.testing.assert_allclose(layer(x), expected, 0, 1e-5, strict=True)


def test_the_trial_changes_nothing_and_alike_layers_share_one(monkeypatch):
    model = keras.Sequential([keras.Input((4,))])
    for epsilon in (1e-3, 1e-5) * 3:
        model.add(keras.layers.LayerNormalization(epsilon=epsilon))
    trials = []
    tried = trial._tried
    monkeypatch.setattr(trial, "_tried", lambda *given: trials.append(given) or tried(*given))

    def draws_after(work):
        keras.utils.clear_session()  # which Keras 3.10 needs to seed its own generator again
        keras.utils.set_random_seed(1)
        work()
        return [random.random(), np.random.rand(), tf.random.uniform([]), keras.random.uniform([])]

    weights = model.get_weights()
    assert draws_after(lambda: fuse(model)) == draws_after(lambda: None)
    assert len(trials) == 2
    np.testing.assert_equal(model.get_weights(), weights)
    model(X[0]), model.predict(X[1, :2], verbose=0)
    assert len(trials) == 2


def test_the_trial_compares_the_moving_statistics_too(monkeypatch):
    def forgetful(layer, x, training=False):
        if training:
            return tf_normops.batch_norm(x, layer.gamma, layer.beta)
        return batch_normalization.run(layer, x)

    row = kinds.Kind(lambda _: True, (forgetful,), lambda *_: None)
    monkeypatch.setattr("tf_normops._fusion.fuse.KINDS", [row])
    layer = keras.layers.BatchNormalization(momentum=0)
    layer.build(X.shape)
    assert fuse(layer) == 1
    layer(X, training=True)
    np.testing.assert_allclose(layer.moving_mean, X.mean((0, 1)), 1e-5)


def test_only_a_keras_layer_is_taken():
    with pytest.raises(TypeError, match=r"fuse: model is a .*Module, but must be a Keras 3 model"):
        fuse(tf.Module())
