"""ONNX and LiteRT, without `portable()`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops, model_of_every_layer
from reference import normal

import tf_normops
from tf_normops import layers

pytestmark = pytest.mark.dev

ROUNDING = {
    "int8": {"optimizations": [tf.lite.Optimize.DEFAULT]},
    "float16": {
        "optimizations": [tf.lite.Optimize.DEFAULT],
        "target_spec": tf.lite.TargetSpec(supported_types=[tf.float16]),
    },
}
KEYS, QUERIES = np.split(np.float32(normal((320, 32), "float32")), [300])


def in_onnx_runtime(content, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(content)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def in_litert(content, *inputs):
    """The outputs, in the order of their names."""
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner()
    outputs = runner(**dict(zip(sorted(runner.get_input_details()), inputs, strict=True)))
    return [outputs[name] for name in sorted(outputs)]


def converted(converter, **options):
    vars(converter).update(options)
    return converter.convert()


def from_saved_model(model, folder, **options):
    with tf_normops.portable():
        model.export(folder, verbose=False)
    return converted(tf.lite.TFLiteConverter.from_saved_model(str(folder)), **options)


def by_keras(model, x, folder, kind):
    path = folder / f"model.{kind}"
    model.export(str(path), {"tflite": "litert"}.get(kind, kind), verbose=False)
    if kind == "onnx":
        return in_onnx_runtime(path.read_bytes(), x)
    return in_litert(path.read_bytes(), x)[0]


@pytest.mark.parametrize("kind", ["onnx", "tflite", "from_keras_model"])
def test_an_export_is_portable_by_itself(kind, tmp_path):
    x = np.float32(normal((8, 4, 3), "float32"))
    stack = [keras.layers.LayerNormalization(), model_of_every_layer()]
    model = keras.Sequential([keras.Input((4, 3)), *stack])
    assert tf_normops.fuse(model) == 1
    expected = model.predict(x, verbose=0)
    if kind == "from_keras_model":
        (found,) = in_litert(tf.lite.TFLiteConverter.from_keras_model(model).convert(), x)
    else:
        found = by_keras(model, x, tmp_path, kind)
    np.testing.assert_allclose(found, expected, 1e-4)


@pytest.mark.parametrize("is_used_before", [False, True])
def test_a_function_keeps_its_own_trace_apart_from_an_exporters(is_used_before):
    import tf2onnx

    signature = [tf.TensorSpec([1, 2])]
    function = tf.function(lambda x: tf_normops.l2_normalize(x), signature)
    x = np.float32([[3, 4]])
    if is_used_before:
        function(x)
    model, _ = tf2onnx.convert.from_function(function, signature)
    np.testing.assert_allclose(in_onnx_runtime(model.SerializeToString(), x), x / 5, 1e-6)
    assert custom_ops(function.get_concrete_function())
    np.testing.assert_allclose(function(x * 1e19), x / 5, 1e-6)  # beyond an export's range


@pytest.mark.parametrize("kind", ["onnx", "tflite", "float16", "SavedModel"])
def test_a_constant_vector_stays_0_and_an_outlier_spoils_nothing(kind, tmp_path):
    images = keras.Input((None, 12, 8))
    rows = keras.layers.Reshape((768,))(images)
    outputs = [
        layers.LayerNormalization(epsilon=1e-12)(rows),
        layers.GroupNormalization(2, epsilon=1e-12)(rows),
        keras.layers.Reshape((768,))(layers.GroupNormalization(2, epsilon=1e-12)(images)),
    ]
    model = keras.Model(images, keras.ops.stack(outputs, 1))
    x = np.full((2, 8, 12, 8), 10.1, np.float32)
    x[1] = normal(x.shape[1:], "float32")
    x[1, 0, 0] = 1e4
    expected = model(x)
    if kind == "float16":
        (found,) = in_litert(from_saved_model(model, tmp_path, **ROUNDING[kind]), x)
    elif kind == "SavedModel":
        with tf_normops.portable():
            model.export(tmp_path, verbose=False)
        loaded = tf.saved_model.load(tmp_path)
        found = loaded.serve(x)
    else:
        found = by_keras(model, x, tmp_path, kind)
    np.testing.assert_array_equal(found[0], 0)
    np.testing.assert_allclose(found[1], expected[1], 1e-5, 1e-5)


def retriever():
    index, queries = layers.NearestNeighbors(3), keras.Input((32,))
    index.add(KEYS)
    return keras.Model(queries, index(queries)[1])


@pytest.mark.parametrize("options", ROUNDING.values(), ids=ROUNDING)
def test_an_index_refuses_to_have_its_keys_rounded(options, tmp_path):
    model = retriever()
    with pytest.raises(ValueError, match="would round the keys"):
        model.export(str(tmp_path / "model.tflite"), "litert", verbose=False, **options)
    with pytest.raises(ValueError, match="would round the keys"):
        converted(tf.lite.TFLiteConverter.from_keras_model(model), **options)


def test_a_search_notices_that_its_keys_were_rounded(tmp_path):
    model = retriever()
    (found,) = in_litert(from_saved_model(model, tmp_path), QUERIES)
    np.testing.assert_array_equal(found, model(QUERIES))
    for options in ROUNDING.values():
        content = converted(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)), **options)
        np.testing.assert_array_equal(in_litert(content, QUERIES)[0], np.full((20, 3), -1))


def test_a_frozen_search_converts_with_any_number_of_queries():
    model = retriever()
    with tf_normops.portable():
        search = tf.function(lambda queries: model(queries))
        concrete = search.get_concrete_function(tf.TensorSpec([None, 32]))

    def found(**options):
        from ai_edge_litert.interpreter import Interpreter

        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
        # Without the model, the converter freezes the graph, and writes no signature.
        interpreter = Interpreter(model_content=converted(converter, **options))
        (given,), (ids,) = interpreter.get_input_details(), interpreter.get_output_details()
        interpreter.resize_tensor_input(given["index"], QUERIES.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(given["index"], QUERIES)
        interpreter.invoke()
        return interpreter.get_tensor(ids["index"])

    np.testing.assert_array_equal(found(), model(QUERIES))
    np.testing.assert_array_equal(found(**ROUNDING["int8"]), np.full((20, 3), -1))


def test_the_function_refuses_to_be_calibrated(tmp_path):
    layer = keras.layers.Lambda(lambda x: tf_normops.nearest_neighbors(x, KEYS, 3)[1], (3,))
    model = keras.Sequential([keras.Input((32,)), layer])
    options = ROUNDING["int8"] | {"representative_dataset": lambda: [[QUERIES]]}
    with pytest.raises(ValueError, match="cannot run in int8"):
        model.export(str(tmp_path / "model.tflite"), "litert", verbose=False, **options)
    with pytest.raises(ValueError, match="cannot run in int8"):
        converted(tf.lite.TFLiteConverter.from_keras_model(model), **options)


def test_the_function_notices_too_but_keys_that_are_an_input_stay_exact(tmp_path):
    def search(queries, keys):
        return [tf_normops.nearest_neighbors(queries, some, 3)[1] for some in (KEYS, keys)]

    inputs = [keras.Input((32,), name="a"), keras.Input((32,), name="b")]
    layer = keras.layers.Lambda(lambda both: tf.stack(search(*both), 1), (2, 3))
    content = from_saved_model(keras.Model(inputs, layer(inputs)), tmp_path, **ROUNDING["int8"])
    (found,) = in_litert(content, QUERIES, KEYS)
    np.testing.assert_array_equal(found[:, 0], -1)
    np.testing.assert_array_equal(found[:, 1], search(QUERIES, KEYS)[1])


def test_litert_gives_distances_for_a_k_that_is_a_tensor():
    index = retriever().layers[-1]
    specs = [tf.TensorSpec([None, 32], name="a"), tf.TensorSpec([], tf.int32, name="b")]
    with tf_normops.portable():
        search = tf.function(lambda queries, k: index(queries, k=k)).get_concrete_function(*specs)
    content = tf.lite.TFLiteConverter.from_concrete_functions([search], index).convert()
    for k in (1, 5):
        distances, ids = in_litert(content, QUERIES, np.array(k, np.int32))
        np.testing.assert_allclose(distances, index(QUERIES, k=k)[0], 1e-5)
        np.testing.assert_array_equal(ids, index(QUERIES, k=k)[1])
