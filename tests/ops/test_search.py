"""The int8 screen and the shortlist against plain float search, and what retrieval asks of both."""

import contextlib
import functools
import hashlib

import numpy as np
import pytest
import reference
import tensorflow as tf
from gpu_route import simulated_tf32
from harness import counter, peak_megabytes, tensor, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import run_forked
from reference import normal
from screening import any_index_is_sketched, forced_screen
from simd_targets import screen_target as screen_target

import tf_normops
from tf_normops import nearest_neighbors
from tf_normops._ops.neighbors.search import encode_keys
from tf_normops._runtime import library
from tf_normops._stock.metrics import SEARCH_METRICS

pytestmark = pytest.mark.full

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


hard_searches = given(
    kind=st.sampled_from(list(KINDS)),
    metric=st.sampled_from(SEARCH_METRICS),
    rows=st.sampled_from([1, 3, 9, 33]),
    length=st.integers(32, 150),
    k=st.integers(1, 12),
    seed=st.integers(0, 2**32),
    choice=st.booleans(),
)


@pytest.mark.kernels
@settings(max_examples=60)
@hard_searches
def test_data_made_to_defeat_the_screen(kind, metric, rows, length, k, seed, choice):
    queries, keys = points(kind, rows, 4000, length, seed)
    index = tf_normops.layers.NearestNeighbors(k, metric)
    index.add(keys)
    with forced_screen():
        found = index(queries) if choice else nearest_neighbors(queries, keys, k, metric)
    check_against_float64(found, queries, keys, metric)


@pytest.mark.kernels
@settings(max_examples=80)
@hard_searches
def test_data_made_to_defeat_the_sketches(kind, metric, rows, length, k, seed, choice):
    """With fitted axes the rests are about 0, and the bound tight. With others they are long."""
    queries, keys = points(kind, rows, 2500, length, seed)
    index = tf_normops.layers.NearestNeighbors(k, metric)
    with any_index_is_sketched(fitted=choice), forced_screen("sketched_tasks"):
        index.add(keys[:-9])
        index.add(keys[-9:])
        found = index(queries)
    check_against_float64(found, queries, keys, metric)


@settings(max_examples=50)
@hard_searches
def test_data_made_to_defeat_the_shortlist(kind, metric, rows, length, k, seed, choice):
    queries, keys = points(kind, rows, 4000, length, seed)
    with tf_normops.portable(), contextlib.ExitStack() as scopes:
        if choice:
            scopes.enter_context(tf_normops.for_device("GPU"))
            scopes.enter_context(simulated_tf32(rounding=0x1000 * (seed % 2)))
        found = nearest_neighbors(queries, keys, k, metric)
    check_against_float64(found, queries, keys, metric)


@every_metric
@pytest.mark.parametrize("length", [3, 40])
def test_ties_go_to_the_lower_index_in_whatever_order_the_blocks_come(metric, length, form):
    """Each of a few points is there many times, but never among the first keys."""
    queries, distinct = points("ordinary", 12, 30, length, 0)
    which = np.concatenate([np.zeros(700, int), np.random.default_rng(0).integers(30, size=5000)])
    queries[:3], queries[3] = distinct[1:4], 0
    merit = nearest_neighbors(queries, distinct, 30, metric)[1].numpy().argsort(1)[:, which]
    expected = np.argsort(merit, 1, kind="stable")[:, :9]
    if metric in ("cosine", "dot"):  # with which a zero query ties with every key
        expected[3] = range(9)
    np.testing.assert_array_equal(
        nearest_neighbors(queries, distinct[which], 9, metric)[1], expected
    )


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_a_zero_query_passes_over_excluded_keys_and_nan(metric, form):
    queries, keys = points("ordinary", 12, 3000, 40, 0)
    queries[:], keys[1] = 0, np.nan
    found = nearest_neighbors(queries, keys, 3, metric, exclude=[[2]] * 12)[1]
    np.testing.assert_array_equal(found, [[0, 3, 4]] * 12)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["zero queries", "drift"])
def test_the_screen_keeps_running_on_ordinary_data(kind):
    queries, keys = points("ordinary", 64, 20_000, 64, 0)
    if kind == "drift":
        keys += np.linspace(100, 0, len(keys), dtype=np.float32)[:, None]
    else:
        queries[::2] = 0
    before = counter("screened_tasks")
    found = nearest_neighbors(queries, keys, 5, "euclidean" if kind == "drift" else "cosine")
    assert counter("screened_tasks") > before
    assert kind != "drift" or found[1].numpy().min() > 15_000


@every_metric
def test_points_without_coordinates(metric, form):
    distances, indices = nearest_neighbors(
        np.zeros((9, 0), "f4"), np.zeros((130, 0), "f4"), 2, metric
    )
    np.testing.assert_array_equal(indices, [[0, 1]] * 9)
    np.testing.assert_array_equal(distances, np.full((9, 2), metric == "cosine"))


@pytest.mark.kernels
@pytest.mark.parametrize("exclude", [None, [[-1]]])
@pytest.mark.parametrize("keys", [1, 9])
def test_the_gradient_of_a_tiny_distance(exclude, keys):
    """One key takes the gradient through a matrix, and nine by gathering."""
    inputs = [tf.constant([[3e-25, 4e-25]]), tf.constant([[0.0, 0]] + [[1, 1]] * (keys - 1))]
    _, dquery, dkeys = with_gradients(
        lambda *x: nearest_neighbors(*x, exclude=exclude)[0], inputs, None
    )
    np.testing.assert_allclose([dquery[0], -dkeys[0]], [[0.6, 0.8]] * 2, 1e-6)


@every_metric
@pytest.mark.parametrize("length", [2, 9])
def test_a_key_that_is_not_found_spoils_no_gradient(metric, length, form):
    queries, keys = normal((3, length), "float64"), normal((8, length), "float64", 1)

    def gradients(keys):
        inputs = [tf.constant(queries), tf.constant(keys)]
        return with_gradients(lambda *x: nearest_neighbors(*x, 2, metric)[0], inputs, None)[1:]

    dqueries, dkeys = gradients(np.vstack([np.full(length, np.nan), keys]))
    expected = gradients(keys)
    np.testing.assert_allclose(dqueries, expected[0], 1e-12, equal_nan=False)
    np.testing.assert_allclose(dkeys, np.vstack([np.zeros(length), expected[1]]), 1e-12)


@pytest.mark.kernels
def test_memory_of_a_gradient_for_the_queries_alone():
    """The keys take 244 MB."""
    setup = """
        queries, keys = tf.random.normal((2, 64)), tf.random.normal((1_000_000, 64))
        index = tf_normops.layers.NearestNeighbors(5)
        index.add(keys)
        searches = [lambda q: index(q)[0]] + [
            lambda q, m=metric: tf_normops.nearest_neighbors(q, keys, 5, m)[0]
            for metric in ("cosine", "dot")
        ]
        """
    assert peak_megabytes(setup, "for f in searches: with_gradients(f, [queries], None)") < 50


@every_metric
def test_keys_and_queries_that_have_no_codes(metric, form):
    queries, keys = points("ordinary", 12, 3000, 40, 0)
    keys[2500] = np.nan
    keys[2600] = queries[0] * 1e12
    keys[2700] = queries[2] * 1e-25
    queries[1] = np.nan
    queries[3], queries[4] = keys[2600], 0
    found, expected = (
        nearest_neighbors(q, keys, 1, metric)[1] for q in (queries, queries.astype(float))
    )
    np.testing.assert_array_equal(found, expected)


def test_the_codes_are_the_same_on_every_target_and_in_every_release(screen_target):
    keys = tf.constant((np.arange(50 * 77).reshape(50, 77) ** 2 % 1009 - 400) / 37, tf.float32)
    codes = [
        encode_keys(keys, keys[0], metric).numpy() for metric in ("euclidean", "cosine", "dot")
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


@pytest.mark.parametrize("largest", [63, 64, 511, 512, 999])
def test_excluded_indices_at_the_end_of_a_bitmap(largest, form):
    """Five of them get eight words, which hold a bit for each index below 512."""
    keys, exclude = np.arange(1000.0)[:, None], [[0, largest, largest - 1, -1, largest]] * 2
    found = nearest_neighbors(np.array([[largest - 0.6], [-1]]), keys, 1, exclude=exclude)[1]
    np.testing.assert_array_equal(found, [[largest - 2], [1]])


def test_many_exclusions_can_be_vectorized(form):
    queries, keys = points("ordinary", 3, 100, 8, 0)
    nearest = nearest_neighbors(queries, keys, 21)[1]
    found = tf.vectorized_map(
        lambda exclude: nearest_neighbors(queries, keys, 1, exclude=exclude)[1],
        tf.stack([nearest[:, :20], nearest[:, 1:]]),
        # The stock form has one op that TensorFlow batches by a loop, as it may by default.
        fallback_to_while_loop=form != "kernel",
    )
    np.testing.assert_array_equal(found, [nearest[:, 20:], nearest[:, :1]])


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
        ([[[0]], [[1]]], ValueError, r"exclude has shape \(2, 1, 1\)"),
        ([[0, 1], [], [1]], ValueError, r"exclude has shape \(3, None\)"),
        ([[0.5], [1]], TypeError, "exclude has dtype float32"),
        ([[0], [70]], ValueError, "below the number of keys, but holds 70"),
    ],
)
def test_bad_exclusions(exclude, error, message):
    with pytest.raises(error, match=message):
        nearest_neighbors(tf.eye(2), tf.eye(2), exclude=exclude)


def _by_exclude(values):
    return nearest_neighbors(tf.eye(3)[:1], tf.eye(3), exclude=values)


def _by_an_index(values, as_ids=False):
    index = tf_normops.layers.NearestNeighbors(1)
    index.add(np.eye(2), values[0] if as_ids else None)
    return index(tf.eye(2)[:1], exclude=None if as_ids else values)


def _by_logsumexp(values):
    return tf_normops.pairwise_logsumexp(tf.eye(2), tf.eye(2), x_ids=values[0], y_ids=[0, 1])


def _by_info_nce(values):
    return tf_normops.losses.info_nce_loss(tf.eye(2), tf.eye(2), candidate_ids=values[0])


TAKE_INDICES = [_by_exclude, _by_an_index, functools.partial(_by_an_index, as_ids=True)]


@pytest.mark.parametrize("call", [*TAKE_INDICES, _by_logsumexp, _by_info_nce])
def test_booleans_and_fractions_are_no_ids(call):
    for booleans in (np.array([[True, False]]), [[True, False]], tf.constant([[True, False]])):
        with pytest.raises(TypeError, match="has dtype bool"):
            call(booleans)
    for fraction in (2.7, np.nan, np.inf):
        with pytest.raises(ValueError, match=f"holds {fraction}"):
            call(np.array([[1, fraction]]))
    np.testing.assert_array_equal(call(np.array([[0.0, 1.0]])), call([[0, 1]]))


@pytest.mark.parametrize("call", TAKE_INDICES)
@pytest.mark.parametrize("convert", [np.asarray, tf.constant, np.ndarray.tolist, list])
def test_an_id_that_does_not_fit_is_named(call, convert):
    with pytest.raises(ValueError, match=f"holds {2**63 + 5}"):
        call(convert(np.array([[1, 2**63 + 5]], np.uint64)))


def test_other_forms_of_exclude():
    for nothing in (np.zeros((1, 0)), [[]], [np.array([])]):
        assert _by_exclude(nothing)[1] == 0
    assert _by_exclude([np.array([0, 1], np.uint64)])[1] == 2
    with pytest.raises(TypeError, match="has dtype bool"):
        nearest_neighbors(tf.eye(2), tf.eye(2), exclude=[[True], []])


@pytest.mark.kernels
@pytest.mark.parametrize("own", [False, True])
def test_an_eager_search_in_several_calls_gives_the_same_bits(monkeypatch, own):
    queries, keys = points("ordinary", 2100, 2500, 40, 0)

    def search(queries):
        distances, indices = nearest_neighbors(queries, None if own else keys, 3)
        return distances + tf.cast(indices, tf.float32)

    expected = with_gradients(search, [tf.constant(queries)], None)
    calls, raw = [], library.ops.normops_search_v2
    monkeypatch.setattr(
        library.ops, "normops_search_v2", lambda *a, **k: (calls.append(1), raw(*a, **k))[1]
    )
    monkeypatch.setattr("tf_normops._ops.neighbors.search._WORK_OF_A_CALL", 2**26)
    found = with_gradients(search, [tf.constant(queries)], None)
    assert len(calls) > 3
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], 0, 1e-5)


@pytest.mark.kernels
def test_ctrl_c_and_a_timeout_stop_a_long_search_and_spare_other_threads():
    """Each long call would take minutes."""
    run_forked(
        """
        import os, signal, threading, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, pytest, tensorflow as tf, tf_normops

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = tf.random.normal((1_000_000, 24))
        search = tf_normops.nearest_neighbors

        def stops(error, call):
            start = time.monotonic()
            with pytest.raises(error):
                call()
            assert time.monotonic() - start < 20

        def press(after):
            threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()

        for call in (search, lambda x: tf_normops.retrieval_scores(x, np.arange(len(x)) // 4)):
            press(1.5)
            stops(KeyboardInterrupt, lambda: call(x))

        v1, timeout = tf.compat.v1, tf.compat.v1.RunOptions(timeout_in_ms=500)
        with tf.Graph().as_default(), v1.Session() as session:
            found = search(tf.random.normal(x.shape))
            stops(tf.errors.DeadlineExceededError, lambda: session.run(found, options=timeout))

        # A server that drains on Ctrl-C finishes the requests that it has begun.
        pressed, traced = threading.Event(), tf.function(lambda: search(x[:30_000]))

        def serve():
            while not pressed.is_set():
                traced()

        with ThreadPoolExecutor(1) as pool:
            requests = pool.submit(serve)
            press(1)
            stops(KeyboardInterrupt, lambda: time.sleep(10))
            pressed.set()
            requests.result()
        """
    )
