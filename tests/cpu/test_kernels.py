"""Every regime of the CPU kernels, on every SIMD target that this machine has."""

import functools
import hashlib
import itertools
import zlib

import numpy as np
import pytest
import tensorflow as tf
from harness import (
    check_batch_norm,
    check_batch_norm_by_given_moments,
    check_cosine,
    check_cross_channel,
    check_distance,
    check_group_norm,
    check_l2,
    check_layer_norm,
    check_root_distance,
    counter,
    normal,
    run_cross_channel,
    run_distance,
    tensor,
    with_gradients,
)
from processes import run_forked
from reference import (
    ACTIVATIONS,
    DTYPES,
    compute_dtype,
    with_hard_channels,
    with_hard_moments,
    with_outliers,
)
from simd_targets import target as target

import tf_normops

pytestmark = pytest.mark.full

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
@pytest.mark.parametrize("regime", REGIMES)
def test_layer_norm(target, regime, dtype):
    for shape in REGIMES[regime]:
        check_layer_norm(with_hard_moments(normal(shape, dtype), dtype), dtype, [1], 0.0)


# (samples, rows, channels, inner), and the groups
CHANNEL_REGIMES = {
    "channels last": [((7, 49, 96, 1), 32), ((2, 600, 67, 1), 1), ((6, 9, 2100, 1), 3)],
    "rows abreast": [((6, 1024, 3, 1), -1), ((7, 375, 20, 1), 5), ((2, 1031, 4, 1), 2)],
    "channels first": [((7, 1, 12, 49), 4), ((2, 1, 10, 4099), 5), ((50, 1, 8, 3), -1)],
    "one large sample": [((1, 5000, 32, 1), 8), ((1, 1, 2, 70_001), 1)],
    "channels between": [((6, 5, 6, 33), 3), ((6, 70, 4, 2), 2), ((300, 1, 24, 1), 2)],
    "a group in strips": [((6, 2, 4202, 1), 2), ((6, 1, 2100, 17), 1)],
}


def activations_in_turn(target, regime, dtype):
    """Each case begins at another one, so that all meet every target, layout and type."""
    first = zlib.crc32(target.encode()) + list(CHANNEL_REGIMES).index(regime) + DTYPES.index(dtype)
    return itertools.islice(itertools.cycle(ACTIVATIONS), first % len(ACTIVATIONS), None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", CHANNEL_REGIMES)
def test_group_norm(target, regime, dtype):
    activations = activations_in_turn(target, regime, dtype)
    for shape, groups in CHANNEL_REGIMES[regime]:
        x = with_hard_moments(normal(shape, dtype), dtype)
        check_group_norm(x, dtype, groups, 2, 0.0, activation=next(activations))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", CHANNEL_REGIMES)
def test_batch_norm(target, regime, dtype):
    activations = activations_in_turn(target, regime, dtype)
    for shape, _ in CHANNEL_REGIMES[regime]:
        x = with_hard_channels(normal(shape, dtype), dtype, 2)
        check_batch_norm(x, dtype, 2, 0.0, activation=next(activations))
    check_batch_norm_by_given_moments(normal(shape, dtype), dtype, 2, activation=next(activations))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(8, 264, 1), (64, 3, 1), (1, 9, 1448), (5, 2, 33)])
def test_a_batch_norm_that_is_stored_past_the_cache(target, shape, dtype):
    def normalized(x):
        moments = tf.range(shape[1], dtype=tf.float32), tf.ones(shape[1])
        return tf_normops.batch_norm(x, axis=1, moments=moments).numpy().tobytes()

    x = tensor(normal(shape, dtype), dtype)
    copies = 24 * 2**20 // x.numpy().nbytes + 1
    before = counter("streamed_tasks")
    assert normalized(tf.tile(x, [copies, 1, 1])) == normalized(x) * copies
    is_aligned = shape[2] != 33 and not (target.startswith("SSE") and x.dtype.size == 2)
    assert (counter("streamed_tasks") > before) == is_aligned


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
@pytest.mark.parametrize("shape", [(8, 264, 1), (8, 3, 1), (1, 9, 1448)])
def test_outputs_that_are_stored_past_the_cache(target, shape, dtype):
    """They begin at 24 MiB. Each copy of a small input must give the bits that it gives alone."""

    def results(x, dy):
        y, dx, _ = with_gradients(
            lambda x, scale: tf_normops.cross_channel_norm(x, scale, 1, 0.0), [x, scale], [dy]
        )
        _, *sides = with_gradients(tf_normops.squared_l2_distance, [x, dy], [dy[:, :1, 0]])
        return y, dx, *sides

    scale = tensor(normal(shape[1], "float32"), compute_dtype(dtype))
    x = tensor(with_outliers(normal(shape, dtype), dtype), dtype)
    dy = tensor(normal(shape, dtype, 1), dtype)
    copies = [24 * 2**20 // x.numpy().nbytes + 1, 1, 1]
    before = counter("streamed_tasks")
    expected = results(x, dy)
    assert counter("streamed_tasks") == before
    for large, small in zip(
        results(tf.tile(x, copies), tf.tile(dy, copies)), expected, strict=True
    ):
        assert large.tobytes() == small.tobytes() * copies[0]
    # Four lanes of 16 bits are less than the least that can be streamed.
    too_narrow = target.startswith("SSE") and x.dtype.size == 2
    assert (counter("streamed_tasks") == before) == too_narrow


def taking_over(function, temporary):
    """function(a tensor that nothing else refers to), which must have written over that tensor."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        given, trace = v1.placeholder(tf.float32), v1.RunMetadata()
        output = function(tf.negative(given, "temporary"))
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        result = session.run(output, {given: -temporary}, options, trace)
    addresses = {
        node.node_name: node.output[0].tensor_description.allocation_description.ptr
        for node in trace.step_stats.dev_stats[0].node_stats
        if node.output
    }
    assert addresses[output.op.name] == addresses["temporary"]
    return result


@pytest.mark.parametrize("regime", REGIMES)
def test_outputs_take_over_input_buffers(regime):
    for shape in REGIMES[regime][-2:]:
        x = np.float32(with_outliers(normal(shape, "float32"), "float32"))
        dy, scale = np.float32(normal(shape, "float32", 1)), np.float32(normal(shape[1], "float32"))
        for function in (
            lambda x: tf_normops.l2_normalize(x, 1, 0.0),
            lambda x, scale=scale: tf_normops.cross_channel_norm(x, scale, 1, 0.0),
        ):

            def gradient(dy, x=x, function=function):
                x = tf.constant(x)
                return tf.gradients(function(x), x, dy)[0]

            y, dx = with_gradients(function, [tf.constant(x)], [tf.constant(dy)])
            np.testing.assert_array_equal(taking_over(function, x), y)
            np.testing.assert_array_equal(taking_over(gradient, dy), dx)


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
        nearest = tf_normops.nearest_neighbors(points[:2].round(), points.round(), 3)[1]
        cosines = tf_normops.cosine_similarity(tensor(x, "float32"), tensor(dy, "float32"), 1)
        for results in (
            run_cross_channel(x, normal(shape[1], "float32"), dy, "float32", 1),
            run_cross_channel(with_outliers(x, "float32"), 2.0, dy, "float32", 1, 0.0),
            {"all": tf_normops.pairwise_distance(points[:70], points).numpy()},
            {"nearest": nearest.numpy(), "cosine": cosines.numpy()},
            run_distance(x, dy[:1], dy[:, :1, 0], "float32"),
        ):
            for result in results.values():
                bits.update(result.tobytes())
        for function in (
            lambda x, scale: tf_normops.batch_norm(x, scale, axis=1, activation="silu"),
            lambda x, scale: tf_normops.group_norm(x, 1, scale, axis=1),
        ):
            inputs = [tensor(item, "float32") for item in (x, dy[0, :, 0])]
            for result in with_gradients(function, inputs, [tensor(dy, "float32")]):
                bits.update(result.tobytes())
    points = tensor(normal((700, 40), "float32"), "float32")
    semihard, lifted = tf_normops.losses.triplet_semihard_loss, tf_normops.losses.lifted_struct_loss
    for loss, classes in [(semihard, 2), (semihard, 9), (lifted, 9)]:
        of_points = functools.partial(loss, np.arange(700) % classes)
        for result in with_gradients(of_points, [points], None):
            bits.update(result.tobytes())
    keys = tensor(normal((9000, 40), "float32", 1), "float32")
    both_ways = functools.partial(tf_normops.losses.info_nce_loss, symmetric=True)
    results = with_gradients(both_ways, [keys[:1500], keys[-1500:]], None)
    for metric in ("euclidean", "dot"):
        results += tf_normops.nearest_neighbors(points[:300], keys, 5, metric)
    for result in results:
        bits.update(np.asarray(result).tobytes())
    return bits.hexdigest()


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_same_bits_with_any_number_of_threads(threads):
    code = f"""
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads({threads})
        import test_kernels

        print(test_kernels.digest())
        """
    assert run_forked(code).strip() == digest()
