"""A few odd keys must neither change the stock search's results nor make it scan."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from gpu_route import gpu_route, simulated_tf32
from harness import eagerly
from reference import normal

import tf_normops
from tf_normops._stock.search import ShortlistSearch

pytestmark = pytest.mark.full

every_metric = pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])

QUERIES, KEYS = np.split(np.float32(normal((2009, 48), "float32")), [9])
QUERIES[8] = 0


def odd_keys():
    keys = KEYS.copy()
    keys[150], keys[1] = QUERIES[0] * 1e7, QUERIES[1] * 1e-25
    keys[0], keys[2, 5], keys[50:150, 7] = np.nan, np.inf, np.nan
    return keys


def forbid_scans(monkeypatch):
    def scan(self, query):
        return tf.fill([1, self._k], np.int64(-2)), tf.ones([1], tf.int32)

    monkeypatch.setattr(ShortlistSearch, "_by_differences", scan)


@contextlib.contextmanager
def stock_form(device):
    with contextlib.ExitStack() as scopes:
        for scope in [gpu_route, simulated_tf32] if device == "GPU" else [tf_normops.portable]:
            scopes.enter_context(scope())
        yield


def expected_indices(keys, k, metric, exclude=()):
    queries, keys = QUERIES.astype(float)[:, None], keys.astype(float)
    with np.errstate(invalid="ignore"):
        products = (queries * keys).sum(2)
        worseness = {
            "dot": -products,
            "cosine": -products / np.linalg.norm(keys, axis=1),
        }.get(metric, ((queries - keys) ** 2).sum(2))
    order = np.argsort(worseness, kind="stable")
    return np.array([row[~np.isin(row, exclude)][:k] for row in order])


@every_metric
@pytest.mark.parametrize(("device", "xla"), [("CPU", False), ("GPU", False), ("GPU", True)])
def test_long_tiny_and_non_finite_keys(metric, device, xla, monkeypatch):
    forbid_scans(monkeypatch)
    mode = tf.function(jit_compile=True) if xla else eagerly
    search = mode(lambda *sides: tf_normops.nearest_neighbors(*sides, 5, metric)[1])
    with stock_form(device):
        found = search(tf.constant(QUERIES), tf.constant(odd_keys()))
    np.testing.assert_array_equal(found, expected_indices(odd_keys(), 5, metric))


@every_metric
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_removed_keys(metric, device, monkeypatch):
    forbid_scans(monkeypatch)
    index, keys = tf_normops.layers.NearestNeighbors(5, metric), odd_keys()
    keys[3:50] *= 1e9
    index.add(keys)
    index.remove(range(200))
    assert index._store.snapshot().used == len(keys)
    with stock_form(device):
        found = index(QUERIES)[1]
    np.testing.assert_array_equal(found, expected_indices(keys, 5, metric, range(200)))


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_more_outliers_than_a_shortlist_holds(device):
    keys = KEYS.copy()
    keys[:300] *= 1e20  # whose squares overflow
    with stock_form(device):
        found = tf_normops.nearest_neighbors(QUERIES, keys, 5, "dot")[1]
    np.testing.assert_array_equal(found, expected_indices(keys, 5, "dot"))


def test_the_cpus_form_keeps_its_tight_bound_where_the_matmul_is_fine(monkeypatch):
    """These keys are too close for TF32's bound. Their first coordinate is 0, the others below."""
    forbid_scans(monkeypatch)
    keys = np.float32(KEYS / 50 - 1) * (np.arange(48) > 0)
    with tf_normops.portable():
        found = tf_normops.nearest_neighbors(keys[:9], keys, 1, exclude=[[-1]] * 8 + [[0]])[1]
    np.testing.assert_array_equal(found[:, 0], range(9))


def test_a_key_that_is_not_finite_is_never_written_beside_a_running_search():
    index = tf_normops.layers.NearestNeighbors()
    index.add(KEYS[:5])
    before = index._store.snapshot().columns.keys
    index.add(KEYS[5:6] * np.nan)
    assert np.isfinite(before).all() and index.size == 6
