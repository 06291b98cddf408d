"""layer_norm, rms_norm and group_norm. tests/cpu has the kernels' regimes."""

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import (
    check_group_norm,
    check_layer_norm,
    check_rms_norm,
    compiled,
    eagerly,
    with_gradients,
    with_unknown_ranks,
)
from op_table import custom_ops
from reference import DTYPES, normal, with_hard_moments

import tf_normops
from tf_normops import group_norm, layer_norm, rms_norm

every_function = pytest.mark.parametrize(
    "function", [layer_norm, rms_norm, lambda x, **options: group_norm(x, 1, **options)]
)
every_device = pytest.mark.parametrize("device", ["CPU", "GPU"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axes", [[-1], [0], [1, 2], [3, 1], [0, 1, 2, 3]], ids=str)
def test_any_axes(axes, dtype, form):
    x = normal((3, 4, 5, 6), dtype) + 3
    check_layer_norm(x, dtype, axes)
    check_rms_norm(x, dtype, axes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("groups", "axis"), [(3, -1), (-1, -1), (1, 1), (2, 1), (5, -2)])
def test_any_groups(groups, axis, dtype, form):
    check_group_norm(normal((3, 4, 5, 6), dtype) + 3, dtype, groups, axis)


@every_device
def test_unknown_ranks(device):
    x = normal((3, 4, 5, 6), "float32")
    with tf_normops.for_device(device):
        for axes in ([1], [-3, -2], [1, -1]):
            check_layer_norm(x, "float32", axes, run=with_unknown_ranks)
        for axis in (1, -1):
            check_group_norm(x, "float32", 2, axis, run=with_unknown_ranks)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_tensors(shape, form):
    x = np.zeros(shape)
    check_layer_norm(x, "float32")
    check_rms_norm(x, "float32")
    check_group_norm(x, "float32", 2)


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
def test_large_means_constants_and_spikes(device, run):
    x = with_hard_moments(normal((4, 768), "float32"), "float32")
    with tf_normops.for_device(device):
        check_layer_norm(x, "float32", epsilon=1e-12, run=run)
        check_group_norm(x.reshape(4, 96, 8), "float32", 2, epsilon=1e-12, run=run)


@pytest.mark.parametrize("run", [eagerly, compiled])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 256, 256, 4), -1), ((1, 4, 128, 128), 1), ((1, 2**16, 4), -1)], ids=str
)
def test_one_outlier_anywhere_keeps_the_bound_or_twice_the_error_of_keras(shape, axis, run):
    """The places are the first, the last, and those where a stock form seeks its pivot."""
    ones = np.ones(4)
    theirs = keras.layers.GroupNormalization(2, axis)
    with tf_normops.for_device("GPU"):
        forms = [run(lambda x: group_norm(x, 2, axis=axis)), run(theirs)]
        for background in (np.zeros(shape), normal(shape, "float32"), np.full(shape, 0.1)):
            for share in (0, 0.29, 0.54, 0.83, 0.999):
                x = np.float32(background)
                pixel = [int(length * share) for length in shape]
                pixel[axis] = slice(None)
                x[tuple(pixel)] = 255
                truth = reference.group_norm(x, 2, axis, 1e-3, ones, ones * 0, x)["y"]
                errors = [np.max(np.abs(form(x) - truth.value) / truth.size) for form in forms]
                assert errors[0] <= max(truth.tolerance, 2 * errors[1])


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
def test_a_first_value_that_is_an_outlier(device, run):
    x = normal((3, 2**15), "float32")
    x[:, 0] = [255, 1e6, -1e12]
    with tf_normops.for_device(device):
        check_layer_norm(x, "float32", run=run)


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
@pytest.mark.parametrize(
    ("size", "dy_size", "epsilon"),
    [(1e12, 1, 1e-3), (1e17, 1e-12, 1e-3), (1e-6, 1e-32, 1e-12), (1e-14, 1e-28, 0.0)],
)
def test_gradients_whose_terms_would_underflow(device, run, size, dy_size, epsilon):
    x = normal((3, 40, 4), "float32") * size
    options = {"epsilon": epsilon, "run": run, "dy_size": dy_size}
    with tf_normops.for_device(device):
        check_layer_norm(x, "float32", [1], **options)
        check_rms_norm(x, "float32", [1], **options)
        check_group_norm(x, "float32", 2, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(3, 64), (2, 64, 40), (9, 8)], ids=str)
@pytest.mark.parametrize(("size", "dy_size"), [(1e18, 1e25), (1e-14, 1e-28)])
def test_each_kernel_takes_products_beyond_the_range(shape, size, dy_size):
    x = normal(shape, "float32") * size
    check_layer_norm(x, "float32", [1], 0.0, dy_size=dy_size)
    check_group_norm(x, "float32", 2, 1, 0.0, dy_size=dy_size)


@every_function
def test_the_gradient_of_an_epsilon_that_is_a_tensor(function):
    x = tf.constant(normal((3, 2, 4), "float64"))
    traced = tf.function(lambda epsilon: function(x, scale=x[0, 0], epsilon=epsilon))
    np.testing.assert_allclose(*tf.test.compute_gradient(traced, [np.float64(0.5)], 1e-6), 1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("share", [0.02, 0.1, 0.112, 0.12])
def test_a_pivot_on_either_side_of_the_furthest_that_is_trusted(share):
    """Two values make every rounding error of a sum fall the same way."""
    length = 4096
    near_probes = np.abs(np.arange(length)[:, None] / length - [0.29, 0.54]).min(1) < share / 4
    x = np.where(near_probes, np.random.default_rng(0).uniform(1, 9, (200, 1)), 0.1)
    check_layer_norm(x, "float32", epsilon=0.0)
    check_layer_norm(x.T, "float32", [0], epsilon=0.0)
    check_group_norm(x[:, :, None], "float32", 1, epsilon=0.0)


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
def test_a_constant_vector_gives_exactly_the_offset(device, run, epsilon):
    x = tf.constant([[10.1], [0], [-3e37], [1e-30]]) * tf.ones(768)
    scale, offset = np.float32(normal((2, 768), "float32"))

    def both(x):
        return layer_norm(x, scale, offset, -1, epsilon), group_norm(
            x, 2, scale, offset, -1, epsilon
        )

    with tf_normops.for_device(device):
        *outputs, dx = with_gradients(both, [x], [tf.sin(x)] * 2, run)
    np.testing.assert_array_equal(outputs, np.broadcast_to(offset, (2, 4, 768)))
    assert np.isfinite(dx).all()


@every_function
@pytest.mark.parametrize("size", [1e19, 1e25, 3e38])
def test_squares_that_overflow_are_right_or_nan(function, size, form):
    y = function(tf.constant([[1.0, -1.0, 1.0, -1.0], [3.0, -3.0, 3.0, -3.0]]) * [[size], [1]])
    assert np.isnan(y[0]).all() or np.allclose(y[0], [1, -1, 1, -1])
    np.testing.assert_allclose(y[1], [1, -1, 1, -1], 1e-3)


@every_function
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_inf_stay_in_their_own_vector(function, bad, form):
    x = np.float32(normal((40, 40), "float32"))
    clean = function(x).numpy()
    np.fill_diagonal(x[::2], bad)
    y = function(x).numpy()
    assert np.isnan(y[::2]).any(1).all()
    np.testing.assert_array_equal(y[1::2], clean[1::2])


@every_function
def test_no_weights_and_an_epsilon_that_is_a_tensor(function, form):
    x = tf.constant(normal((3, 4), "float32"), tf.float32)
    expected = function(x, scale=tf.ones(4), epsilon=0.5)
    np.testing.assert_allclose(function(x, epsilon=0.5), expected, 1e-6)
    traced = tf.function(
        lambda x, e: function(x, epsilon=e), [tf.TensorSpec(None), tf.TensorSpec([])]
    )
    np.testing.assert_allclose(traced(x, 0.5), expected, 1e-5)


@pytest.mark.parametrize("function", [layer_norm, rms_norm, lambda x, axis: group_norm(x, 3)])
def test_under_xla_a_normalised_size_may_depend_on_data(function):
    def run(x):
        return function(tf.boolean_mask(x, x[0, :, 0] > 0, axis=1), axis=1)

    x = tf.constant(normal((2, 9, 3), "float64"))
    np.testing.assert_allclose(compiled(run)(x), run(x), 1e-12)


@every_function
@pytest.mark.kernels
def test_sixteen_bits_get_no_float32_copy(function):
    concrete = tf.function(function).get_concrete_function(tf.TensorSpec([None, 8], tf.bfloat16))
    assert custom_ops(concrete)
    assert "Cast" not in {op.type for op in concrete.graph.get_operations()}


def test_an_export_keeps_the_bound_on_ordinary_input():
    x = normal((5, 12), "float32")
    with tf_normops.portable():
        check_layer_norm(x, "float32", run=tf.function)
        check_rms_norm(x, "float32", run=tf.function)
        check_group_norm(x, "float32", 2, run=tf.function)


X = np.ones((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: layer_norm(x, tf.ones(3)),
            r"layer_norm: scale has shape .3.*must have shape .4",
        ),
        (lambda x: layer_norm(x, None, tf.ones((6, 2)), [1, 2]), r"offset has shape .6.*.3, ?4"),
        (lambda x: rms_norm(x, tf.ones((4, 3)), [-1, -2]), r"rms_norm: scale has shape .4, ?3"),
        (lambda x: rms_norm(x, tf.ones(4), 3), r"rms_norm: axis is 3, but x has shape"),
        (lambda x: layer_norm(x, axis=[]), "must name one axis or more"),
        (lambda x: layer_norm(x, epsilon=-1), "epsilon is -1"),
        (lambda x: group_norm(x, 3), "groups is 3, but must divide the 4 channels"),
        (lambda x: group_norm(x, 0), "groups is 0, but must be positive"),
        (lambda x: group_norm(x, 1, axis=-3), "axis is -3, but the first axis .* the samples"),
        (lambda x: group_norm(x, 2, tf.ones(2)), r"group_norm: scale has shape .2"),
    ],
)
@pytest.mark.parametrize("known", [True, pytest.param(False, marks=pytest.mark.kernels)])
def test_errors_name_the_cause(call, message, known):
    traced = tf.function(call, [tf.TensorSpec(X.shape if known else None)], autograph=False)
    with pytest.raises(
        ValueError if known else (ValueError, tf.errors.InvalidArgumentError), match=message
    ):
        traced(X)


@pytest.mark.kernels
@pytest.mark.parametrize(("epsilon", "expected"), [(1e-6, 1000), (1e-12, 0)])
def test_a_blank_sample_gives_rms_norm_a_finite_gradient_in_float16(epsilon, expected):
    x = tf.zeros((1, 2), tf.float16)
    _, dx = with_gradients(lambda x: tf_normops.rms_norm(x, epsilon=epsilon), [x], None)
    np.testing.assert_array_equal(dx, [[expected] * 2])
