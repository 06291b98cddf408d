"""pairwise_logsumexp: every regime of the kernel and of the stock form."""

import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from gpu_route import with_limits
from harness import eagerly, peak_megabytes, tensor, with_gradients
from loss_reference import check_logsumexps, logsumexp_case
from op_table import custom_ops
from simd_targets import target as target

import tf_normops
from tf_normops import pairwise_logsumexp
from tf_normops._ops.loss.pairwise_logsumexp import logsumexps

pytestmark = pytest.mark.full


@pytest.fixture
def small_blocks(form):
    with with_limits(max_kept_logits=10, block_logits=10):
        yield


def check(shape, dtype, run=eagerly):
    inputs = logsumexp_case(np.random.default_rng(shape), *shape)
    floats, upstream = ([tensor(item, dtype) for item in part] for part in (inputs[:3], inputs[6:]))
    others = [tf.constant(item) for item in inputs[3:6]]
    results = with_gradients(lambda *floats: logsumexps(*floats, *others), floats, upstream, run)
    check_logsumexps(results, inputs, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kernel(target, dtype):
    """By rows; in groups and blocks; with each width of strip; with saved products; empty."""
    for shape in [(3, 70, 20), (1200, 1100, 3), (101, 45, 115), (99, 530, 300), (2, 9, 256)]:
        check(shape, dtype)
    for shape in [(0, 3, 2), (3, 0, 2), (3, 2, 0)]:
        check(shape, dtype)


@pytest.mark.parametrize("run", [eagerly, tf.function, tf.function(jit_compile=True)])
@pytest.mark.parametrize("shape", [(5, 7, 3), (2101, 2003, 3)])
def test_the_stock_form_whole_and_in_blocks(run, shape):
    with tf_normops.portable():
        check(shape, "float64", run)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_second_derivatives_of_the_blocks_at_sizes_unknown_while_tracing(jit_compile):
    def second(x, y):
        with tf.GradientTape() as outer:
            outer.watch([x, y])
            with tf.GradientTape() as inner:
                inner.watch([x, y])
                loss = tf.reduce_sum(
                    tf_normops.losses.info_nce_loss(x, y, 0.5, symmetric=True) ** 2
                )
            size = sum(tf.reduce_sum(gradient**2) for gradient in inner.gradient(loss, [x, y]))
        return outer.gradient(size, [x, y])

    specs = [tf.TensorSpec([None, 3], tf.float64)] * 2
    with tf_normops.portable():
        traced = tf.function(second, specs, jit_compile=jit_compile).get_concrete_function()
    assert not custom_ops(traced)
    for rows in (5, 0):
        inputs = [tf.random.normal((rows, 3), dtype=tf.float64) for _ in "xy"]
        for result, expected in zip(traced(*inputs), second(*inputs), strict=True):
            np.testing.assert_allclose(result, expected, 1e-9, 1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_a_gradient_through_vectorized_map_of_the_blocks(small_blocks, traced, form):
    def mapped(x, y):
        return tf.vectorized_map(lambda rows: pairwise_logsumexp(rows, y), x)

    def plain(x, y):
        return tf.reduce_logsumexp(tf.matmul(x, y, transpose_b=True), -1)

    inputs = [tf.random.normal(shape, dtype=tf.float64) for shape in [(2, 7, 3), (5, 3)]]
    found = with_gradients(mapped, inputs, None, tf.function if traced else lambda step: step)
    for result, expected in zip(found, with_gradients(plain, inputs, None), strict=True):
        np.testing.assert_allclose(result, expected, 1e-9, 1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_forward_mode_through_the_blocks(small_blocks, traced, form):
    def derivative(function, x, y):
        with tf.autodiff.ForwardAccumulator([x, y], [tf.cos(x), y]) as accumulator:
            result = function(x, y)
        return accumulator.jvp(result)

    def plain(x, y):
        return tf.reduce_logsumexp(tf.matmul(x, y, transpose_b=True), -1)

    inputs = [tf.random.normal(shape, dtype=tf.float64) for shape in [(7, 3), (5, 3)]]
    found = (tf.function(derivative) if traced else derivative)(pairwise_logsumexp, *inputs)
    np.testing.assert_allclose(found, derivative(plain, *inputs), 1e-9, 1e-12)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_mask_on_every_key_changes_no_gradient(in_blocks, request, form):
    if in_blocks:
        request.getfixturevalue("small_blocks")
    inputs = [tf.random.normal((rows, 5)) for rows in (7, 256)]
    expected = with_gradients(pairwise_logsumexp, inputs, None)[1:]
    bias = tf.fill([256], -1e9)
    result, *found = with_gradients(lambda *x: pairwise_logsumexp(*x, bias=bias), inputs, None)
    np.testing.assert_array_equal(result, -1e9)
    for gradient, value in zip(found, expected, strict=True):
        np.testing.assert_allclose(gradient, value, 1e-5, 1e-6)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("offset", [-1e9, 3e4, 1e30])
def test_shares_sum_to_one_whatever_the_offset(offset, in_blocks, request, form):
    """The offset is in the products here, and in the columns' sums too."""
    if in_blocks:
        request.getfixturevalue("small_blocks")
    x, y = tf.fill([7, 1], offset), tf.ones((256, 1))
    others = [tf.zeros(7, tf.int64), tf.ones(256, tf.int64), tf.ones(7, tf.bool)]
    for output, count in enumerate((7, 256)):
        _, dx = with_gradients(lambda x, i=output: logsumexps(x, y, None, *others)[i], [x], None)
        np.testing.assert_allclose(dx, count / 7, 1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_logits_that_keep_rising_or_falling(order, form):
    y = np.float32(np.arange(3000)[::order, None] * 3)
    result = pairwise_logsumexp(np.float32([[1], [-1]] * 3), y)
    np.testing.assert_allclose(result, np.array([8997, 0] * 3) - np.log1p(-np.exp(-3)), 1e-6)


def test_a_long_sum_of_equal_terms_keeps_its_digits():
    y = np.float32(np.resize([0.0] + [-0.3] * 999, (10**6, 1)))
    expected = np.log(np.exp(y.astype(float)).sum())
    np.testing.assert_allclose(pairwise_logsumexp(tf.ones((5, 1)), y), [expected] * 5, 0, 2e-6)


@pytest.mark.parametrize("rows", [2, 9])
def test_nan_stays_in_its_row_and_a_pair_left_out_adds_none(rows, form):
    x, y = np.ones((rows, 20), np.float32), np.ones((37, 20), np.float32)
    x[0] = y[3] = np.nan
    result = pairwise_logsumexp(x, y, x_ids=[3] * rows, y_ids=np.arange(37))
    np.testing.assert_allclose(result, [np.nan] + [20 + np.log(36)] * (rows - 1), 1e-6)


def test_the_scale_has_a_gradient_and_16_bits_give_float32(form):
    x, scale = tensor([[300, 400]], "float16"), tf.constant(2.0)
    result, dscale = with_gradients(lambda scale: pairwise_logsumexp(x, x, scale), [scale], None)
    assert result.dtype == np.float32 and (result, dscale) == (500_000, 250_000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x_ids": [0, 1]}, ValueError, "they go together"),
        ({"x_ids": [0.0, 1.0], "y_ids": [0, 1]}, TypeError, "x_ids has dtype float32"),
        ({"x_ids": [0, 1], "y_ids": [0]}, ValueError, r"y_ids has shape \(1,\)"),
        ({"bias": [0.0] * 3}, ValueError, r"bias has shape \(3,\)"),
        ({"scale": [1.0, 2.0]}, ValueError, r"scale has shape \(2,\)"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        pairwise_logsumexp(tf.eye(2), tf.eye(2), **options)


@pytest.mark.parametrize(
    ("scope", "rows", "megabytes"),
    [("contextlib.nullcontext", 32_768, 300), slow("tf_normops.portable", 8192, 500)],
)
def test_memory(scope, rows, megabytes):
    """The logits would take 4,096 and 1,024 MB."""
    setup = f"import contextlib; inputs = [tf.random.normal((n, 128)) for n in ({rows}, 32_768)]"
    setup += "; loss = tf_normops.losses.info_nce_loss"
    step = f"with {scope}(): with_gradients(loss, inputs, None, tf.function)"
    assert peak_megabytes(setup, step) < megabytes
