"""The op behind the softmax losses, and what it and the mining op spend on gradients."""

import numpy as np
import pytest
import tensorflow as tf
from harness import counter, tensor, with_gradients
from loss_reference import check_cross_entropy, cross_entropy_case
from reference import DTYPES, compute_dtype, normal
from simd_targets import softmax_target  # noqa: F401

from tf_normops import losses
from tf_normops._ops.loss.cross_entropy import _CROSS_ENTROPY

pytestmark = pytest.mark.kernels


def run(case, normalize, dlosses, dtype):
    values, wide = list(case.values()), compute_dtype(dtype)
    floats = [tensor(value, dtype if i < 2 else wide) for i, value in enumerate(values[:6])]
    return with_gradients(
        lambda *floats: _CROSS_ENTROPY(*floats, *map(tf.constant, values[6:]), normalize=normalize),
        floats,
        [tensor(dlosses, wide)],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_square_and_many_blocks(dtype, softmax_target):  # noqa: F811
    rng, before = np.random.default_rng(0), counter("bfloat16_sweeps")
    for i, shape in enumerate(
        [(1, 3, 1), (97, 5, 33), (17, 1100, 81), (2500, 1100, 7), (99, 200, 300)]
    ):
        case = cross_entropy_case(rng, *shape, dtype)
        for dlosses in (np.full(shape[0], 0.25), rng.random(shape[0])):
            results = run(case, i % 2 == 0, dlosses, dtype)
            check_cross_entropy(results, case, i % 2 == 0, dlosses, dtype)
    by_pairs = (dtype, softmax_target) == ("bfloat16", "AVX3_ZEN4")
    assert (counter("bfloat16_sweeps") > before) == by_pairs


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_very_long_points(dtype):
    case = cross_entropy_case(np.random.default_rng(0), 3, 4, 70_001, dtype)
    check_cross_entropy(run(case, True, np.ones(3), dtype), case, True, np.ones(3), dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_size_of_a_normalised_point_changes_only_its_own_gradient(dtype):
    case = cross_entropy_case(np.random.default_rng(0), 5, 5, 40, dtype)
    sizes = 2.0 ** (np.array([[-100], [-21], [0], [21], [100]]) * (6 if dtype == "float64" else 1))
    results = run(case | {"x": case["x"] * sizes, "y": case["y"] / sizes}, True, np.ones(5), dtype)
    results[1:3] = results[1].astype(float) * sizes, results[2].astype(float) / sizes
    check_cross_entropy(results, case, True, np.ones(5), dtype)


def test_a_normalised_point_of_one_coordinate_has_no_gradient():
    case = cross_entropy_case(np.random.default_rng(0), 50, 50, 1, "float32")
    _, dx, dy, *_ = run(case | {"x": case["x"] / 2**15}, True, np.ones(50), "float32")
    np.testing.assert_array_equal([dx, dy], 0)


LABELS = np.arange(12) % 3
LOSSES = {
    "InfoNCE": lambda x: losses.info_nce_loss(x, x + 1, sample_weight=LABELS),
    "InfoNCELoss": lambda x: losses.InfoNCELoss()(LABELS, tf.stack([x, x + 1, -x], 1), LABELS),
    "SupCon": lambda x: losses.supcon_loss(LABELS, x),
    "ArcFace": lambda x: losses.arcface_loss(LABELS, x, x[:3] + 1),
    "semi-hard": lambda x: losses.triplet_semihard_loss(LABELS, x),
    "lifted": lambda x: losses.lifted_struct_loss(LABELS, x),
}
MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "XLA": lambda f: tf.function(f, jit_compile=True),
}
X = tensor(normal((12, 5), "float32"), "float32")


def sweeps(function):
    """How many were with gradients and how many without, and the function's result."""
    names = "gradient_sweeps", "value_sweeps"
    before, result = [counter(name) for name in names], function(X)
    return [counter(name) - count for name, count in zip(names, before, strict=True)], result


def by_tape(loss):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            mean = tf.reduce_mean(loss(x))
        return tape.gradient(mean, x)

    return gradient


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LOSSES)
def test_a_call_makes_one_sweep_and_pays_only_for_a_gradient_that_is_taken(name, mode):
    loss, wrap = LOSSES[name], MODES[mode]
    assert sweeps(wrap(loss))[0] == [0, 1]
    steps = [wrap(by_tape(loss)), by_tape(wrap(loss)), tf.function(by_tape(wrap(loss)))]
    if mode != "eager":
        steps.append(wrap(lambda x: tf.gradients(tf.reduce_mean(loss(x)), x)[0]))
    for step in steps:
        counts, gradient = sweeps(step)
        assert counts == [1, 0]
        np.testing.assert_allclose(gradient, by_tape(loss)(X), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["InfoNCE", "semi-hard"])
def test_a_model_that_was_saved_for_serving_can_be_trained(name, tmp_path):
    module = tf.Module()
    module.loss = tf.function(LOSSES[name], [tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert sweeps(loaded.loss)[0] == [0, 1]
    counts, gradient = sweeps(by_tape(loaded.loss))
    assert counts == [1, 0]
    np.testing.assert_allclose(gradient, by_tape(LOSSES[name])(X), 1e-4, 1e-5)


def test_an_unexpected_gradient_costs_one_more_sweep():
    assert sweeps(by_tape(lambda x: LOSSES["InfoNCE"](x) ** 2))[0] == [2, 0]
