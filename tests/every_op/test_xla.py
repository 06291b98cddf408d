"""Under jit_compile=True, XLA calls our own kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import check_cross_channel, check_distance, check_l2, with_gradients
from op_table import every_op, model_of_every_layer
from processes import run_forked
from reference import DTYPES, normal, with_outliers

import tf_normops


def compiled(function):
    return tf.function(function, jit_compile=True)


@pytest.mark.kernels
@every_op
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_same_results_as_without_xla(op, dtype):
    inputs = op.inputs(dtype)
    upstream = [op.function(*inputs) + 1]
    expected = with_gradients(op.function, inputs, upstream)
    results = with_gradients(op.function, inputs, upstream, compiled)
    for i, (result, value) in enumerate(zip(results, expected, strict=True)):
        # XLA rounds stock ops its own way, such as the sum that undoes a broadcast.
        ulps = op.ulps * np.finfo(dtype).eps * np.abs(value).max() if i >= op.stock_ops_from else 0
        np.testing.assert_allclose(result, value, rtol=0, atol=ulps)
    function = compiled(lambda *inputs: op.function(*inputs))
    assert "Normops>" in function.experimental_get_compiler_ir(*inputs)("optimized_hlo")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(300, 257, 2), (2, 0, 3)])
def test_the_contract_carries_over(dtype, shape, form):
    x = normal(shape, dtype)
    check_distance(x / 4, x[:1] / 8, dtype, difference=True, run=compiled)
    x = with_outliers(x, dtype) if x.size else x
    check_l2(x, dtype, 1, 0.0, norm=True, run=compiled)
    check_cross_channel(x, dtype, 1, 0.0, run=compiled)


def test_operands_that_xla_would_lay_out_differently():
    def function(x):
        return tf.transpose(tf_normops.l2_normalize(tf.transpose(x)))

    x = tf.constant(normal((5, 7), "float64"))
    np.testing.assert_allclose(compiled(function)(x), tf.math.l2_normalize(x, 0), 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, other: tf_normops.l2_normalize(rows, 0),
        lambda rows, other: tf_normops.l2_normalize(rows, return_norm=True)[1],
        tf_normops.cross_channel_norm,
        tf_normops.cosine_similarity,
        lambda rows, other: tf_normops.pairwise_distance(other[None], rows),
        lambda rows, other: tf_normops.nearest_neighbors(rows, tf.stack([other, -other]))[0],
        lambda rows, other: tf_normops.squared_l2_distance(other[None], rows),
        lambda rows, other: tf_normops.nearest_neighbors(other[None], rows, 2, "dot")[0],
        lambda rows, other: tf_normops.pairwise_logsumexp(other[None], rows),
    ],
)
def test_other_sizes_that_depend_on_data(function):
    def step(x, other):
        with tf.GradientTape() as tape:
            tape.watch(other)
            output = function(tf.boolean_mask(x, x[:, 0] > 0), other)
            loss = tf.reduce_sum(output**3)
        return output, tape.gradient(loss, other, unconnected_gradients="zero")

    inputs = tf.constant(normal((9, 4), "float64")), tf.constant(normal(4, "float64", 1))
    for result, expected in zip(compiled(step)(*inputs), step(*inputs), strict=True):
        np.testing.assert_allclose(result, expected, 1e-12)


@pytest.mark.kernels
def test_bad_shapes_are_reported():
    spec = tf.TensorSpec(None)
    function = tf.function(tf_normops.squared_l2_distance, jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="equally many elements"):
        function.get_concrete_function(spec, spec)(tf.ones((2, 3)), tf.ones((2, 4)))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_keras_fit(policy):
    x, losses = normal((8, 4, 3), "float32"), []
    keras.mixed_precision.set_global_policy(policy)
    for jit_compile in (False, True):
        keras.utils.set_random_seed(0)
        model = model_of_every_layer()
        model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
        losses.append(model.fit(x, np.zeros(8), epochs=4, shuffle=False, verbose=0).history["loss"])
        assert model.jit_compile == jit_compile
    assert losses[1][-1] < losses[1][0]
    np.testing.assert_allclose(*losses, rtol=1e-4 if policy == "float32" else 0.1)


def test_imported_after_xla_has_run_and_from_a_saved_model(tmp_path):
    module = tf.Module()
    module.call = tf.function(tf_normops.l2_normalize, [tf.TensorSpec([2])], jit_compile=True)
    tf.saved_model.save(module, tmp_path)
    run_forked(
        """
        import sys
        import numpy as np, tensorflow as tf

        x = tf.function(tf.abs, jit_compile=True)(tf.constant([3e19, -4e19]))
        import tf_normops

        loaded = tf.saved_model.load(sys.argv[1])
        for function in (tf_normops.l2_normalize, loaded.call):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.function(function, jit_compile=True)(x)
            np.testing.assert_allclose(y, [0.6, 0.8], 1e-6)
            np.testing.assert_allclose(tape.gradient(y, x), [3.2e-21, -2.4e-21], 1e-5)
        """,
        tmp_path,
    )
