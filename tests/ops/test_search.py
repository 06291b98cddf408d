"""The int8 screen and the shortlist against plain float search, and what retrieval asks of both."""

import hashlib

import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import counter, run_python, tensor, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import normal
from simd_targets import screen_target as screen_target

import tf_normops
from tf_normops import nearest_neighbors
from tf_normops._ops.metrics import SEARCH_METRICS
from tf_normops._ops.nearest_neighbors import ENCODE_KEYS

every_metric = pytest.mark.parametrize("metric", SEARCH_METRICS)

# From standard normal points of low rank, on which the screen pays, to points made to defeat it.
KINDS = {
    "ordinary": lambda x, rng: x,
    "near ties": lambda x, rng: x[rng.integers(40, size=len(x))] * (1 + 1e-3 * rng.random(x.shape)),
    "duplicates": lambda x, rng: (
        x[rng.integers(300, size=len(x))] * (rng.random((len(x), 1)) > 0.01)
    ),
    "one huge coordinate": lambda x, rng: x * np.where(np.arange(x.shape[1]) == 5, 300, 1),
    "mixed scales": lambda x, rng: x * 10.0 ** rng.integers(-12, 13, (len(x), 1)),
    "far clusters": lambda x, rng: x + rng.choice([-1000, 0, 1000], (len(x), 1)),
    # Every code is 127 or -127, or has the largest error that rounding can give.
    "flat": lambda x, rng: np.sign(x[:, :1] + x / 4),
    "halfway": lambda x, rng: np.hstack([x[:, :1] * 0 + 127, np.round(x[:, 1:] * 2) + 0.49]),
}


def points(kind, queries, keys, length, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((queries + keys, 4)) @ rng.standard_normal((4, length))
    return np.split(KINDS[kind](x, rng).astype(np.float32), [queries])


def check_against_float64(found, queries, keys, metric):
    """The float64 search has no screen, and distances far finer than the tolerance."""
    distances, indices = (item.numpy() for item in found)
    queries, keys = queries.astype(float), keys.astype(float)
    best, best_indices = nearest_neighbors(queries, keys, indices.shape[1], metric)
    for i, query in enumerate(queries):
        truth = reference.pairwise(
            query[None], keys[[*indices[i], *best_indices[i].numpy()]], metric
        )
        own, others = np.split(truth.size[0], 2)
        reference.Truth(np.split(truth.value[0], 2)[0], own, truth.tolerance).check(
            distances[i], "float32"
        )
        reference.Truth(best[i].numpy(), np.maximum(own, others), truth.tolerance).check(
            distances[i], "float32"
        )
        for place, index in enumerate(indices[i]):
            twins = np.flatnonzero(keys[:index, -1] == keys[index, -1])
            assert {t for t in twins if (keys[t] == keys[index]).all()} <= set(indices[i, :place])


@every_metric
def test_the_screen_runs_on_every_target(screen_target, metric):
    for kind in ("ordinary", "flat", "halfway"):
        queries, keys = points(kind, 37, 3000, 75, 0)
        index = tf_normops.layers.NearestNeighbors(3, metric)
        index.add(keys)
        for search, rows in [
            (lambda q, keys=keys: nearest_neighbors(q, keys, 3, metric), 37),
            (index, 2),
        ]:
            before = counter("screened_tasks")
            check_against_float64(search(queries[:rows]), queries[:rows], keys, metric)
            assert (
                counter("screened_tasks") > before
                or kind != "ordinary"
                or (rows > 2 and screen_target.startswith("NEON"))
            )


@settings(max_examples=80)
@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from(SEARCH_METRICS),
    st.sampled_from([1, 3, 9, 33]),
    st.integers(32, 150),
    st.integers(1, 12),
    st.integers(0, 2**32),
    st.sampled_from(["function", "layer", "stock"]),
)
def test_data_made_to_defeat_a_shortcut(kind, metric, rows, length, k, seed, way):
    queries, keys = points(kind, rows, 4000, length, seed)
    if way == "layer":
        index = tf_normops.layers.NearestNeighbors(k, metric)
        index.add(keys)
        found = index(queries)
    elif way == "stock":
        with tf_normops.portable():
            found = nearest_neighbors(queries, keys, k, metric)
    else:
        found = nearest_neighbors(queries, keys, k, metric)
    check_against_float64(found, queries, keys, metric)


@every_metric
def test_keys_and_queries_that_have_no_codes(metric, form):
    queries, keys = points("ordinary", 12, 3000, 40, 0)
    keys[2500], keys[2600], keys[2700], queries[1] = (
        np.nan,
        queries[0] * 1e12,
        queries[2] * 1e-25,
        np.nan,
    )
    queries[3], queries[4] = keys[2600], 0
    found, expected = (
        nearest_neighbors(q, keys, 1, metric)[1] for q in (queries, queries.astype(float))
    )
    np.testing.assert_array_equal(found, expected)


def test_the_codes_are_the_same_on_every_target_and_in_every_release(screen_target):
    keys = tf.constant((np.arange(50 * 77).reshape(50, 77) ** 2 % 1009 - 400) / 37, tf.float32)
    codes = [
        ENCODE_KEYS.raw(keys, keys[0], metric).numpy() for metric in ("euclidean", "cosine", "dot")
    ]
    assert hashlib.sha256(np.stack(codes).tobytes()).hexdigest()[:16] == "61f8e77f4c34438a"


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_inner_products(dtype, form):
    queries, keys = normal((7, 300), dtype), normal((90, 300), dtype, 1)
    for given_keys in (keys, None):
        found = nearest_neighbors(
            tensor(queries, dtype),
            given_keys if given_keys is None else tensor(keys, dtype),
            5,
            "dot",
        )
        reference.check_neighbors(found[0], found[1].numpy(), queries, given_keys, "dot", dtype)


@pytest.mark.parametrize("metric", ["euclidean", "dot"])
@pytest.mark.parametrize(
    "convert",
    [list, tf.ragged.constant, lambda rows: tf.ragged.constant(rows, tf.int32).to_tensor(-5)],
)
def test_exclusions(metric, convert, form):
    queries, keys = tf.constant([[4.0]] * 3), tf.constant([[3.0], [2], [1]])

    def search(queries, keys):
        distances, indices = nearest_neighbors(
            queries, keys, 2, metric, exclude=convert([[], [0, 0], [2, 0]])
        )
        np.testing.assert_array_equal(indices, [[0, 1], [1, 2], [1, -1]])
        return distances

    distances, _, dkeys = with_gradients(search, [queries, keys], [tf.ones((3, 2))])
    assert distances[2, 1] == (-np.inf if metric == "dot" else np.inf)
    np.testing.assert_array_equal(dkeys[:, 0], np.array([1, 3, 1]) * (4 if metric == "dot" else -1))


def test_many_exclusions_among_screened_keys(form):
    queries, keys = points("ordinary", 20, 3000, 40, 0)
    nearest = nearest_neighbors(queries, keys, 23)[1]
    np.testing.assert_array_equal(
        nearest_neighbors(queries, keys, 3, exclude=nearest[:, :20])[1], nearest[:, 20:]
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_k_as_a_tensor(jit_compile, form):
    x = tf.constant(normal((30, 3), "float64"))
    search = tf.function(
        lambda k: nearest_neighbors(x, None, k),
        [tf.TensorSpec([], tf.int32)],
        jit_compile=jit_compile,
    )
    for k in (1, 29):
        np.testing.assert_array_equal(search(k)[1], nearest_neighbors(x, None, k)[1])
    if jit_compile:
        assert np.isnan(search(30)[0][:, :29]).all()
        return
    for k in (0, 30):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"k must be from 1 .*\[{k}\]"):
            search(k)


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        ([[0]], ValueError, r"exclude has shape \(1, 1\)"),
        ([0, 1], ValueError, r"exclude has shape \(2,\)"),
        ([[0.5], [1]], TypeError, "exclude has dtype float32"),
        ([[0], [70]], ValueError, "below the number of keys, but holds 70"),
    ],
)
def test_bad_exclusions(exclude, error, message):
    with pytest.raises(error, match=message):
        nearest_neighbors(tf.eye(2), tf.eye(2), exclude=exclude)


@pytest.mark.kernels
def test_ctrl_c_and_a_timeout_stop_a_long_search():
    """The search would take minutes."""
    run_python(
        """
        import os, signal, threading, time
        import pytest, tensorflow as tf, tf_normops

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = tf.random.normal((1_000_000, 24))

        def stops(error, call):
            start = time.monotonic()
            with pytest.raises(error):
                call()
            assert time.monotonic() - start < 20

        def press(after):
            threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()

        search = tf_normops.nearest_neighbors
        for function in (search, tf.function(search), tf.function(search, jit_compile=True)):
            press(2)
            stops(KeyboardInterrupt, lambda: function(x)[1].numpy())

        v1, timeout = tf.compat.v1, tf.compat.v1.RunOptions(timeout_in_ms=1000)
        with tf.Graph().as_default(), v1.Session() as session:
            found = search(tf.random.normal(x.shape))
            stops(tf.errors.DeadlineExceededError, lambda: session.run(found, options=timeout))

        # A program that handles the signal itself gets its result.
        pressed = []
        signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
        press(0.2)
        while not pressed:
            search(x[:30_000])
        """
    )
