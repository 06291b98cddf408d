"""When an index has sketches, and that they change no result. test_search.py has hard data."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import counter
from processes import ROOT
from reference import normal
from screening import forced_screen
from simd_targets import screen_target  # noqa: F401

import tf_normops
from tf_normops._ops.neighbors.search import ENCODE_KEYS, encode_keys
from tf_normops._retrieval import sketches
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops.layers import NearestNeighbors

pytestmark = pytest.mark.kernels

LENGTH = 200


def points(count, rank=12, seed=0):
    """Most of their length lies in so many directions, which the seed picks."""
    leading = normal((count, rank), "float32", 1) @ normal((rank, LENGTH), "float32", 2 + seed)
    return np.float32(leading + normal((count, LENGTH), "float32") / 4 + 1)


QUERIES, KEYS = np.split(points(9021), [21])


def columns(index):
    return index._store.snapshot().columns


def check_sketched_search(search, queries, keys, metric="euclidean"):
    before, (distances, ids) = counter("sketched_tasks"), search(queries)
    assert counter("sketched_tasks") > before
    expected = tf_normops.nearest_neighbors(np.float64(queries), np.float64(keys), 3, metric)
    np.testing.assert_array_equal(ids, expected[1])
    np.testing.assert_allclose(distances, expected[0], 1e-4, 1e-6)


@pytest.mark.parametrize("metric", SEARCH_METRICS)
def test_they_run_on_every_target(screen_target, metric):  # noqa: F811
    index = NearestNeighbors(3, metric)
    index.add(KEYS)
    for rows in (1, 3) if screen_target.startswith("NEON") else (1, 3, 5, 21):
        check_sketched_search(index, QUERIES[:rows], KEYS, metric)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_keys(dtype):
    index = NearestNeighbors(3, dtype=dtype)
    index.add(KEYS)
    before = counter("sketched_tasks")
    np.testing.assert_array_equal(index(KEYS[:3])[1][:, 0], [0, 1, 2])
    assert counter("sketched_tasks") > before


def test_the_width_follows_the_data_within_the_memory_limit():
    widths = []
    for keys in (KEYS, points(9000, rank=60), normal((9000, LENGTH), "float32"), KEYS[:8000]):
        index = NearestNeighbors(3)
        index.add(keys)
        widths.append(int(columns(index).sketch_width))
        held = sum(np.asarray(column).nbytes for column in columns(index))
        assert held < 1.45 * 4 * keys.size
    assert widths[0] == 16 < widths[1] and widths[2:] == [0, 0]


def test_keys_that_are_not_finite_or_very_long_do_not_spoil_the_axes():
    keys, index = KEYS.copy(), NearestNeighbors(3)
    keys[100::300, 7] = np.nan
    keys[101::300, 9] = np.inf
    keys[1] *= 1e30
    index.add(keys)
    check_sketched_search(index, QUERIES[:2], keys)


@pytest.mark.parametrize("rows", [1, 21])
def test_zero_keys_do_not_defeat_them_for_the_cosine(rows):
    keys, index = KEYS.copy(), NearestNeighbors(3, "cosine")
    keys[::4] = 0
    index.add(keys)
    check_sketched_search(index, QUERIES[:rows], keys, "cosine")


def test_zero_keys_are_found_where_all_others_point_away():
    keys, index = KEYS + np.float32(20), NearestNeighbors(3, "cosine")
    keys[[9, 5000, 7000, 8999]] = 0
    index.add(keys)
    with forced_screen("sketched_tasks"):
        distances, ids = index(np.r_[-keys[:6], keys[9:10]])
    np.testing.assert_array_equal(ids, [[9, 5000, 7000]] * 6 + [[0, 1, 2]])
    np.testing.assert_array_equal(distances, 1)


@pytest.mark.parametrize(("length", "capacity"), [(LENGTH, None), (LENGTH, 10_000), (48, 10_000)])
def test_a_far_first_key_does_not_carry_the_centre_off(length, capacity):
    keys, index = KEYS[:, :length].copy(), NearestNeighbors(3, capacity=capacity)
    keys[0] = 9999
    index.add(keys[:1])
    index.add(keys[1:])
    np.testing.assert_allclose(columns(index).centre, keys[1:].mean(0), atol=1.5)
    before = counter("screened_tasks")
    index(QUERIES[:1, :length])
    tf_normops.nearest_neighbors(QUERIES[:, :length], keys, 3)
    assert counter("screened_tasks") >= before + 2


@pytest.mark.parametrize("distinct_ids", [False, True])
def test_a_batch_starts_from_nominees_that_it_may_get(screen_target, distinct_ids):  # noqa: F811
    """Each query's nearest keys, which would give too tight a bound, are filtered out or alike."""
    keys = np.repeat(KEYS[:3000], 3, 0)
    ids, categories = np.arange(9000) // 3, np.arange(9000)[:, None] // 3 % 2
    queries, wanted = keys[: 70 * 3 : 3], np.arange(70)[:, None] // 2 % 2
    index = NearestNeighbors(6, distinct_ids=distinct_ids)
    index.add(keys, ids, categories)
    with forced_screen("sketched_tasks"):
        found = index(queries, exclude=np.arange(70)[:, None], where=wanted)[1]
    distances = np.linalg.norm(np.float64(queries)[:, None] - KEYS[:3000], axis=2)
    distances[np.eye(70, 3000, dtype=bool) | (wanted != np.arange(3000) % 2)] = np.inf
    expected = np.repeat(np.argsort(distances, 1), 1 if distinct_ids else 3, 1)
    np.testing.assert_array_equal(found, expected[:, :6])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_with_a_capacity_they_are_fitted_again_as_the_index_grows(jit_compile):
    index, drifted = NearestNeighbors(3, capacity=30_000), points(15_000, seed=5)
    search = tf.function(index, jit_compile=jit_compile)
    index.add(KEYS[:10])
    search(QUERIES[:2])
    shapes = [column.shape for column in columns(index)]
    index.add(KEYS[10:8500])
    index.add(KEYS[8500:])
    check_sketched_search(search, KEYS[-2:], KEYS)
    assert columns(index).sketch_width == 16
    captured_before = np.linalg.norm(drifted @ columns(index).axes.numpy())
    index.add(drifted)
    check_sketched_search(search, drifted[:2], np.r_[KEYS, drifted])
    assert np.linalg.norm(drifted @ columns(index).axes.numpy()) > 2 * captured_before
    assert [column.shape for column in columns(index)] == shapes


def test_under_xla_without_a_capacity_a_refit_keeps_their_room():
    index = NearestNeighbors(3)
    index.add(KEYS)
    search, wider = tf.function(index, jit_compile=True), points(9000, rank=20)
    check_sketched_search(search, QUERIES[:2], KEYS)
    index.reset()
    index.add(wider)
    assert columns(index).axes.shape == (LENGTH, 16)
    np.testing.assert_array_equal(search(wider[:2])[1][:, 0], [0, 1])


def test_files_get_sketches_of_their_own_keys(tmp_path):
    queries, index = keras.Input((LENGTH,)), NearestNeighbors(3)
    model = keras.Model(queries, index(queries))
    index.add(KEYS)
    live_axes = columns(index).axes.numpy()
    index.remove(np.arange(8800, 9000))
    model.export(tmp_path / "served", verbose=False)
    model.save(tmp_path / "model.keras")
    served = tf.saved_model.load(tmp_path / "served")
    for search in (served.serve, keras.saving.load_model(tmp_path / "model.keras")):
        check_sketched_search(search, QUERIES[:2], KEYS[:8800])
    # Those were fitted to keys that have been removed since.
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("served/variables/*"))
    assert KEYS[0].tobytes() in stored and live_axes[0].tobytes() not in stored


def test_a_few_queries_among_many_keys_take_longer_stretches():
    keys = np.random.default_rng(0).random((150_000, 4), np.float32) @ KEYS[:4, :112]
    index = NearestNeighbors(3)
    index.add(keys, attributes=np.arange(len(keys))[:, None] % 2)
    queries = keys[[0, -2]] + np.float32(0.01)
    check_sketched_search(index, queries, keys)
    expected = tf_normops.nearest_neighbors(queries, keys[::2], 3)[1]
    np.testing.assert_array_equal(index(queries, where=[0])[1], 2 * expected)


@pytest.mark.dev
def test_numpy_lays_the_panels_out_by_the_constants_of_the_kernel():
    header = (ROOT / "cc/core/search_args.h").read_text()
    constants = dict(re.findall(r"inline constexpr int64_t (\w+) = (\d+);", header))
    assert int(constants["kCodeChunk"]) == sketches.WIDTH_STEP
    assert int(constants["kPanelSketches"]) == sketches._PANEL_SKETCHES


@pytest.mark.parametrize(
    "length", [31, 32, 33, 200, sketches._MAX_LENGTH, sketches._MAX_LENGTH + 1]
)
@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float32, tf.float64])
def test_python_knows_which_keys_the_kernel_encodes_and_in_how_many_bytes(length, dtype):
    keys = tf.ones([1, length], dtype)
    centre = tf.zeros([length], tf.float64 if dtype == tf.float64 else tf.float32)
    codes = encode_keys(keys, centre, "dot").numpy()
    (blank,) = ENCODE_KEYS.stock_form(keys, centre, metric="dot")
    assert codes.shape == blank.shape
    has_codes = not np.array_equal(codes, blank)
    # Short keys have codes, but no room for a sketch.
    assert (sketches.max_width(length, dtype) > 0) == (has_codes and length > 100)
