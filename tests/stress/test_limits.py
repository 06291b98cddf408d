"""Tensors past 2^31 elements, memory that runs out, and memory that must not grow."""

import numpy as np
import pytest
import reference
import tensorflow as tf
from effort import FULL
from harness import tensor, with_gradients
from processes import run_python
from reference import normal

import tf_normops

pytestmark = pytest.mark.full

PAST_INT32 = 2**31 + 2**11


def large(test):
    """Up to 14 GB, so one at a time."""
    return pytest.mark.xdist_group("large")(
        pytest.mark.skipif(not FULL, reason="`make stress` runs it")(test)
    )


def ends(flat_or_not):
    flat = tf.reshape(flat_or_not, [-1])
    return np.concatenate([flat[:512], flat[-512:]])


def twos_then_fours(shape):
    """float16, and 4 in the last 2^10 elements only, so that a wrapped index would show."""
    parts = [(PAST_INT32 - 2**10, 2), (2**10, 4)]
    filled = [tf.fill(tf.constant([size], tf.int64), np.float16(value)) for size, value in parts]
    return tf.reshape(tf.concat(filled, 0), tf.constant(shape, tf.int64))


# It comes first, since oneDNN's allocator keeps the others' smaller blocks and cannot join them.
@large
def test_more_than_two_to_the_31_distances():
    x = normal((46_342, 2), "float32")
    matrix = tf_normops.pairwise_distance(tensor(x, "float32"))
    for end in (slice(1), slice(-1, None)):
        reference.pairwise(x[end], x, "euclidean").check(matrix[end], "float32")


@large
@pytest.mark.parametrize(
    ("shape", "first", "last"),
    [
        ((PAST_INT32 // 1024, 1024, 1), 1 / 32, 1 / 32),
        ((PAST_INT32 // 4, 4, 1), 1 / 2, 1 / 2),
        ((1, 4, PAST_INT32 // 4), 1 / 2, 4 / 28**0.5),
        ((1, PAST_INT32, 1), PAST_INT32**-0.5, 2 * PAST_INT32**-0.5),
    ],
    ids=["rows", "short rows", "columns", "one vector"],
)
def test_normalization_past_two_to_the_31_elements(shape, first, last):
    x = twos_then_fours(shape)
    y = ends(tf_normops.cross_channel_norm(x, 1000.0, 1))
    np.testing.assert_allclose(y, 1000 * np.repeat([first, last], 512), 1e-3)
    # The gradient of the norm is the direction.
    dnorm = tf.fill([shape[0], 1, shape[2]], 1000.0)
    dx = tf_normops._runtime.library.ops.normops_l2_normalize_grad(
        x, x, [dnorm], 1, 1, "0", "max_norm"
    )
    np.testing.assert_allclose(ends(dx), y, 2e-3)


@large
@pytest.mark.parametrize("shape", [(PAST_INT32 // 4, 4, 1), (1, 1, PAST_INT32)], ids=str)
def test_batch_norm_past_two_to_the_31_elements(shape):
    y, _, variance = tf_normops.batch_norm(
        twos_then_fours(shape), axis=1, epsilon=0.0, return_moments=True
    )
    share = 2**10 / PAST_INT32
    np.testing.assert_allclose(variance, 4 * share, 1e-5)
    np.testing.assert_allclose(ends(y), np.repeat([-(share**0.5), share**-0.5], 512), 1e-3)


@large
def test_distance_and_cosine_past_two_to_the_31_elements():
    x = twos_then_fours((PAST_INT32 // 1024, 1024))
    row = tensor(np.resize([0, 2], (1, 1024)), "float16")
    with tf.GradientTape() as tape:
        tape.watch(x)
        squares = tf_normops.squared_l2_distance(x, row)
    np.testing.assert_array_equal(ends(squares)[[0, -2, -1]], [2048, 2048, 10240])
    np.testing.assert_array_equal(ends(tape.gradient(squares, x))[[0, 1, -2, -1]], [4, 0, 8, 4])
    np.testing.assert_array_equal(ends(tf_normops.cosine_similarity(x, x)), 1)
    distance, index = tf_normops.nearest_neighbors(x[:1] + 3, x)
    assert (distance, index) == (32, len(x) - 1)


LIMIT_MEMORY = """
import resource, pytest, tensorflow as tf, tf_normops

def allow_only(more):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))

def exhausted(call):
    with pytest.raises(tf.errors.ResourceExhaustedError) as error:
        call()
    assert tf_normops.pairwise_distance([[0.0], [3.0]])[0, 1] == 3
    return error.value.message
"""


def test_an_output_too_large_to_allocate():
    run_python(
        LIMIT_MEMORY
        + """
x, empty = tf.ones((2**20, 1)), tf.zeros((2**30, 0))
allow_only(2**34)  # whatever this machine would overcommit
for call in [
    lambda: tf_normops.pairwise_distance(x),
    lambda: tf_normops.pairwise_distance(empty),
    lambda: tf_normops.nearest_neighbors(x, x, 2**20),
    lambda: tf_normops.l2_normalize(tf.zeros((2**20, 2**20, 0)), return_norm=True),
]:
    exhausted(call)
    exhausted(tf.function(call))
exhausted(lambda: tf.function(tf_normops.pairwise_distance, jit_compile=True)(x))
""",
        TF_ENABLE_ONEDNN_OPTS="0",  # whose allocator waits 10 s before each refusal
    )


def test_working_memory_too_large_to_allocate():
    """Each thread needs a float32 copy of a few points, here of 256 MiB each."""
    run_python(
        LIMIT_MEMORY
        + """
x = tf.ones((2, 1, 2**26), tf.float16)
compiled = tf.function(tf_normops.pairwise_distance, jit_compile=True)
compiled(x)
allow_only(2**27)
for function in (tf_normops.pairwise_distance, compiled):
    assert "working memory" in exhausted(lambda: function(x))
"""
    )


def call_every_kernel(times):
    """Every kernel, with threads and outliers. No errors: TensorFlow leaks with each of its own."""
    x = tensor(reference.with_outliers(normal((24, 40), "float32"), "float32"), "float32")
    large = tf.tile(x, [80, 1])

    def everything(x):
        rows = tf_normops.l2_normalize(x, 0, 0.0) + tf_normops.cross_channel_norm(x, x[0])
        rows += tf_normops.layer_norm(x) + tf_normops.rms_norm(x) + tf_normops.group_norm(x, 4)
        rows += tf_normops.batch_norm(x, activation="silu")
        rows = tf_normops.squared_l2_distance(rows, x[:1]) + tf_normops.l2_distance(rows, x)
        rows += tf_normops.cosine_similarity(x, x)[:, None] + tf_normops.pairwise_distance(x)
        rows += (
            tf_normops.pairwise_logsumexp(x, x)[:, None]
            + tf_normops.nearest_neighbors(x, metric="dot")[0]
        )
        rows += tf_normops.losses.triplet_semihard_loss(np.arange(24) % 5, tf.tanh(x))
        return rows + tf_normops.nearest_neighbors(x)[0]

    @tf.function
    def step(x):
        return tf.gradients(everything(x), x), tf_normops.squared_l2_distance(large, x[:1])

    compiled = tf.function(tf_normops.l2_normalize, jit_compile=True)
    for time in range(times):
        step(x), compiled(x), tf_normops.l2_normalize(x)
        if time % 100 == 0:
            with_gradients(everything, [x], None)
        yield


def test_memory_does_not_grow():
    calls = 100_000 if FULL else 5000
    grown = run_python(
        f"""
        import ctypes, gc, itertools, sys, test_limits

        class Usage(ctypes.Structure):  # glibc's mallinfo2
            _fields_ = [("fields", ctypes.c_size_t * 10)]

        def allocated_after(calls):
            for _ in itertools.islice(steps, calls):
                pass
            gc.collect()
            sys._clear_type_cache()  # which takes thousands of calls to fill
            usage = ctypes.CFUNCTYPE(Usage)(("mallinfo2", ctypes.CDLL(None)))().fields
            return usage[4] + usage[7]  # mapped, and in the heap

        steps = test_limits.call_every_kernel(1001 + {calls})
        print(-allocated_after(1000) + allocated_after({calls}))
        """,
        PYTHONMALLOC="malloc",
    )
    # Half of the least that a leak in every call could take.
    assert int(grown) < 16 * calls
