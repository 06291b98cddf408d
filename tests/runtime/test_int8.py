"""Exports that LiteRT has quantised, with zero vectors among the calibration samples."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import ROOT
from reference import normal

import tf_normops
from tf_normops import layers

pytestmark = pytest.mark.dev

X, Y = np.float32(normal((2, 30, 1, 16), "float32"))
X[0] = X[1] = Y[0] = 0
Y[2] = X[2]


def unit(x):
    return tf.math.l2_normalize(x, -1)


def squares(x, y):
    return tf.reduce_sum(tf.square(x - y), 1, keepdims=True)


# Ours, and the line that a user would write.
CASES = {
    "SSD": (lambda x, _: tf_normops.cross_channel_norm(x, 20.0), lambda x, _: unit(x) * 20),
    "max_norm": (
        lambda x, _: tf_normops.l2_normalize(x, epsilon_mode="max_norm"),
        lambda x, _: unit(x),
    ),
    "a large epsilon": (
        lambda x, _: tf_normops.l2_normalize(x, -1, 1e-4, epsilon_mode="add_squared"),
        lambda x, _: unit(x),
    ),
    "cosine": (tf_normops.cosine_similarity, lambda x, y: tf.reduce_sum(unit(x) * unit(y), -1)),
    "distance": (tf_normops.l2_distance, lambda x, y: tf.sqrt(squares(x, y))),
    "square": (tf_normops.squared_l2_distance, squares),
}


for ours, layer in [
    (tf_normops.layer_norm, keras.layers.LayerNormalization(center=False, scale=False)),
    (tf_normops.rms_norm, keras.layers.RMSNormalization()),
    (
        lambda x: tf_normops.group_norm(x, 2),
        keras.layers.GroupNormalization(2, center=False, scale=False),
    ),
]:
    layer.build((1, 16))
    CASES[type(layer).__name__] = (lambda x, _, f=ours: f(x), lambda x, _, f=layer: f(x))


def in_int8(model):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(**model).get_signature_runner()
    names = sorted(runner.get_input_details())
    return [runner(**dict(zip(names, pair, strict=False))) for pair in zip(X, Y, strict=True)]


def test_each_is_about_as_accurate_as_its_plain_line():
    def everything(x, y):
        return {f"{name} {i}": f(x, y) for name, both in CASES.items() for i, f in enumerate(both)}

    module = tf.Module()
    with tf_normops.portable():
        module.run = tf.function(everything, autograph=False).get_concrete_function(X[0], Y[0])
        module.captured = module.run.variables
        converter = tf.lite.TFLiteConverter.from_concrete_functions([module.run], module)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            {"x": x, "y": y} for x, y in zip(X, Y, strict=True)
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        results = in_int8({"model_content": converter.convert()})
    for name, (ours, _) in CASES.items():
        truth = np.array([ours(x, y) for x, y in zip(X, Y, strict=True)])
        own, plain = (np.abs([r[f"{name} {i}"] for r in results] - truth).max() for i in range(2))
        if name.endswith("Normalization"):  # as good as Keras's layer
            assert 0 < own <= 1.1 * plain, name
        else:
            assert 0 < own <= 1.5 * plain and own < 0.05 * np.abs(truth).max(), name


QUANTIZED = {
    "optimizations": [tf.lite.Optimize.DEFAULT],
    "representative_dataset": lambda: ([x] for x in X),
}


def test_the_deployment_page_takes_a_mixed_precision_model_to_int8(tmp_path, monkeypatch):
    def build_model():
        stack = [layers.CrossChannelNormalization(), layers.ClassCenters(5)]
        return keras.Sequential([keras.Input((16,)), *stack])

    keras.mixed_precision.set_global_policy("mixed_float16")
    names = {"keras": keras, "tf": tf, "tf_normops": tf_normops, "x": X[:, 0]}
    names |= {"build_model": build_model, "model": build_model()}
    expected = names["model"](X[:, 0])
    page = (ROOT / "docs/deployment.md").read_text()
    quantize, rebuild = re.findall(r"```py\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    exec(f"{rebuild}model = for_export\n{quantize}", names)
    found = [next(iter(result.values()))[0] for result in in_int8({"model_path": "model.tflite"})]
    np.testing.assert_allclose(found, expected, 0, 0.03)


@pytest.mark.parametrize(("shape", "axis"), [((8, 2, 1), 1), ((2, 2, 2, 2), (1, 3, 4))])
def test_vectors_along_other_axes_may_be_zero_too(tmp_path, shape, axis):
    stack = [keras.layers.Reshape(shape), layers.L2Normalization(axis), keras.layers.Flatten()]
    model, path = keras.Sequential([keras.Input((16,)), *stack]), str(tmp_path / "model.tflite")
    expected = model(X[:, 0])
    model.export(path, "litert", verbose=False, **QUANTIZED)
    found = [next(iter(result.values()))[0] for result in in_int8({"model_path": path})]
    np.testing.assert_allclose(found, expected, 0, 0.03)


def test_an_index_fails_at_conversion(tmp_path):
    index, queries = layers.NearestNeighbors(3), keras.Input((16,))
    index.add(Y[:, 0])
    model = keras.Model(queries, index(queries)[1])
    model(X[0])
    with tf_normops.portable():
        with pytest.raises(ValueError, match="cannot run in int8"):
            model.export(str(tmp_path / "model.tflite"), "litert", verbose=False, **QUANTIZED)
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        vars(converter).update(QUANTIZED)
        with pytest.raises(ValueError, match="cannot run in int8"):
            converter.convert()
