"""First derivatives against finite differences, and gradients that nobody asked for."""

import numpy as np
import pytest
import tensorflow as tf
from harness import normal, tensor
from reference import MODES

import tf_normops


def check_numerically(function, *shapes):
    inputs = [tf.constant(normal(shape, "float64", seed)) for seed, shape in enumerate(shapes)]
    exact, numerical = tf.test.compute_gradient(function, inputs, delta=1e-6)
    for ours, expected in zip(exact, numerical, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-7)


# At 2.0 a max clamps some of the vectors and not others.
@pytest.mark.parametrize("epsilon", [1e-12, 2.0])
@pytest.mark.parametrize("mode", MODES)
class TestNormalization:
    @pytest.mark.parametrize("axis", [-1, 1, [0, 2], None, []])
    @pytest.mark.parametrize("output", [0, 1])
    def test_l2_normalize(self, epsilon, mode, axis, output):
        check_numerically(
            lambda x: tf_normops.l2_normalize(
                x, axis, epsilon, epsilon_mode=mode, return_norm=True
            )[output],
            (2, 3, 4),
        )

    @pytest.mark.parametrize(("axis", "scale_shape"), [(-1, (4,)), (1, (3,)), (1, ())])
    def test_cross_channel_norm(self, epsilon, mode, axis, scale_shape):
        check_numerically(
            lambda x, s: tf_normops.cross_channel_norm(x, s, axis, epsilon, epsilon_mode=mode),
            (2, 3, 4),
            scale_shape,
        )


@pytest.mark.parametrize("shapes", [((3, 2, 2), (3, 4)), ((1, 4), (3, 4)), ((3, 4), (1, 2, 2))])
@pytest.mark.parametrize("output", [0, 1])
def test_squared_l2_distance(shapes, output):
    check_numerically(
        lambda x, y: tf_normops.squared_l2_distance(x, y, return_difference=True)[output], *shapes
    )


@pytest.mark.parametrize("wanted", [0, 1])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (tf_normops.cross_channel_norm, [(5, 40), (40,)]),
        (tf_normops.squared_l2_distance, [(5, 40), (5, 40)]),
        (tf_normops.squared_l2_distance, [(1, 3), (5, 3)]),
    ],
)
def test_an_unwanted_gradient_is_not_computed(function, shapes, wanted):
    inputs = [tensor(normal(shape, "float32", i), "float32") for i, shape in enumerate(shapes)]

    def gradients(sources, *inputs):
        with tf.GradientTape() as tape:
            tape.watch([inputs[i] for i in sources])
            output = function(*inputs)
        return tape.gradient(output, [inputs[i] for i in sources])

    one = tf.function(gradients).get_concrete_function([wanted], *inputs)
    (op,) = [op for op in one.graph.get_operations() if op.type.endswith("Grad")]
    assert len(op.outputs) == 1
    np.testing.assert_array_equal(one([wanted], *inputs)[0], gradients([0, 1], *inputs)[wanted])


def test_tf_gradients_and_a_sparse_upstream_gradient():
    def gradient(normalize, x):
        return tf.gradients(tf.gather(normalize(x, axis=1), [2, 0]) ** 3, x)[0]

    x = tf.constant(normal((4, 3), "float64"))
    ours = tf.function(gradient)(tf_normops.l2_normalize, x)
    np.testing.assert_allclose(ours, tf.function(gradient)(tf.math.l2_normalize, x), 1e-10)


def test_a_16_bit_scale_gets_a_16_bit_gradient():
    x, scale = tensor([[3, 4]], "bfloat16"), tf.Variable(tensor([1, 2], "bfloat16"))
    with tf.GradientTape() as tape:
        y = tf_normops.cross_channel_norm(x, scale)
    np.testing.assert_array_equal(tape.gradient(y, scale), tensor([0.6, 0.8], "bfloat16"))
