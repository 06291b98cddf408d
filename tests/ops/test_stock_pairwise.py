"""The stock form of pairwise distances, on inputs too large for plain differences."""

import functools

import numpy as np
import pytest
import reference
import tensorflow as tf
from effort import slow
from harness import eagerly, peak_megabytes, tensor, with_gradients
from reference import HARD_KINDS, METRICS, hard_points, normal, stored

import tf_normops
from tf_normops._stock import distance_matrix, near_pairs

pytestmark = pytest.mark.full

graph = functools.partial(tf.function, autograph=False)
xla = functools.partial(graph, jit_compile=True)
every_mode = pytest.mark.parametrize("mode", [eagerly, graph, xla], ids=["eager", "graph", "XLA"])


@pytest.fixture(autouse=True)
def by_the_expansion_in_many_rounds(monkeypatch):
    monkeypatch.setattr(distance_matrix, "_FEW_DIFFERENCES", 0)
    monkeypatch.setattr(near_pairs, "_ROUND", 1000)
    # An eager call runs a trace that is kept, and one from before would have the old constant.
    near_pairs.traced.cache_clear()
    with tf_normops.portable():
        yield
    near_pairs.traced.cache_clear()


def test_an_eager_call_takes_many_rounds(monkeypatch):
    rounds, make_round = tf.Variable(0), near_pairs._Round
    monkeypatch.setattr(near_pairs, "_Round", lambda *a: (rounds.assign_add(1), make_round(*a))[1])
    tf_normops.pairwise_distance(tf.ones((100, 1)))
    assert rounds == 10  # of 11 rows each; with the usual constant it is one


def at_every_distance(shape, dtype, seed=0):
    """Around five points, from as far as those lie apart down to identical."""
    spreads = np.resize([*np.logspace(0, -7, 22), 0], (*shape[:-1], 1))
    centres = np.resize(normal((5, shape[-1]), "float64", 9), shape) + 3
    return stored(centres + spreads * normal(shape, "float64", seed), dtype)


def check(x, y, dtype, mode=eagerly, function=tf_normops.pairwise_distance):
    """`y` may be None."""
    others = x if y is None else y
    truth = reference.pairwise(x, others, "euclidean")
    dout = normal(truth.value.shape, dtype, 2)
    inputs = [tensor(side, dtype) for side in (x, y) if side is not None]
    out, *gradients = with_gradients(function, inputs, [tensor(dout, dtype)], mode)
    truth.check(out, dtype)
    weights = np.where(truth.value > 0, dout / np.where(truth.value > 0, truth.value, 1), 0)
    sides = [
        (x, others, weights, dout),
        (others, x, weights.swapaxes(-1, -2), dout.swapaxes(-1, -2)),
    ]
    pulls = [reference.pull(*side[:3]).value for side in sides]
    sizes = [np.abs(side[3]).sum(-1) for side in sides]  # of the terms, as vectors
    if y is None:
        pulls, sizes = [sum(pulls)], [sum(sizes)]
    for found, pull, size in zip(gradients, pulls, sizes, strict=True):
        tolerance = 1e-12 if dtype == "float64" else 1e-5
        np.testing.assert_array_less(np.linalg.norm(found - pull, axis=-1), tolerance * size)


@every_mode
@pytest.mark.parametrize(
    ("dtype", "batch"),
    [("float32", ()), slow("float32", (2, 1)), slow("float64", ()), ("float64", (2, 1))],
)
def test_values_and_gradients_at_every_distance(mode, dtype, batch):
    x, y = (at_every_distance((*batch, rows, 19), dtype, rows) for rows in (115, 140))
    check(x, y, dtype, mode)
    check(x, None, dtype, mode)


@pytest.mark.parametrize("length", [1, 3, 128, 3000])
@pytest.mark.parametrize("kind", HARD_KINDS[:4])
def test_hard_points(kind, length):
    x, y = (hard_points(kind, (rows, length), "float32", rows) for rows in (30, 50))
    check(x, y, "float32")
    for metric in METRICS:
        found = tf_normops.pairwise_distance(tensor(x, "float32"), None, metric)
        reference.pairwise(x, x, metric).check(found, "float32")


@pytest.mark.parametrize("outlier", [0, 30, 1e4, 1e12])
@pytest.mark.parametrize("length", [16, 784, 5000])
def test_equal_coordinates_whose_roundings_add_up(length, outlier):
    """An outlier makes the grid coarse, until all of a point is its fine part."""
    values = np.concatenate([0.7 + np.logspace(-5, 0, 40), -0.7 - np.logspace(-5, 0, 40)])
    x = stored(np.tile([*values, outlier, -outlier], (length, 1)).T, "float32")
    found = tf_normops.pairwise_distance(tensor(x, "float32"), None, "sqeuclidean")
    reference.pairwise(x, x, "sqeuclidean").check(found, "float32")


def test_whole_numbers_keep_their_ties():
    x = np.random.default_rng(0).integers(17, size=(100, 64))
    found = tf_normops.pairwise_distance(np.float32(x), None, "sqeuclidean")
    np.testing.assert_array_equal(found, ((x[:, None] - x) ** 2).sum(2))


@every_mode
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_bad_point_stays_in_its_row_and_column(mode, bad):
    x = np.float32(at_every_distance((40, 6), "float32"))
    expected = reference.pairwise(x.astype(float), x.astype(float), "euclidean").value
    x[0, 2] = bad
    found = mode(tf_normops.pairwise_distance)(tf.constant(x)).numpy()
    np.testing.assert_allclose(found[1:, 1:], expected[1:, 1:], 1e-4)
    assert not np.isfinite([found[0, 1:], found[1:, 0]]).any()
    assert np.isnan(found[0, 0]) != np.isfinite(bad)


@pytest.mark.parametrize("mode", [graph, xla], ids=["graph", "XLA"])
@pytest.mark.parametrize("known", [None, [None, None]])
def test_shapes_that_are_not_known_and_may_be_empty(mode, known):
    function = mode(lambda x, y: with_tape(x, y)).get_concrete_function(*[tf.TensorSpec(known)] * 2)
    for n, m, d in [(9, 7, 4), (0, 7, 4), (9, 0, 4), (9, 7, 0)]:
        x, y = (np.float32(at_every_distance((rows, d), "float32")) for rows in (n, m))
        inputs = tf.constant(x), tf.constant(y)
        for found, expected in zip(function(*inputs), with_tape(*inputs), strict=True):
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5)


def with_tape(*inputs, function=tf_normops.pairwise_distance):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = function(*inputs)
        loss = tf.reduce_sum(tf.sin(out))
    return [out, *map(tf.convert_to_tensor, tape.gradient(loss, inputs))]


def plain(x, y):
    return tf.reduce_sum((x[..., None, :] - y[..., None, :, :]) ** 2, -1)


def ours(x, y):
    return tf_normops.pairwise_distance(x, y, "sqeuclidean")


def second_order(function, x, y):
    return with_tape(x, y, function=lambda x, y: with_tape(x, y, function=function)[1])


def forward_mode(function, x, y):
    with tf.autodiff.ForwardAccumulator([x, y], [tf.cos(x), y]) as accumulator:
        out = function(x, y)
    return [accumulator.jvp(out)]


def jacobian(function, x, y):
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = function(x, y)[:2]
    return [tape.jacobian(out, x)]


def through_vectorized_map(function, x, y):
    def mapped(x, y):
        one = functools.partial(function, y=y)
        return tf.vectorized_map(one, tf.stack([x, -x]), fallback_to_while_loop=False)

    return with_tape(x, y, function=mapped)


def after_boolean_mask(function, x, y):
    def masked(x, y):
        kept = tf.boolean_mask(x, x[:, 0] > 3)
        return tf.reduce_sum(function(kept, y), 0) + tf.reduce_sum(function(kept, kept))

    return with_tape(x, y, function=masked)


@pytest.mark.parametrize(
    ("use", "mode"),
    [(use, mode) for use in (second_order, jacobian) for mode in (eagerly, graph, xla)]
    + [(use, mode) for use in (forward_mode, through_vectorized_map) for mode in (eagerly, graph)]
    + [(after_boolean_mask, xla)],
)
def test_it_goes_where_plain_differences_go(use, mode):
    inputs = [tensor(at_every_distance((rows, 4), "float64", rows), "float64") for rows in (23, 30)]
    results = mode(functools.partial(use, ours))(*inputs)
    for found, expected in zip(results, use(plain, *inputs), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9)


@pytest.mark.parametrize("mode", [slow("eagerly"), "tf.function"])
def test_memory_where_half_of_the_pairs_are_near(mode):
    """Their differences would take 1.6 GB."""
    setup = "x = tf.random.normal((1024, 768)) / 100 + tf.constant([[100.0], [-100.0]] * 512)"
    step = f"with_gradients(tf_normops.pairwise_distance, [x], None, {mode})"
    assert peak_megabytes(setup, f"with tf_normops.portable(): {step}") < 300
