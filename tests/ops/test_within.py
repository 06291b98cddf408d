"""neighbors_within, and the search for a very large k."""

import functools

import numpy as np
import pytest
import reference
import tensorflow as tf
from harness import counter, tensor
from reference import DTYPES, HARD_KINDS, METRICS, hard_points, normal

from tf_normops import nearest_neighbors, neighbors_within
from tf_normops._ops.neighbors.search import eager_parts
from tf_normops.layers import NearestNeighbors

every_metric = pytest.mark.parametrize("metric", [*METRICS, "dot"])


def check(found, queries, keys, radius, metric):
    truth, sign = reference.pairwise(queries, keys, metric), -1 if metric == "dot" else 1
    beyond, slack = sign * (truth.value - radius), truth.size * truth.tolerance + 1e-37
    for i, (distances, indices) in enumerate(zip(*(part.numpy() for part in found), strict=True)):
        assert set(np.flatnonzero(beyond[i] < -slack[i])) <= set(indices)
        assert set(indices) <= set(np.flatnonzero(beyond[i] <= slack[i]))
        assert (np.abs(distances - truth.value[i, indices]) <= slack[i, indices]).all()
        np.testing.assert_array_equal(np.lexsort([indices, sign * distances]), range(len(indices)))
    assert found[1].flat_values.shape[0] > 0


@every_metric
@pytest.mark.parametrize("kind", HARD_KINDS[:4])
def test_against_float64(kind, metric, form):
    queries, keys = (hard_points(kind, (n, 40), "float32", n) for n in (20, 2100))
    values = reference.pairwise(queries, keys, metric).value
    radius = np.float32(np.quantile(values, 0.99 if metric == "dot" else 0.01))
    found = neighbors_within(np.float32(queries), np.float32(keys), radius=radius, metric=metric)
    check(found, queries, keys, radius, metric)


@pytest.mark.kernels
def test_near_duplicates_go_through_the_screen():
    x = normal((1500, 32), "float32")
    x, before = np.float32(np.r_[x, x[:700] + 0.01]), counter("screened_tasks")
    expected = [[i + 1500] if i < 700 else [] if i < 1500 else [i - 1500] for i in range(2200)]
    assert neighbors_within(x, radius=0.1)[1].to_list() == expected
    assert counter("screened_tasks") > before


@pytest.mark.parametrize("dtype", DTYPES)
def test_traced_with_sizes_and_radius_unknown(dtype, form):
    spec = [tf.TensorSpec([None, None], dtype), tf.TensorSpec([], dtype)]
    traced = tf.function(lambda x, radius: neighbors_within(x, radius=radius), spec)
    x = tensor([[0], [1], [np.nan], [1], [3], [np.inf]], dtype)
    distances, indices = traced(x, 1)
    assert indices.to_list() == [[1, 3], [3, 0], [], [1, 0], [], []]
    assert distances.dtype == dtype and distances.to_list()[1] == [0, 1]
    assert traced(x, 0)[1].to_list() == [[], [3], [], [1], [], []]
    assert traced(x[:0], 1)[1].to_list() == []


@pytest.mark.kernels
@pytest.mark.parametrize("own", [False, True])
def test_a_long_eager_search_is_cut_into_calls(own, monkeypatch):
    x = np.float32(normal((300, 4), "float32"))
    search = functools.partial(neighbors_within, x, None if own else x, radius=0.7)
    expected = [part.to_list() for part in search()]
    total = sum(map(len, expected[1]))
    monkeypatch.setattr("tf_normops._ops.neighbors.search._WORK_OF_A_CALL", 2**19)
    assert len(eager_parts(tf.constant(x), x, 1)) > 3
    assert [part.to_list() for part in search(max_pairs=total)] == expected
    for limit in (total - 1, 3):
        with pytest.raises(ValueError, match="more than max_pairs"):
            search(max_pairs=limit)


def test_no_keys_and_zero_vectors(form):
    assert neighbors_within(tf.ones((2, 3)), tf.ones((0, 3)), radius=1)[1].to_list() == [[], []]
    x = [[0.0, 0.0], [1.0, 0.0], [-1.0, 0.0]]
    assert neighbors_within(x, radius=1, metric="cosine")[1].to_list() == [[1, 2], [0], [0]]


@pytest.mark.parametrize("traced", [False, True])
def test_more_pairs_than_are_likely_and_too_many(traced, form, monkeypatch):
    monkeypatch.setattr("tf_normops._ops.neighbors.neighbors_within._LIKELY_PAIRS", 10)
    monkeypatch.setattr("tf_normops._stock.within._BLOCK_ELEMENTS", 3000)
    search = tf.function(neighbors_within) if traced else neighbors_within
    x = tf.ones((100, 40))
    assert search(x, x, radius=0.25, max_pairs=10_000)[1].to_list() == [list(range(100))] * 100
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"9999.*radius.*0\.25"):
        search(x, x, radius=0.25, max_pairs=9999)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius": -1}, "radius must be 0 or more, but is -1"),
        ({"radius": np.nan, "metric": "dot"}, "radius must be a number"),
        ({"radius": [1, 2]}, "radius has shape"),
        ({"radius": 1, "max_pairs": -1}, "max_pairs is -1"),
        ({"radius": 1, "metric": "l1"}, "metric is 'l1'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        neighbors_within(tf.ones((2, 3)), **options)


@pytest.mark.kernels
@every_metric
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_k_sorts_whole_rows(dtype, metric):
    queries, keys = (hard_points("duplicates and zeros", (n, 24), dtype, n) for n in (9, 5000))
    # A sample of every few keys then sees only near ones, and cuts the row off too early.
    keys[np.arange(256) * 5000 // 256] = queries[0] * (1 + np.arange(256)[:, None] / 2**20)
    keys, before = reference.stored(keys, dtype), counter("deep_searches")
    for k in (64, 700, 5000):
        found = nearest_neighbors(tensor(queries, dtype), tensor(keys, dtype), k, metric)
        reference.check_neighbors(*(part.numpy() for part in found), queries, keys, metric, dtype)
    assert counter("deep_searches") == before + 3


def test_a_large_k_puts_nan_last_and_then_unfilled_places(form):
    keys = np.float32(np.arange(100)[:, None] // 2)
    keys[[0, 7]] = [[np.nan], [np.inf]]
    distances, indices = nearest_neighbors([[0.0]] * 2, keys, 100, exclude=[3, 4])
    np.testing.assert_array_equal(indices[1], [1, 2, 5, 6, *range(8, 100), 7, 0, -1, -1])
    np.testing.assert_array_equal(distances[1, -4:], [np.inf, np.nan, np.inf, np.inf])


@pytest.mark.kernels
@pytest.mark.parametrize("keys_for_an_id", [1, 3, 40])
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_a_large_k_of_distinct_ids_sorts_whole_rows(metric, keys_for_an_id):
    """An id's keys lie close together. With 40 of them, there are fewer ids than places."""
    k, ids = 300, np.arange(6000) // keys_for_an_id * 2**33
    keys = normal((6000, 8), "float64")[ids // 2**33] + normal((6000, 8), "float64", 1) / 100
    queries = normal((3, 8), "float64", 2)
    index = NearestNeighbors(k, metric, distinct_ids=True, dtype="float64")
    index.add(keys, ids)
    before = counter("deep_searches")
    found = index(queries)[1].numpy()
    assert counter("deep_searches") == before + 1
    for row, order in zip(found, nearest_neighbors(queries, keys, 6000, metric)[1], strict=True):
        expected = list(dict.fromkeys(ids[order]))[:k]
        assert row.tolist() == expected + [-1] * (k - len(expected))
