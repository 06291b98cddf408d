"""batch_norm, and the activations behind it and group_norm. tests/cpu has the kernels' regimes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import (
    check_batch_norm,
    check_batch_norm_by_given_moments,
    check_group_norm,
    compiled,
    eagerly,
    peak_megabytes,
    with_gradients,
    with_unknown_ranks,
)
from op_table import custom_ops
from reference import ACTIVATIONS, DTYPES, normal, with_hard_channels

import tf_normops
from tf_normops import batch_norm, group_norm

every_device = pytest.mark.parametrize("device", ["CPU", "GPU"])
NAMES = ["relu", "relu6", "silu", "swish", "hard_silu", "hard_swish"]


def activated(z, activation):
    """By moments that leave z as it is."""
    moments = np.zeros(1, np.float32), np.ones(1, np.float32)
    return batch_norm(z[:, None], epsilon=0.0, moments=moments, activation=activation)[:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9, 5), -1), ((5, 9), 0), ((3, 4, 5), 1), ((1, 4, 5, 6), -1), ((2, 3, 2, 4, 5), -4)],
    ids=str,
)
def test_any_rank_and_axis(shape, axis, dtype, form):
    check_batch_norm(normal(shape, dtype) + 3, dtype, axis)
    check_batch_norm_by_given_moments(normal(shape, dtype), dtype, axis)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_every_activation(activation, dtype, form):
    x = normal((6, 7, 20), dtype)
    for axis in (1, -1):
        check_batch_norm(x, dtype, axis, activation=activation)
        check_batch_norm_by_given_moments(x, dtype, axis, activation=activation)
    check_group_norm(x, dtype, 5, activation=activation)


@pytest.mark.parametrize("name", NAMES)
def test_an_activation_is_kerass_at_its_kinks_and_far_out(name, form):
    z = tf.constant([-1e30, -200, -6, -3, -1e-30, 0, 1e-30, 3, 6, 200, 1e30])
    ours = with_gradients(lambda z: activated(z, name), [z], [tf.ones_like(z)])
    theirs = with_gradients(keras.activations.get(name), [z], [tf.ones_like(z)])
    np.testing.assert_allclose(ours, theirs, 1e-6, 1e-37)


@every_device
@pytest.mark.parametrize("run", [eagerly, tf.function, compiled])
def test_an_activation_keeps_a_nan(device, run):
    with tf_normops.for_device(device):
        results = run(lambda z: [activated(z, name) for name in NAMES])(tf.fill([99], np.nan))
    assert np.isnan(results).all()


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
def test_large_means_constants_and_spikes(device, run):
    x = with_hard_channels(normal((8, 96, 4), "float32"), "float32", -1)
    with tf_normops.for_device(device):
        check_batch_norm(x, "float32", epsilon=1e-12, run=run, activation="relu")


@every_device
@pytest.mark.parametrize("run", [eagerly, compiled])
@pytest.mark.parametrize("epsilon", [0.0, 1e-12])
def test_a_constant_channel_gives_exactly_the_offset(device, run, epsilon):
    levels = np.float32([10.1, 0, -3e37, 1e-30])
    x = tf.ones((768, 1)) * levels
    scale, offset = np.float32(normal((2, 4), "float32"))

    def both(x):
        y, *moments = batch_norm(x, scale, offset, -1, epsilon, return_moments=True)
        return y, batch_norm(x, scale, offset, -1, epsilon, moments=moments)

    with tf_normops.for_device(device):
        *outputs, dx = with_gradients(both, [x], [tf.sin(x)] * 2, run)
    np.testing.assert_array_equal(outputs, np.broadcast_to(offset, (2, 768, 4)))
    assert np.isfinite(dx).all()


@pytest.mark.kernels
@pytest.mark.parametrize(("size", "dy_size"), [(1e25, 1e25), (1e-25, 1e-28)])
def test_the_kernel_takes_a_variance_beyond_the_range(size, dy_size):
    check_batch_norm(normal((64, 3), "float32") * size, "float32", -1, 0.0, dy_size=dy_size)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_inf_stay_in_their_own_channel(axis, bad, form):
    def by_channel(x):
        return np.moveaxis(
            batch_norm(np.moveaxis(x, 0, axis), axis=axis, activation="relu"), axis, 0
        )

    x = np.float32(normal((40, 40), "float32"))
    clean = by_channel(x)
    np.fill_diagonal(x[::2], bad)
    y = by_channel(x)
    assert np.isnan(y[::2]).all()
    np.testing.assert_array_equal(y[1::2], clean[1::2])


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_tensors(shape, form):
    check_batch_norm(np.zeros(shape), "float32")
    check_batch_norm_by_given_moments(np.zeros(shape), "float32")


@every_device
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_unknown_ranks(device, axis):
    x = normal((3, 4, 5, 6), "float32")
    with tf_normops.for_device(device):
        check_batch_norm(x, "float32", axis, run=with_unknown_ranks)
        check_batch_norm_by_given_moments(x, "float32", axis, run=with_unknown_ranks)


def test_returned_moments_are_constants_to_the_gradient(form):
    x = tf.constant(normal((5, 3), "float32"), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        _, *moments = batch_norm(x, return_moments=True)
        _, *given = batch_norm(x, moments=(x[0], x[1] ** 2), return_moments=True)
    assert tape.gradient([moments, given], x) is None
    np.testing.assert_array_equal(given, [x[0], x[1] ** 2])


def test_no_weights_and_an_epsilon_that_is_a_tensor(form):
    x = tf.constant(normal((5, 3), "float32"), tf.float32)
    for moments in (None, (x[0], x[1] ** 2)):
        expected = batch_norm(x, tf.ones(3), tf.zeros(3), epsilon=0.5, moments=moments)
        function = lambda x, e, moments=moments: batch_norm(x, epsilon=e, moments=moments)  # noqa: E731
        np.testing.assert_allclose(function(x, 0.5), expected, 1e-6)
        traced = tf.function(function, [tf.TensorSpec(None), tf.TensorSpec([])])
        np.testing.assert_allclose(traced(x, 0.5), expected, 1e-5)


def test_an_export_keeps_the_bound_on_ordinary_input():
    with tf_normops.portable():
        x = normal((5, 2, 12), "float32")
        check_batch_norm(x, "float32", run=tf.function, activation="relu6")
        check_batch_norm_by_given_moments(x, "float32", run=tf.function, activation="silu")


@pytest.mark.kernels
def test_sixteen_bits_get_no_float32_copy():
    concrete = tf.function(batch_norm).get_concrete_function(tf.TensorSpec([None, 8], tf.bfloat16))
    assert custom_ops(concrete) == {"Normops>BatchMoments", "Normops>BatchNorm"}
    assert "Cast" not in {op.type for op in concrete.graph.get_operations()}


@pytest.mark.full
@pytest.mark.kernels
@pytest.mark.parametrize(
    "call",
    [
        "tf_normops.group_norm(x, 32, w, w)",
        "tf_normops.group_norm(x, 1, w, w, activation='silu')",
        "tf_normops.batch_norm(x, w, w)",
    ],
)
def test_working_memory_is_a_small_part_of_the_input(call):
    setup = f"""
        x, w = tf.ones((512, 65536), tf.float16), tf.ones(65536)
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = {call}
        """
    megabytes_of_dx = 64
    assert peak_megabytes(setup, "tape.gradient(y, [x, w], x)") < 1.5 * megabytes_of_dx


X = np.ones((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: batch_norm(x, tf.ones(3)),
            r"batch_norm: scale has shape .3.*must have shape .4",
        ),
        (lambda x: batch_norm(x, None, tf.ones(4), 1), r"offset has shape .4.*must have shape .3"),
        (lambda x: batch_norm(x, moments=(tf.ones(1), tf.ones(4))), "mean has shape .1"),
        (lambda x: batch_norm(x, moments=(tf.ones(4), tf.ones((1, 4)))), "variance has shape .1"),
        (lambda x: batch_norm(x, axis=3), "batch_norm: axis is 3, but x has shape"),
        (lambda x: batch_norm(x[0][0]), "x has shape .4.*must have rank 2 or more"),
        (lambda x: batch_norm(x, epsilon=-1), "epsilon is -1"),
        (lambda x: batch_norm(x, activation="gelu"), "activation is 'gelu', but must be .*'relu'"),
        (lambda x: group_norm(x, 2, activation=tf.nn.relu), "group_norm: activation is <function"),
    ],
)
@pytest.mark.parametrize("known", [True, pytest.param(False, marks=pytest.mark.kernels)])
def test_errors_name_the_cause(call, message, known):
    traced = tf.function(call, [tf.TensorSpec(X.shape if known else None)], autograph=False)
    with pytest.raises(
        ValueError if known else (ValueError, tf.errors.InvalidArgumentError), match=message
    ):
        traced(X)


@pytest.mark.parametrize("moments", [tf.ones((2, 4)), (X[0, 0],), (X[0, 0], None)])
def test_moments_must_be_a_pair(moments):
    with pytest.raises(TypeError, match=r"must be a pair \(mean, variance\)"):
        batch_norm(X, moments=moments)


def test_a_symbolic_input_is_pointed_to_fuse():
    with pytest.raises(TypeError, match=r"fuse.*keras\.layers\.BatchNormalization"):
        batch_norm(keras.Input((4,)))
