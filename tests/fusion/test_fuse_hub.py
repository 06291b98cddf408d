"""Classes that compute as keras-hub's RMS norms do. A benchmark has the real ones."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import with_gradients
from keras import ops
from reference import normal
from test_fuse import KERNELS, X, ops_of

from tf_normops import fuse


def unit(x, epsilon):
    return x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + epsilon)


def wide_unit(layer, x):
    return unit(ops.cast(x, "float32"), layer.epsilon)


def to_compute_dtype(layer, x):
    return ops.cast(wide_unit(layer, x) * layer.gain, layer.compute_dtype)


def one_plus_scale(layer, x):
    return ops.cast(wide_unit(layer, x) * (1 + ops.cast(layer.gain, "float32")), x.dtype)


def without_a_cast(layer, x):
    return layer.gain * unit(x, layer.epsilon)


def left_in_float32(layer, x):
    return wide_unit(layer, x) * layer.gain


def hub_class(formula, module="keras_hub.src.models.some.norm"):
    class SomeNorm(keras.Layer):
        __module__ = module

        def __init__(self, **options):
            super().__init__(**options)
            self.epsilon = 1e-6

        def build(self, shape):
            self.gain = self.add_weight(shape[-1:], keras.initializers.RandomNormal(seed=0))

        def call(self, x, gate=None):
            y = formula(self, x)
            return y if gate is None else y * gate

    return SomeNorm


def built(cls, **options):
    layer = cls(**options)
    layer.build((None, None, 4))
    return layer


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16", "bfloat16"])
@pytest.mark.parametrize(
    "formula", [to_compute_dtype, one_plus_scale, without_a_cast, left_in_float32]
)
def test_each_formula_keeps_its_values_its_gradients_and_its_casts(formula, policy):
    layer = built(hub_class(formula), dtype=policy)

    def results():
        with tf.GradientTape() as tape:
            y = layer(X)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
        dx = with_gradients(layer, [tf.constant(X)], [tf.cast(X[::-1], y.dtype)])[1]
        return y.numpy(), dx, tape.gradient(loss, layer.gain).numpy()

    expected = results()
    assert fuse(layer) == 1 and "keras_hub" not in sys.modules
    assert bool(ops_of(layer)) == KERNELS
    for found, wanted in zip(results(), expected, strict=True):
        assert found.dtype == wanted.dtype
        tolerance = (1e-6 if policy == "float32" else 0.03) * np.abs(np.float32(wanted)).max()
        np.testing.assert_allclose(np.float32(found), np.float32(wanted), 0, tolerance)


@pytest.mark.parametrize(
    "formula",
    [
        lambda layer, x: unit(x - ops.mean(x, -1, keepdims=True), layer.epsilon) * layer.gain,
        lambda layer, x: unit(x, 1e-5) * layer.gain,
        lambda layer, x: x / (ops.norm(x, axis=-1, keepdims=True) / 2 + layer.epsilon) * layer.gain,
        lambda layer, x: unit(x, layer.epsilon) * ops.exp(layer.gain),
    ],
    ids=["centred", "another epsilon", "epsilon outside the root", "another scale"],
)
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_another_formula_is_left(formula, policy):
    with pytest.warns(match="its result differs from ours"):
        assert fuse(built(hub_class(formula), dtype=policy)) == 0


def test_a_call_with_a_gate_stays_its_own():
    layer, gate = built(hub_class(to_compute_dtype)), np.float32(normal(X.shape, "float32", 3))
    expected = layer(X, gate=gate)
    assert fuse(layer) == 1
    np.testing.assert_array_equal(layer(X, gate=gate), expected)
    np.testing.assert_array_equal(layer(X, tf.constant(gate)), expected)
    assert bool(ops_of(lambda x: layer(x, gate=None))) == KERNELS


def test_one_that_is_not_built_yet():
    layer = hub_class(one_plus_scale)()
    assert fuse(layer) == 1
    np.testing.assert_allclose(layer(X), one_plus_scale(layer, tf.constant(X)), 1e-5)
    assert bool(ops_of(layer)) == KERNELS


def test_only_a_call_from_keras_hub_is_taken():
    class OwnDefaults(hub_class(to_compute_dtype)):
        pass

    class OwnCall(OwnDefaults):
        def call(self, x):
            return super().call(x)

    assert fuse(built(OwnDefaults)) == 1
    for cls in (OwnCall, hub_class(to_compute_dtype, "keras_hubris")):
        with pytest.warns(match="no layer of the model is fused"):
            assert fuse(built(cls)) == 0
