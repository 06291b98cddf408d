"""The numerical contract of docs/numerics.md, clause by clause."""

import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import (
    check_cosine,
    check_cross_channel,
    check_distance,
    check_l2,
    normal,
    run_cross_channel,
    run_distance,
    run_l2,
    tensor,
)
from reference import DTYPES, MODES
from simd_targets import target as target

import tf_normops


@pytest.mark.parametrize(
    ("dtype", "x", "epsilon", "expected"),
    [
        ("float16", [300, 400], 1e-12, [0.6, 0.8]),
        ("float16", [3e-5, 4e-5], 1e-12, [0.6, 0.8]),
        ("float16", [0, 0], 1e-12, [0, 0]),
        ("float32", [3e19, 4e19], 1e-12, [0.6, 0.8]),
        ("float64", [3e200, 4e200], 1e-12, [0.6, 0.8]),
        ("float32", [3e-30, 4e-30], 0, [0.6, 0.8]),
        ("float32", [0, 0], 0, [0, 0]),
    ],
)
def test_right_where_stock_is_wrong(dtype, x, epsilon, expected):
    x = tensor(x, dtype)
    tolerance = 2e-3 if dtype == "float16" else 1e-6
    np.testing.assert_allclose(tf_normops.l2_normalize(x, epsilon=epsilon), expected, tolerance)
    assert not np.allclose(tf.math.l2_normalize(x, epsilon=epsilon), expected, tolerance)


def test_distance_does_not_cancel():
    assert tf_normops.squared_l2_distance([[10000.0, 0]], [[10001.0, 0]]).numpy() == [[1]]


def test_scale_is_applied_before_the_projection():
    results = run_cross_channel([3, 4], [1, 2], [1, 1], "float64", epsilon=0)
    np.testing.assert_allclose(results["dx"], [-0.064, 0.048], 1e-12)
    np.testing.assert_allclose(results["dscale"], [0.6, 0.8], 1e-12)


def test_zero_scale_has_a_gradient():
    results = run_cross_channel([3, 4], [0, 0], [1, 1], "float32", epsilon=0)
    np.testing.assert_allclose(results["dscale"], [0.6, 0.8], 1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("epsilon", [0.0, 1e-70, 1e-12, 1e70])
def test_every_magnitude_of_input_against_every_magnitude_of_gradient(dtype, mode, epsilon):
    x, dy = reference.magnitude_grid(dtype, 61)
    check_l2(x, dtype, -1, epsilon, mode, dy)
    check_l2(x, dtype, -1, epsilon, mode, dy, norm=True)
    # The sum that is dscale would overflow on its way from the very largest gradients.
    check_cross_channel(x[:, :-3], dtype, -1, epsilon, mode, dy[:, :-3], scale=[20, 1, 3])


@pytest.mark.parametrize("shape", [(1, 2**25, 1), (1, 2**22, 2), (1, 2**18, 32)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_does_not_depend_on_length(shape, dtype):
    # Equal terms are the worst case of a running sum: its rounding errors all lean one way.
    x = tf.fill(shape, tf.constant(0.7, dtype))
    tolerance = 1e-6 if dtype == "float32" else 1e-12
    y = tf_normops.l2_normalize(x, 1).numpy()
    np.testing.assert_allclose([y.min(), y.max()], shape[1] ** -0.5, tolerance)
    distance = tf_normops.squared_l2_distance(x, tf.zeros_like(x))
    np.testing.assert_allclose(distance, float(x[0, 0, 0]) ** 2 * np.prod(shape), tolerance)


@pytest.mark.parametrize("shape", [(2**20, 3, 1), (2**16, 32, 1), (1, 2, 2**20)])
def test_summed_gradients_do_not_depend_on_the_count(shape):
    x = np.full(shape, 0.7)
    check_cross_channel(x, "float32", 1, dy=x)
    check_cross_channel(x, "float32", 1, dy=x, scale=2.0)
    x = reference.stored(x, "float32")
    dout = np.ones((len(x), 1))
    results = run_distance(x, x[:1] * 0, dout, "float32")
    reference.check_all(results, reference.squared_distance(x, x[:1] * 0, dout), "float32")


@pytest.mark.parametrize("length", [7, 31, 255, 4099])
def test_one_large_element_among_small_ones(length):
    x = np.full((1, length), 0.99 * 2.0**-12)
    x[0, 0] = 1
    check_l2(x, "float32")
    check_distance(x, x * 0, "float32")


@pytest.mark.parametrize("inner", [1, 32])
def test_cosine_whose_three_sums_all_round_towards_one(target, inner):
    """Each small term, or along a strided axis each sum of four, is lost beside the large one."""
    x = np.full((1, 128, inner), 0.99 * 2.0**-12)
    x[:, 4:] /= 2 if inner > 1 else 1
    y = -x
    x[:, 0] = y[:, 0] = 1
    check_cosine(x, y, "float32", 1)


def test_one_large_term_among_small_ones_in_a_summed_gradient(target):
    dy = np.full((8, 1, 2048), 0.99 * 2.0**-24)
    dy[:, :, 0] = 1
    check_cross_channel(np.ones_like(dy), "float32", 1, 0.0, dy=dy)


def test_bfloat16_rounds_to_nearest_even_and_keeps_every_nan(target):
    highs = np.arange(0x0100, 0x8000, dtype=np.uint32)[:, None] << 16
    bits = (highs | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel()
    scale = np.concatenate([bits, bits | 0x8000_0000]).view(np.float32)[:-3]
    # Each element is far below the least norm, 1, so the result is exactly scale * x.
    y = tf_normops.cross_channel_norm(
        tensor(np.full(len(scale), 2.0**-10), "bfloat16"), scale, 0, 1.0, epsilon_mode="max_norm"
    )
    with np.errstate(invalid="ignore"):
        expected = reference.stored(scale.astype(float) / 2**10, "bfloat16")
    normal_enough = ~(np.abs(scale) < 2.0**-116)
    np.testing.assert_array_equal(y.numpy().astype(float)[normal_enough], expected[normal_enough])


def test_epsilon_keeps_double_precision():
    _, norm = tf_normops.l2_normalize(
        tf.zeros(2, tf.float64), epsilon=0.1, epsilon_mode="max_norm", return_norm=True
    )
    np.testing.assert_allclose(norm, [0.1], 1e-15)


@pytest.mark.parametrize("mode", MODES)
def test_zero_vector_has_its_true_gradient(mode):
    dx = run_l2([0, 0], [1, -2], "float32", mode=mode)["dx"]
    np.testing.assert_allclose(dx, np.array([1, -2]) * (1e12 if mode == "max_norm" else 1e6), 1e-6)


@pytest.mark.parametrize(("dtype", "epsilon"), [("float16", 1e-12), *((d, 0) for d in DTYPES)])
def test_zero_vector_has_gradient_zero_where_the_inverse_does_not_fit(dtype, epsilon):
    results = run_l2([0, 0], [1e-3, -2], dtype, epsilon=epsilon)
    assert not results["y"].any()
    assert not results["dx"].any()


@pytest.mark.parametrize(
    ("dtype", "large"), [("float16", 100), ("float32", 1e37), ("float64", 1e307)]
)
def test_zero_vector_drops_only_the_elements_that_overflow(dtype, large):
    dx = run_l2([0, 0], [2, large], dtype, epsilon=1e-6)["dx"]
    np.testing.assert_allclose(dx, [2000, 0], 1e-6)
    # Loss scaling must still see a gradient that had already overflowed.
    assert not np.isfinite(run_l2([0, 0], [2, np.inf], dtype, epsilon=1e-6)["dx"][1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 3, 1), (9, 100, 1), (3, 20, 3), (3, 5, 50)])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", [0, 1])
def test_nan_and_inf_stay_in_their_own_vector(dtype, shape, poison, poisoned):
    def run(x, dy):
        distance = run_distance(x, dy, np.ones((len(x), 1)), dtype)["out"]
        return run_cross_channel(x, np.ones(shape[1]), dy, dtype, 1), distance[:, 0]

    inputs = [normal(shape, dtype), normal(shape, dtype, 1)]
    clean, clean_distance = run(*inputs)
    inputs[poisoned][1, -1, -1] = poison
    dirty, distance = run(*inputs)

    others = np.ones(shape, bool)
    others[1, :, -1] = False
    for name in ("y", "dx"):
        np.testing.assert_array_equal(dirty[name][others], clean[name][others])
    for name in ("y", "dx")[poisoned:]:
        assert not np.isfinite(dirty[name][1, :, -1].astype(float)).all()
    np.testing.assert_array_equal(np.delete(distance, 1), np.delete(clean_distance, 1))
    np.testing.assert_array_equal(float(distance[1]), poison)


def test_a_distance_that_does_not_fit_is_inf():
    for dtype, large in [("float16", 300), ("float32", 1e20), ("float64", 1e200)]:
        x = tensor([[large] * 700], dtype)
        assert tf_normops.squared_l2_distance(x, x * 0).numpy() == np.inf


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 3), (2, 3, 0), (0, 0, 0)])
def test_empty_tensors(dtype, shape):
    x = np.zeros(shape)
    check_l2(x, dtype, 1, 0.25, norm=True)
    check_l2(x, dtype, [0, 2], 0.25, "max_norm", norm=True)
    check_cross_channel(x, dtype, 1)
    check_cross_channel(x, dtype, 1, scale=2.0)
    check_distance(x, x, dtype, difference=True)
    check_distance(x, np.ones((1, *shape[1:])), dtype)


def test_empty_tensor_with_huge_other_axes():
    x = tf.zeros([0, 2**31 - 1, 2**31 - 1, 2**31 - 1])
    assert tf_normops.l2_normalize(x, None).shape == x.shape
    assert tf_normops.l2_normalize(x, 0).shape == x.shape


def test_the_checker_rejects_a_wrong_result():
    truth = reference.normalize([3, 4], 0, 0, "max_norm", "float32")["y"]
    for wrong in ([0.6, 0.800002], [0.6, np.nan], [0.6, np.inf]):
        with pytest.raises(AssertionError):
            truth.check(wrong, "float32")
