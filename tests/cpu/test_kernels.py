"""Every regime of the CPU kernels, on every SIMD target that this machine has."""

import hashlib

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    check_cosine,
    check_cross_channel,
    check_distance,
    check_l2,
    check_root_distance,
    normal,
    run_cross_channel,
    run_distance,
    run_python,
    tensor,
    with_gradients,
)
from reference import DTYPES, compute_dtype, with_outliers
from simd_targets import target as target

import tf_normops

# (outer, axis, inner)
REGIMES = {
    "rows": [(5, 32, 1), (70, 33, 1), (9, 255, 1), (300, 257, 1), (3, 1031, 1)],
    "long rows": [(1, 100_003, 1), (3, 40_001, 1), (9, 16_401, 1)],
    "short rows": [(count, n, 1) for n in (*range(1, 18), 24, 31) for count in (1, 1100 // n + 5)],
    "many short rows": [(40_001, 3, 1)],
    "columns": [(2, 5, 32), (70, 3, 49), (2, 67, 361), (1, 9, 1601), (4, 5, 2063), (1, 1, 40)],
    "tall columns": [(1, 3001, 45), (1, 600, 530)],
    "narrow": [(1, 2, 2), (301, 3, 2), (40, 7, 3), (9, 30, 5), (5, 17, 8), (7, 6, 17), (3, 33, 31)],
    "tall narrow": [(1, 50_001, 2), (3, 700, 3), (2, 1500, 25)],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", REGIMES)
def test_normalization(target, regime, dtype):
    for shape in REGIMES[regime]:
        x = normal(shape, dtype)
        check_l2(x, dtype, 1)
        check_cross_channel(x, dtype, 1)
        check_cosine(x, normal(shape, dtype, 3), dtype, 1)
        x = with_outliers(x, dtype)
        check_cosine(x, with_outliers(normal(shape, dtype, 3), dtype)[::-1], dtype, 1, 0.0)
        check_l2(x, dtype, 1, epsilon=0.0, norm=True)
        check_cross_channel(x, dtype, 1, epsilon=0.0, scale=1.5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", [name for name in REGIMES if "rows" in name])
def test_distance(target, regime, dtype):
    for shape in REGIMES[regime]:
        x, y = normal(shape, dtype, 0, 0.25), normal(shape, dtype, 1, 0.25)
        check_distance(x, y, dtype)
        check_root_distance(x, y[:1], dtype)
        check_distance(x[:1], y, dtype, difference=True)
        check_distance(x, y[:1], dtype, difference=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(8, 264, 1), (8, 3, 1), (1, 9, 1448), (8, 33, 1), (4, 7, 2)])
def test_outputs_that_are_stored_past_the_cache(target, shape, dtype):
    """They begin at 8 MiB. Each copy of a small input must give the bits that it gives alone."""

    def results(x, dy):
        y, dx, _ = with_gradients(
            lambda x, scale: tf_normops.cross_channel_norm(x, scale, 1, 0.0), [x, scale], [dy]
        )
        _, *sides = with_gradients(tf_normops.squared_l2_distance, [x, dy], [dy[:, :1, 0]])
        return y, dx, *sides

    scale = tensor(normal(shape[1], "float32"), compute_dtype(dtype))
    x, dy = (
        tensor(with_outliers(normal(shape, dtype), dtype), dtype),
        tensor(normal(shape, dtype, 1), dtype),
    )
    copies = [2**23 // x.numpy().nbytes + 1, 1, 1]
    for large, small in zip(
        results(tf.tile(x, copies), tf.tile(dy, copies)), results(x, dy), strict=True
    ):
        assert large.tobytes() == small.tobytes() * copies[0]


@pytest.mark.parametrize("regime", REGIMES)
def test_outputs_may_take_over_input_buffers(regime):
    def on_temporaries(step):
        # Inside a graph nothing else refers to a product, so TensorFlow offers its buffer.
        def run(inputs, gradients, one):
            forward_only = step([item * one for item in inputs], gradients)[0]
            return [forward_only, *step(inputs, [item * one for item in gradients])[1:]]

        return lambda inputs, gradients: tf.function(run)(inputs, gradients, tf.constant(1.0))

    for shape in REGIMES[regime][-3:]:
        x = with_outliers(normal(shape, "float32"), "float32")
        check_l2(x, "float32", 1, epsilon=0.0, run=on_temporaries)
        check_cross_channel(x, "float32", 1, epsilon=0.0, run=on_temporaries)


def digest():
    bits = hashlib.sha256()
    for shape in [
        (1, 300_001, 1),
        (3, 70_001, 1),
        (900, 257, 1),
        (90_001, 3, 1),
        (2, 600, 530),
        (1, 512, 1444),
    ]:
        x, dy = normal(shape, "float32"), normal(shape, "float32", 1)
        points = x.ravel()[: 20 * 9000].reshape(-1, 20).astype(np.float32)
        for results in (
            run_cross_channel(x, normal(shape[1], "float32"), dy, "float32", 1),
            run_cross_channel(with_outliers(x, "float32"), 2.0, dy, "float32", 1, 0.0),
            {"all": tf_normops.pairwise_distance(points[:70], points).numpy()},
            {
                "nearest": tf_normops.nearest_neighbors(points[:2].round(), points.round(), 3)[
                    1
                ].numpy()
            },
            {
                "cosine": tf_normops.cosine_similarity(
                    tensor(x, "float32"), tensor(dy, "float32"), 1
                ).numpy()
            },
            run_distance(x, dy[:1], dy[:, :1, 0], "float32"),
        ):
            for result in results.values():
                bits.update(result.tobytes())
    return bits.hexdigest()


@pytest.mark.parametrize("threads", ["1", "2", "7"])
def test_same_bits_with_any_number_of_threads(threads):
    code = "import test_kernels; print(test_kernels.digest())"
    assert run_python(code, TF_NUM_INTRAOP_THREADS=threads).strip() == digest()
