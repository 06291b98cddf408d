"""Pairwise distances, nearest neighbours, and the row-wise root and cosine, where others fail."""

import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import check_cosine, check_root_distance, peak_megabytes, tensor, with_gradients
from reference import DTYPES, HARD_KINDS, METRICS, hard_points, normal
from simd_targets import target as target

import tf_normops
from tf_normops import cosine_similarity, l2_distance, nearest_neighbors, pairwise_distance

# (N, M, D): by differences, by the expansion, in several slices and key blocks, and by rows.
SHAPES = [(13, 37, 3), (7, 530, 17), (8, 135, 530), (3, 41, 45), (1, 9, 2), (2, 2, 0)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
def test_values(target, metric, dtype):
    for kind in HARD_KINDS:
        for n, m, d in SHAPES:
            x, y = hard_points(kind, (n, d), dtype, 0), hard_points(kind, (m, d), dtype, 1)
            result = pairwise_distance(tensor(x, dtype), tensor(y, dtype), metric)
            reference.pairwise(x, y, metric).check(result, dtype, f"{kind} {n, m, d}")


@pytest.mark.parametrize("spread", [1, 0.5, 0.3, 0.1, 0.01])
@pytest.mark.parametrize("length", [16, 128, 4096, 70_000])
def test_on_both_sides_of_where_the_expansion_is_trusted(spread, length):
    x = reference.stored(0.7 + spread * np.sign(normal((9, length), "float32")) / 2, "float32")
    for metric in METRICS:
        reference.pairwise(x, x, metric).check(
            pairwise_distance(tensor(x, "float32"), None, metric), "float32"
        )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("length", [3, 40, 70])
def test_symmetric_and_zero_between_identical_rows(target, metric, length):
    x = np.tile(normal((350, length), "float32") + 1, (2, 1))
    matrix = pairwise_distance(tensor(x, "float32"), metric=metric).numpy()
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_array_equal(matrix[:, :350], matrix[:, 350:])
    assert not matrix.diagonal().any()
    # One tensor given twice takes the path that mirrors half of the matrix.
    np.testing.assert_array_equal(matrix, pairwise_distance(*np.float32([x, x]), metric))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("kind", HARD_KINDS[:4])
def test_gradient_is_accurate(target, kind, dtype):
    x, y = hard_points(kind, (2, 50, 131), dtype, 0), hard_points(kind, (2, 70, 131), dtype, 0)
    dout = normal((2, 50, 70), dtype, 2)
    _, dx, dy = with_gradients(
        pairwise_distance, [tensor(x, dtype), tensor(y, dtype)], [tensor(dout, dtype)]
    )
    distances = reference.pairwise(x, y, "euclidean").value
    weights = np.where(distances > 0, dout / np.where(distances > 0, distances, 1), 0)
    reference.pull(x, y, weights).check(dx, dtype, "dx")
    reference.pull(y, x, weights.swapaxes(1, 2)).check(dy, dtype, "dy")


def test_a_zero_vector_is_at_cosine_distance_one_with_gradient_zero():
    x = tf.constant([[0.0, 0], [3, 4]])
    out, dx = with_gradients(
        lambda x: pairwise_distance(x, metric="cosine"), [x], [tf.ones((2, 2))]
    )
    np.testing.assert_array_equal(out, [[1, 1], [1, 0]])
    np.testing.assert_allclose(dx, np.zeros((2, 2)), atol=1e-7)


@pytest.mark.parametrize("others", [0, 100])
def test_close_points_far_from_the_origin(others):
    x = np.vstack([[[10000, 0], [10001, 0]], normal((others, 2), "float32")]).astype(np.float32)
    assert pairwise_distance(x)[0, 1] == l2_distance(x[:1], x[1:2]) == 1


def test_two_arrays_promote_and_a_tensor_sets_the_dtype():
    query, keys = np.float32([[1e8]]), np.float64([[1e8 + 3], [1e8 + 1]])
    assert nearest_neighbors(query, keys)[1] == 1
    assert nearest_neighbors(tf.constant(query), keys)[0].dtype == tf.float32
    for function in (
        pairwise_distance,
        l2_distance,
        cosine_similarity,
        tf_normops.squared_l2_distance,
    ):
        assert function(query, keys).dtype == function(keys, query).dtype == tf.float64


def test_float16_distance_beyond_the_range_of_its_square():
    x, y = tensor([[0]], "float16"), tensor([[300]], "float16")
    assert pairwise_distance(x, y) == l2_distance(x, y) == nearest_neighbors(x, y)[0] == 300


def test_cosine_of_a_vector_with_itself_has_an_angle():
    x = np.vstack([[[2, 3]], normal((1000, 2), "float32")]).astype(np.float32)
    assert np.isfinite(tf.acos(cosine_similarity([x, x], [x, -x]))).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_rows_of_every_kind(kind, dtype):
    x, y = (hard_points(kind, (30, 5), dtype, seed) for seed in (0, 1))
    check_cosine(x, y, dtype, epsilon=1e-6)
    check_root_distance(x, y, dtype)
    check_root_distance(x, x, dtype)


@pytest.mark.parametrize("metric", METRICS)
def test_nan_stays_in_its_own_row_and_column_and_ranks_last(metric):
    x = normal((40, 20), "float32").astype(np.float32)
    x[1, 3] = np.nan
    bad = np.arange(40) == 1
    np.testing.assert_array_equal(np.isnan(pairwise_distance(x, metric=metric)), bad[:, None] | bad)
    distances, indices = nearest_neighbors(x, None, 39, metric)
    np.testing.assert_array_equal(indices[1], np.delete(np.arange(40), 1))
    assert (indices.numpy()[~bad, -1] == 1).all()
    assert np.isnan(distances[:, -1]).all()


@pytest.mark.parametrize(("x", "y"), [((0, 3), (2, 3)), ((2, 3), (0, 3)), ((0, 2, 3), (4, 3))])
def test_empty_sets(x, y):
    inputs = [tf.ones(x), tf.ones(y)]
    out, dx, dy = with_gradients(pairwise_distance, inputs, [tf.ones((*x[:-1], y[0]))])
    assert (out.shape, dx.shape, dy.shape) == ((*x[:-1], y[0]), x, y)
    assert not dx.any() and not dy.any()


def test_static_shapes():
    def shape(function, *shapes):
        concrete = tf.function(function).get_concrete_function(*map(tf.TensorSpec, shapes))
        return concrete.outputs[0].shape.as_list()

    assert shape(pairwise_distance, [None, 5, 3], [7, None]) == [None, 5, 7]
    assert shape(cosine_similarity, [None, 1, 3], [4, None]) == [None, 4]
    assert shape(lambda x: nearest_neighbors(x, k=2), [None, None]) == [None, 2]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("n", "m", "d", "k"), [(200, None, 16, 1), (9, 70, 3, 70), (1, 30_000, 20, 5)]
)
def test_neighbors(target, n, m, d, k, metric, dtype):
    for kind in ("two clusters", "duplicates and zeros"):
        queries = hard_points(kind, (n, d), dtype, 0)
        keys = m and hard_points(kind, (m, d), dtype, 1)
        inputs = [tensor(queries, dtype), m and tensor(keys, dtype)]
        distances, indices = nearest_neighbors(*inputs, k, metric)
        assert indices.dtype == tf.int64
        reference.check_neighbors(distances, indices.numpy(), queries, keys, metric, dtype)
        # Ranked before any rounding to 16 bits, with ties to the lower index.
        wide = [
            m if item is None else tf.cast(item, reference.compute_dtype(dtype)) for item in inputs
        ]
        matrix = pairwise_distance(*wide, metric).numpy()
        if m is None:
            np.fill_diagonal(matrix, np.inf)
        np.testing.assert_array_equal(indices, np.argsort(matrix, 1, kind="stable")[:, :k])


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("count", "k"), [(30, 29), (1100, 3), (600, 599)])
def test_neighbors_from_stock_ops_rank_alike(count, k, jit_compile):
    x = hard_points("duplicates and zeros", (count, 3), "float32", 0).astype(np.float32)
    x[4] = np.nan
    search = tf.function(lambda x: nearest_neighbors(x, None, k), jit_compile=jit_compile)
    with tf_normops.portable():
        stock = search(x)
    distances, indices = nearest_neighbors(x, None, k)
    np.testing.assert_array_equal(stock[1], indices)
    np.testing.assert_allclose(stock[0], distances, 1e-6)


@pytest.mark.parametrize("batched", [(0,), (1,), (0, 1)])
def test_a_search_in_blocks_can_be_vectorized_and_differentiated(batched):
    def search(i):
        sides = [tf.gather(s, i) if n in batched else s[0] for n, s in enumerate(inputs)]
        return nearest_neighbors(*sides, 2)[0]

    inputs = [tensor(normal((2, rows, 3), "float64", rows), "float64") for rows in (4, 1100)]
    results = []
    for run in (
        lambda: tf.vectorized_map(search, tf.range(2), fallback_to_while_loop=False),
        lambda: tf.stack([search(i) for i in range(2)]),
    ):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            found = run()
        results.append([found, *map(tf.convert_to_tensor, tape.gradient(found, inputs))])
    for mapped, looped in zip(*results, strict=True):
        np.testing.assert_allclose(mapped, looped, 1e-10, 1e-12)


def test_stock_ops_refuse_too_few_keys_at_run_time():
    search = tf.function(lambda x: nearest_neighbors(x, None, 3), [tf.TensorSpec([None, 2])])
    with tf_normops.portable(), pytest.raises(tf.errors.InvalidArgumentError, match="k is 3"):
        search(tf.ones((3, 2)))


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        ("pairwise_distance(x, y)", [(1024, 256), (1024, 256)]),
        ("nearest_neighbors(x, y, 5)[0]", [(1024, 2), (262_144, 2)]),
    ],
)
def test_stock_ops_work_in_blocks(call, shapes):
    """The differences of the first case take 1 GiB, and so do the distances of the second."""
    setup = f"inputs = [tf.random.normal(shape) for shape in {shapes}]"
    step = f"with_gradients(lambda x, y: tf_normops.{call}, inputs, None, tf.function)"
    assert peak_megabytes(setup, f"with tf_normops.portable(): {step}") < 400


def test_neighbors_never_store_the_matrix():
    setup = "queries, keys = tf.random.uniform((10_000, 32)), tf.random.uniform((1_000_000, 32))"
    assert peak_megabytes(setup, "tf_normops.nearest_neighbors(queries, keys, 10, 'cosine')") < 50


def test_zeros_of_both_signs_are_at_distance_zero(target):
    x = np.float32(normal((40, 33), "float32")) * (np.arange(40) % 2)[:, None].astype(np.float32)
    assert np.signbit(x[0]).any()
    np.testing.assert_array_equal(pairwise_distance(x), pairwise_distance(x + np.float32(0)))
