"""The GPU's forms, with matmuls as coarse as a GPU's."""

import loss_reference
import numpy as np
import pytest
import tensorflow as tf
from effort import slow
from gpu_route import gpu_route, simulated_tf32, with_limits
from harness import eagerly, tensor, with_gradients
from reference import normal
from test_search import check_against_float64

import tf_normops
from tf_normops import _plain_lines as plain
from tf_normops import losses, nearest_neighbors
from tf_normops._stock.search import ShortlistSearch

pytestmark = pytest.mark.full

xla = tf.function(jit_compile=True, autograph=False)


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with gpu_route(), simulated_tf32():
        yield


def tight_classes(rows, classes, spread, length=128):
    labels = np.arange(rows) % classes
    x = normal((classes, length), "float64")[labels] + spread * normal((rows, length), "float64", 1)
    return labels, np.float32(loss_reference.unit(x))


def test_the_simulation_reaches_values_and_gradients():
    x = tf.constant([[1 + 2.0**-12]])
    assert with_gradients(lambda y: x @ y, [x * 1], None) == [1, 1]


@pytest.mark.parametrize("mode", [eagerly, xla], ids=["eager", "XLA"])
@pytest.mark.parametrize("rivals", [40, 128])
def test_a_best_key_that_tf32_rounds_below_the_whole_shortlist(mode, rivals):
    """The rivals' products are exact, so the shortlist shows no error."""
    keys = 1 + np.tril(np.ones((128, 128)))[np.arange(rivals) % 40] * 2.0**-10
    keys = np.float32([*keys, np.full(128, 1 + 0.99 * 2.0**-11)])
    search = mode(lambda queries, keys: nearest_neighbors(queries, keys, 1, "dot")[1])
    assert search(tf.ones((1, 128)), tf.constant(keys)) == rivals


@pytest.mark.parametrize("mode", [tf.function, xla], ids=["graph", "XLA"])
def test_the_cpus_form_is_exact_on_a_gpu_too(mode):
    keys = 1 + np.tril(np.ones((128, 128)))[np.arange(128) % 40] * 2.0**-10
    keys = np.float32([*keys, np.full(128, 1 + 0.99 * 2.0**-11)])
    search = mode(lambda queries, keys: nearest_neighbors(queries, keys, 1, "dot")[1])
    with tf_normops.portable(), tf_normops.for_device("CPU"):
        assert search(tf.ones((1, 128)), tf.constant(keys)) == 128


@pytest.mark.parametrize("metric", ["euclidean", slow("sqeuclidean"), "cosine", slow("dot")])
@pytest.mark.parametrize("mode", [eagerly, xla], ids=["eager", "XLA"])
def test_tight_classes_need_no_scan(monkeypatch, metric, mode):
    """Within a class the cosine is 0.99. Queries and keys each take several blocks."""

    def scan(self, query):
        return tf.fill([1, 5], np.int64(-1)), tf.ones([1], tf.int32)

    monkeypatch.setattr(ShortlistSearch, "_by_differences", scan)
    monkeypatch.setattr("tf_normops._stock.search._FINE_QUERIES", 16)
    monkeypatch.setattr("tf_normops._stock.search._FINE_ELEMENTS", 2**19)
    queries, keys = np.split(tight_classes(4041, 3, 0.1)[1], [40])
    with with_limits(block_estimates=2**17):
        found = mode(lambda *sides: nearest_neighbors(*sides, 5, metric))(queries, keys)
    assert found[1].numpy().min() >= 0
    check_against_float64(found, queries, keys, metric)


@pytest.mark.parametrize("metric", ["euclidean", slow("sqeuclidean"), slow("cosine"), "dot"])
def test_float16_estimates_at_scales_that_float16_lacks(metric):
    search = xla(lambda *sides: nearest_neighbors(*sides, 3, metric))
    for scale in (1e-12, 1e12):
        queries, keys = np.split(np.float32(normal((509, 40), "float32") * scale), [9])
        queries[0], keys[7] = queries[0] / 1e6, keys[7] * 1e4
        check_against_float64(search(queries, keys), queries, keys, metric)


@pytest.mark.parametrize("rule", ["hard", "semihard"])
@pytest.mark.parametrize("kind", ["tight", "far from the origin", "far clusters"])
@pytest.mark.parametrize("class_size", [4, 8, 16])
def test_mined_triplets_are_those_of_exact_distances(rule, kind, class_size):
    labels, x = tight_classes(96, 96 // class_size, 0.05 if kind == "tight" else 3)
    x += {"tight": 0, "far from the origin": 30, "far clusters": 30 * (labels[:, None] % 2)}[kind]
    loss = losses.triplet_hard_loss if rule == "hard" else losses.triplet_semihard_loss
    value, gradient = with_gradients(lambda x: loss(labels, x, 2.0), [tf.constant(x)], None)
    expected, dx = loss_reference.euclidean_mining(rule, labels, x.astype(float), 2.0)
    np.testing.assert_allclose(value, expected, 1e-6)
    if rule == "hard" or class_size <= 8:  # otherwise a matmul makes the gradient
        np.testing.assert_allclose(gradient, dx, 0, 1e-5 * np.abs(dx).max())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_16_bits_are_as_accurate_as_the_plain_line(dtype, symmetric):
    x = normal((1024, 64), dtype)
    inputs = [tensor(x, dtype), tensor(x + normal(x.shape, dtype, 1), dtype)]

    def results(loss, inputs):
        found = with_gradients(lambda *x: loss(*x, symmetric=symmetric) / 1024, inputs, None)
        return [result.astype(float) for result in found]

    truths = results(losses.info_nce_loss, [tf.cast(side, tf.float64) for side in inputs])
    ours, theirs = (results(loss, inputs) for loss in (losses.info_nce_loss, plain.info_nce))
    for truth, own, other in zip(truths, ours, theirs, strict=True):
        assert 0 < np.linalg.norm(own - truth) <= np.linalg.norm(other - truth)


def matmul_dtypes(function, *specs):
    graph = tf.function(plain.with_gradients(function)).get_concrete_function(*specs).graph
    return {op.outputs[0].dtype for op in graph.get_operations() if op.type == "MatMul"}


def test_16_bits_reach_the_matmuls_through_the_classes_and_the_layers():
    labels, pairs = tf.TensorSpec([8], tf.int32), tf.TensorSpec([8, 2, 4], tf.bfloat16)
    head = tf_normops.layers.CosFace(5, dtype="mixed_bfloat16")
    head.build([(8, 4), (8,)])
    for function in (
        losses.InfoNCELoss(),
        lambda y, x: losses.SupConLoss()(y, x[:, 0]),
        lambda y, x: head([x[:, 0], y]),
    ):
        assert matmul_dtypes(function, labels, pairs) == {tf.bfloat16}
    # Products of float16 points that are not normalised would overflow.
    unbounded, pairs = losses.InfoNCELoss(normalize=False), tf.TensorSpec([8, 2, 4], tf.float16)
    assert matmul_dtypes(unbounded, labels, pairs) == {tf.float32}


@pytest.mark.parametrize("name", ["search", "InfoNCE"])
def test_a_program_does_not_grow_with_the_data(name):
    def program_bytes(rows):
        if name == "search":
            function, first = (lambda *sides: nearest_neighbors(*sides, 10, "dot")), 1024
        else:
            function, first = plain.with_gradients(losses.info_nce_loss), 16_384
        specs = [tf.TensorSpec([count, 128]) for count in (first, rows)]
        return len(xla(function).experimental_get_compiler_ir(*specs)("hlo_serialized"))

    # InfoNCE's ids are a constant of 8 bytes each, as the plain line's labels are.
    assert program_bytes(2**22) < 2**20 + (8 * 2**22 if name == "InfoNCE" else 0)
