"""The stock-op forms: what they compute, when they are used, and what can be exported."""

import re
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from harness import check_cross_channel, check_l2, with_gradients
from op_table import custom_ops, every_op, model_of_every_layer
from processes import ROOT, run_forked
from reference import DTYPES, MODES, normal, with_outliers

import tf_normops
from tf_normops._runtime.library import ops


@every_op
@pytest.mark.parametrize("known_rank", [slow(True), False])
def test_same_values_and_gradients_from_stock_ops(op, known_rank):
    inputs = op.inputs()
    upstream = [op.function(*inputs) + 1]
    specs = [tf.TensorSpec(item.shape if known_rank else None, item.dtype) for item in inputs]
    function = tf.function(lambda *inputs: op.function(*inputs), specs)
    expected = with_gradients(function, inputs, upstream)
    with tf_normops.portable():
        assert not custom_ops(function.get_concrete_function())
        results = with_gradients(function, inputs, upstream)
    assert custom_ops(function.get_concrete_function())
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, value, 1e-10, 1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
def test_stock_forms_keep_range_and_the_zero_vector(dtype, mode, epsilon):
    x = with_outliers(normal((7, 5, 2), dtype), dtype)
    with tf_normops.portable():
        check_l2(x, dtype, 1, epsilon, mode)
        check_cross_channel(x, dtype, 1, epsilon, mode)


@every_op
def test_eager_calls_use_stock_ops_too(op, monkeypatch):
    for name in [name for name in vars(ops) if name.startswith("normops_")]:
        monkeypatch.delattr(ops, name)
    with tf_normops.portable():
        assert np.isfinite(op.function(*op.inputs())).all()


def test_identical_keys_tie_under_the_cosine():
    keys = np.tile(normal((1, 128), "float32"), (1500, 1)).astype(np.float32)
    queries = normal((3, 128), "float32", 1).astype(np.float32)
    with tf_normops.portable():
        indices = tf_normops.nearest_neighbors(queries, keys, 10, "cosine")[1]
    np.testing.assert_array_equal(indices, [range(10)] * 3)


def test_one_function_of_tensorflow_and_one_method_are_all_that_is_replaced():
    run_forked(
        """
        import sys
        import keras, tensorflow as tf

        def callables():
            modules = [m for name, m in sys.modules.items() if name.startswith("tensorflow.python")]
            owners = [*modules, type(tf.function(abs))]
            return {(m.__name__, k): v for m in owners for k, v in vars(m).items() if callable(v)}

        def replaced():
            now = callables()
            return [key[1] for key, value in before.items() if now[key] is not value]

        before = callables()
        import tf_normops
        tf.function(tf_normops.l2_normalize)(tf.ones(2))
        with tf_normops.portable():
            names = replaced()
        assert names == ["make_function_context", "_get_concrete_function_garbage_collected"]
        """
    )


def test_portable_holds_for_its_own_thread_only():
    found = []

    def trace():
        function = tf.function(tf_normops.l2_normalize)
        found.append(custom_ops(function.get_concrete_function(tf.TensorSpec([2]))))

    with tf_normops.portable():
        thread = threading.Thread(target=trace)
        thread.start()
        thread.join()
    assert found == [{"Normops>L2Normalize"}]


def model_of_the_pairwise_functions():
    def distances(points):
        keys = normal((1100, 4), "float32").astype(np.float32)
        rows = tf.reduce_sum(tf_normops.pairwise_distance(points), -1)
        rows += tf.reduce_sum(tf_normops.pairwise_distance(points, metric="cosine"), -1)
        few, many = (tf_normops.nearest_neighbors(rows, some, 2)[0] for some in (keys[:6], keys))
        return (few + many)[:, 1:]

    layers = [keras.layers.Dense(10), keras.layers.Lambda(distances, output_shape=(1,))]
    return keras.Sequential([keras.Input((4, 3)), *layers])


@pytest.mark.parametrize(
    "make_model", [model_of_every_layer, slow(model_of_the_pairwise_functions)]
)
def test_the_snippets_of_the_deployment_page(tmp_path, monkeypatch, make_model):
    """Each export runs here on a trained model, and each use of one in a process of its own."""
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    assert len(snippets) == 8
    model, x = make_model(), normal((8, 4, 3), "float32").astype(np.float32)
    model.compile("sgd", "mse")
    model.fit(x, np.zeros(8), verbose=0)
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=x, y=model.predict(x, verbose=0))
    for export, use in zip(snippets[::2], snippets[1::2], strict=True):
        exec(export, {"model": model, "tf_normops": tf_normops})
        run_forked(
            "import sys, numpy as np\ndata = np.load('data.npz')\nx = data['x']\n"
            f"{use}np.testing.assert_allclose(y, data['y'], 1e-5)\n"
            f"assert ('tf_normops' in sys.modules) == {'fused' in export}"
        )


@pytest.mark.parametrize(
    ("x", "options", "expected", "builtin"),
    [
        ([[3, 4]], {}, [[0.6, 0.8]], True),
        ([[3], [4]], {"axis": None}, [[0.6], [0.8]], False),
        ([[3], [4]], {"axis": 0}, [[0.6], [0.8]], False),
        ([[0.003, 0.004]], {"epsilon": 1e-4}, [[0.3, 0.4]], True),
        ([[3e-7, 4e-7]], {"epsilon_mode": "max_norm"}, [[0.6, 0.8]], True),
        ([[1, 2]], {"epsilon": 4.0, "epsilon_mode": "add_squared"}, [[1 / 3, 2 / 3]], True),
        ([[[[[3, 4]]]]], {}, [[[[[0.6, 0.8]]]]], False),
    ],
)
def test_litert_uses_its_builtin_only_where_that_is_right(tmp_path, x, options, expected, builtin):
    shape = np.shape(x)
    model = keras.Sequential(
        [keras.Input(shape[1:], shape[0]), tf_normops.layers.L2Normalization(**options)]
    )
    with tf_normops.portable():
        model.export(tmp_path / "model.tflite", format="litert", verbose=False)
    used = run_forked(
        f"""
        import sys
        import numpy as np
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(sys.argv[1])
        print(*(op["op_name"] for op in interpreter._get_ops_details()))
        runner = interpreter.get_signature_runner()
        (y,) = runner(**dict.fromkeys(runner.get_input_details(), np.float32({x}))).values()
        np.testing.assert_allclose(y, {expected}, 1e-6)
        """,
        tmp_path / "model.tflite",
    ).split()
    assert ("L2_NORMALIZATION" in used) == builtin and (options or not builtin or len(used) == 1)


def test_a_module_that_was_traced_and_saved_before(tmp_path):
    module = tf.Module()
    module.call = tf.function(lambda x: tf_normops.l2_normalize(x, 0))
    module.call(tf.ones(2))
    tf.saved_model.save(module, tmp_path / "fused")
    with tf_normops.portable():
        tf.saved_model.save(module, tmp_path / "portable")
    assert b"Normops>" in (tmp_path / "fused/saved_model.pb").read_bytes()
    assert b"Normops>" not in (tmp_path / "portable/saved_model.pb").read_bytes()
