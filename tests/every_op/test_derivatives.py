"""Higher orders, forward mode, Jacobians and batching."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from op_table import OPS, custom_ops, long_sweep, model_of_every_layer, sample
from reference import MODES, normal

import tf_normops

pytestmark = pytest.mark.full


def gradient_of(function):
    """A function of the same inputs that gives all gradients of a scalar made from `function`."""

    def gradient(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.sin(function(*inputs)))
        return tf.concat([tf.reshape(item, [-1]) for item in tape.gradient(loss, inputs)], 0)

    return gradient


@functools.cache
def jacobians(name):
    """From finite differences at the op's inputs, each of shape (output size, input size)."""
    return tf.test.compute_gradient(OPS[name].function, OPS[name].inputs(), delta=1e-6)[1]


@long_sweep(OPS)
def test_second_order(op):
    check_order(op, 2)


@sample("third order")
def test_third_order(op):
    """Beyond the second order all goes through stock ops. `make stress` takes every op there."""
    check_order(op, 3)


def check_order(op, order):
    function = op.function
    for _ in range(order - 1):
        function = gradient_of(function)
    traced = tf.function(function, autograph=False)
    for exact, numerical in zip(*tf.test.compute_gradient(traced, op.inputs(), 1e-6), strict=True):
        np.testing.assert_allclose(exact, numerical, 1e-5, 1e-6 * np.abs(numerical).max())


@long_sweep(OPS)
def test_second_order_eagerly_and_under_xla(op):
    second, inputs = gradient_of(gradient_of(op.function)), op.inputs()
    compiled = tf.function(second, jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(*inputs), second(*inputs), 1e-9, 1e-12)


@pytest.mark.parametrize("name", OPS)
def test_forward_mode(name):
    op = OPS[name]
    inputs, tangents = op.inputs(), op.inputs(seed=5)
    with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
        output = op.function(*inputs)
    expected = sum(j @ np.ravel(t) for j, t in zip(jacobians(name), tangents, strict=True))
    np.testing.assert_allclose(np.ravel(accumulator.jvp(output)), expected, atol=1e-7)


@pytest.mark.parametrize("name", OPS)
def test_jacobian(name):
    op = OPS[name]
    inputs = op.inputs()
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = op.function(*inputs)
    for exact, numerical in zip(tape.jacobian(output, inputs), jacobians(name), strict=True):
        np.testing.assert_allclose(np.reshape(exact, numerical.shape), numerical, atol=1e-7)


def test_batch_jacobian():
    x = tf.constant(normal((5, 3), "float64"))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        ours, stock = tf_normops.l2_normalize(x), tf.math.l2_normalize(x, -1)
    np.testing.assert_allclose(tape.batch_jacobian(ours, x), tape.batch_jacobian(stock, x), 1e-10)


@long_sweep(OPS)
@pytest.mark.parametrize(
    ("differentiate", "varied"), [(False, "any"), (True, "first"), slow(True, "any")]
)
def test_vectorized_map_over_each_choice_of_inputs(op, differentiate, varied):
    function = gradient_of(op.function) if differentiate else op.function
    batched, fixed = op.inputs(batch=(3,)), op.inputs(seed=5)
    choices = list(itertools.product([False, True], repeat=len(fixed)))[1:]
    if varied == "first":  # as for the gradients of single examples
        choices = [[i == 0 for i in range(len(fixed))]]
    for choice in choices:

        def one(example, choice=choice):
            return function(*(pair[c] for *pair, c in zip(fixed, example, choice, strict=True)))

        expected = [one([item[i] for item in batched]) for i in range(3)]
        mapped = tf.vectorized_map(one, batched, fallback_to_while_loop=False)
        np.testing.assert_allclose(mapped, expected, 1e-10, 1e-12)


@long_sweep(OPS)
def test_gradient_through_vectorized_map(op):
    def mapped(*inputs):
        return tf.vectorized_map(
            lambda row: op.function(*row), inputs, fallback_to_while_loop=False
        )

    def looped(*inputs):
        return tf.stack([op.function(*(item[i] for item in inputs)) for i in range(2)])

    inputs = op.inputs(batch=(2,))
    for run in (gradient_of(mapped), tf.function(gradient_of(mapped), autograph=False)):
        np.testing.assert_allclose(run(*inputs), gradient_of(looped)(*inputs), 1e-10, 1e-12)


def test_batched_normalization_stays_fused():
    function = tf.function(lambda x: tf.vectorized_map(tf_normops.l2_normalize, x))
    concrete = function.get_concrete_function(tf.TensorSpec((2, 3)))
    assert custom_ops(concrete)
    assert "Sqrt" not in str(concrete.graph.as_graph_def())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
@pytest.mark.parametrize("mode", MODES)
def test_finite_at_the_zero_vector(dtype, epsilon, mode):
    def function(x):
        return tf_normops.cross_channel_norm(x, 2.0, epsilon=epsilon, epsilon_mode=mode)

    x = tf.constant([[0, 0], [3, 4]], dtype)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = function(x)
    assert np.isfinite(accumulator.jvp(y)).all()
    assert np.isfinite(gradient_of(gradient_of(function))(x)).all()


def test_the_same_tensor_as_both_inputs():
    """Each input's share of a derivative must be counted once, as it is for two equal tensors."""
    x = tf.constant(normal((3, 3), "float64"))
    for function in (
        tf_normops.pairwise_distance,
        lambda x, y: tf_normops.nearest_neighbors(x, y, 3)[0],
    ):
        same = gradient_of(gradient_of(lambda x, f=function: f(x, x)))(x)
        apart = gradient_of(gradient_of(lambda x, f=function: f(x, x * 1)))(x)
        assert np.abs(apart).min() > 1e-3
        np.testing.assert_allclose(same, apart, 1e-10)


def test_a_gradient_penalty_trains():
    keras.utils.set_random_seed(0)
    model, optimizer = model_of_every_layer(), keras.optimizers.Adam(0.02)
    x = tf.constant(normal((8, 4, 3), "float32"), tf.float32)

    @tf.function
    def step():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = model(x)
            penalty = tf.reduce_mean((tf.norm(inner.gradient(score, x), axis=[1, 2]) - 1) ** 2)
        optimizer.apply(outer.gradient(penalty, model.trainable_weights), model.trainable_weights)
        return penalty

    penalties = [step() for _ in range(60)]
    assert penalties[-1] < penalties[0] / 3
