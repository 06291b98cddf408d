"""neighbors_within."""

from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.op import Op
from tf_normops._runtime.private_api import unconverted
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._stock.within import pairs_within
from tf_normops._tensors import COMPUTE_DTYPES, Tensors, size, with_shape

# The op must be given room for its results. With more than this, it runs again.
_LIKELY_PAIRS, _LIKELY_PAIRS_OF_A_QUERY = 2**20, 64


@unconverted
def neighbors_within(
    queries: Any,
    keys: Any = None,
    *,
    radius: Any,
    metric: str = "euclidean",
    max_pairs: int = 2**26,
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """Every key at a distance of at most `radius` from each query.

    It runs eagerly and traced, but not under XLA, and has no gradient.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        keys: Of shape `(M, D)` and the same dtype. None searches the queries, and leaves out each
            query itself.
        radius: A scalar. For "dot", it is the least product that a key must have.
        metric: As in `nearest_neighbors`.
        max_pairs: If there are more results than this in all, the search stops with an error.

    Returns:
        Ragged distances and int64 indices, each `(N, None)`: best first, and ties to the lower
        index.

    >>> distances, indices = tf_normops.neighbors_within([[0.0], [5.0], [1.0], [1.5]], radius=1.0)
    >>> indices.to_list()
    [[2], [], [3, 0], [2]]
    """
    function, exclude_self = "neighbors_within", keys is None
    checks = arguments.Checks(function)
    arguments.choice(function, "metric", metric, SEARCH_METRICS)
    queries, keys = map(
        tf.stop_gradient, arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    )
    radius = arguments.scalar(function, "radius", radius, COMPUTE_DTYPES[keys.dtype])
    if metric == "dot":
        checks.require(tf.equal(radius, radius), "radius must be a number, but is", radius)
    else:
        checks.require(radius >= 0, "radius must be 0 or more, but is", radius)
    radius = tf.stop_gradient(checks.guard(radius))
    max_pairs = arguments.integer(function, "max_pairs", max_pairs)
    if not 0 <= max_pairs < 2**62:
        raise ValueError(f"{function}: max_pairs is {max_pairs}, but must be from 0 to below 2^62")

    search = _by_kernel if _WITHIN.kernel_can_run() else _by_stock_ops
    limit = tf.constant(max_pairs, tf.int64)
    distances, indices, lengths, total = search(queries, keys, radius, limit, exclude_self, metric)
    rule = f"more than max_pairs, {max_pairs}, pairs lie within the radius, which is"
    checks.require(total <= limit, rule, radius)
    total = checks.guard(total)
    indices = tf.RaggedTensor.from_row_lengths(
        indices[:total], checks.guard(lengths), validate=False
    )
    return indices.with_flat_values(tf.cast(distances[:total], keys.dtype)), indices


def _by_kernel(
    queries: tf.Tensor,
    keys: tf.Tensor,
    radius: tf.Tensor,
    max_pairs: tf.Tensor,
    exclude_self: bool,
    metric: str,
) -> Tensors:
    def with_room(pairs: tf.Tensor) -> Tensors:
        room = tf.zeros(tf.stack([pairs, 0]), tf.int32)
        return list(
            _WITHIN(
                queries, keys, radius, max_pairs, room, exclude_self=exclude_self, metric=metric
            )
        )

    likely = _LIKELY_PAIRS + _LIKELY_PAIRS_OF_A_QUERY * tf.cast(size(queries), tf.int64)
    found = with_room(tf.minimum(likely, max_pairs))
    total = found[-1]
    results: Tensors = tf.cond(
        (likely < total) & (total <= max_pairs), lambda: with_room(total), lambda: found
    )
    return results


def _by_stock_ops(
    queries: tf.Tensor,
    keys: tf.Tensor,
    radius: tf.Tensor,
    max_pairs: tf.Tensor,
    exclude_self: bool,
    metric: str,
) -> Tensors:
    distances, rows, indices = pairs_within(queries, keys, radius, max_pairs, exclude_self, metric)
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, size(queries))
    return distances, indices, lengths, tf.minimum(tf.size(rows, tf.int64), max_pairs + 1)


def _stock(*inputs: tf.Tensor, exclude_self: bool, metric: str) -> Tensors:
    queries, keys, room = (with_shape(inputs[i], [None, None]) for i in (0, 1, 4))
    *found, lengths, total = _by_stock_ops(
        queries, keys, inputs[2], inputs[3], exclude_self, metric
    )
    fits = total <= tf.minimum(tf.cast(size(room), tf.int64), inputs[3])
    found = [tf.pad(part, [[0, size(room)]])[: size(room)] for part in found]
    return *found, tf.where(fits, lengths, 0), total


_WITHIN = Op("NeighborsWithin", ("exclude_self", "metric"), _stock)
