"""Fits the axes of a table's sketches to a sample of its keys.

They only steer the speed: any orthonormal axes give the same results.
"""

import numpy as np
import tensorflow as tf

from tf_normops._ops.neighbors.columns import Columns
from tf_normops._ops.neighbors.search import search
from tf_normops._retrieval import buffers
from tf_normops._retrieval.sketches import WIDTH_STEP
from tf_normops._runtime import library
from tf_normops._runtime.eager import array_view
from tf_normops._tensors import HOST

# Among fewer keys, a search takes little more than the cost of a call.
MIN_SKETCHED_KEYS = 8192
_MIN_SAMPLE = 1024
_MAX_SAMPLE = 4096
_KEYS_FOR_A_SAMPLE = 24
_ITERATIONS = 2
# Some keys stand in for queries. While a search for 10 neighbours is under way, the distance to
# beat is about that of this many.
_TRIAL_QUERIES = 32
_TRIAL_K = 40
# Costs, in the time for one byte of one sketch. For a single query, a survivor pays for a wait on
# memory and then for each of its bytes. In a batch its cost depends on the CPU.
_TAIL_COST = 24
_SURVIVOR_WAIT = 1500
_SURVIVOR_BYTE_COST = 2.5
# Sketches are made only if the search then takes at most this share of its time by the codes.
_MAX_COST_SHARE = 0.8


def fitted_axes(table: Columns, metric: str, max_width: int) -> np.ndarray:
    """`(D, width)`, for a new table that has its codes. The width is 0 if none would pay."""
    size = int(table.used)
    length = table.keys.shape[1]
    if size < MIN_SKETCHED_KEYS or max_width == 0:
        return np.zeros((length, 0), np.float32)
    random = np.random.default_rng(0)
    sample_size = np.clip(size // _KEYS_FOR_A_SAMPLE, _MIN_SAMPLE, _MAX_SAMPLE)
    rows = random.choice(size, _TRIAL_QUERIES + sample_size, replace=False)
    query_rows, sample_rows = np.split(rows, [_TRIAL_QUERIES])
    with tf.device(HOST):
        trial_queries = tf.constant(buffers.take_rows(table.keys, query_rows))
        neighbors = search(trial_queries, table, _TRIAL_K, metric)[1].numpy()

    points = _as_sketched(
        table, np.concatenate([query_rows, neighbors[:, -1], sample_rows]), metric
    )
    queries, rivals, sample = np.split(points, [_TRIAL_QUERIES, 2 * _TRIAL_QUERIES])
    # The kernel settles a zero query at once, though every key would survive against it.
    asks = queries.any(1) | ("euclidean" in metric)
    if asks.any():
        queries, rivals = queries[asks], rivals[asks]
    basis = _leading_directions(sample, max_width)
    width = _cheapest_width(basis, queries, rivals, sample, metric)
    # A random rotation evens the projections out, so that one step suits all their codes.
    mixed = basis[:, :width] @ random.standard_normal((width, width))
    return np.linalg.qr(mixed)[0].astype(np.float32)


def _as_sketched(table: Columns, rows: np.ndarray, metric: str) -> np.ndarray:
    """These keys, centred or normalised as the kernel does, in a unit near their usual length.

    Keys that are far longer than that, or are not finite, become 0.
    """
    points: np.ndarray = buffers.take_rows(table.keys, rows).astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        if "euclidean" in metric:
            points -= array_view(table.centre)
        lengths = np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]
        if metric == "cosine":
            unit = lengths
        else:
            unit = np.median(np.nan_to_num(lengths))
        points /= unit
        points[~(lengths / unit < 100)[:, 0]] = 0
    return points


def _leading_directions(sample: np.ndarray, count: int) -> np.ndarray:
    """By subspace iteration, whose cost is in proportion to D. The first holds the most length."""
    basis = sample[:count].T
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    projections = sample @ basis
    rotation = np.linalg.eigh(projections.T @ projections)[1]
    return np.asarray(basis @ rotation[:, ::-1])


def _cheapest_width(
    basis: np.ndarray, queries: np.ndarray, rivals: np.ndarray, sample: np.ndarray, metric: str
) -> int:
    """By how many keys of the sample would survive against each query's rival."""
    query_squares, rival_squares, sample_squares = (
        np.einsum("ij,ij->i", points, points) for points in (queries, rivals, sample)
    )
    # The product with the query at which a key is as good as the rival.
    needed = np.einsum("ij,ij->i", queries, rivals)[:, None]
    if "euclidean" in metric:
        needed = needed + (sample_squares - rival_squares[:, None]) / 2

    length = len(basis)
    alone = _SURVIVOR_WAIT + _SURVIVOR_BYTE_COST * length
    survivor_cost = (alone + library.survivor_cost() * length) / 2
    costs = {0: _MAX_COST_SHARE * length}
    products = np.zeros((len(queries), len(sample)), np.float32)
    query_parts = queries @ basis
    sample_parts = sample @ basis
    for width in range(WIDTH_STEP, basis.shape[1] + 1, WIDTH_STEP):
        of_queries = query_parts[:, width - WIDTH_STEP : width]
        of_sample = sample_parts[:, width - WIDTH_STEP : width]
        products += of_queries @ of_sample.T
        query_squares = np.maximum(query_squares - (of_queries**2).sum(1), 0)
        sample_squares = np.maximum(sample_squares - (of_sample**2).sum(1), 0)
        surviving = np.mean(products + np.sqrt(np.outer(query_squares, sample_squares)) >= needed)
        costs[width] = width + _TAIL_COST + float(surviving) * survivor_cost
    return min(costs, key=costs.__getitem__)
