"""neighbors_within."""

from typing import NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.neighbors.search import eager_parts
from tf_normops._runtime.op import Kernel, Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._stock.within import pairs_within
from tf_normops._tensors import COMPUTE_DTYPES, size, with_ranks
from tf_normops._types import TensorLike, Tensors

# The op must be given room for its results. With more than this, it runs again.
_LIKELY_PAIRS = 2**16
_LIKELY_PAIRS_OF_A_QUERY = 64


@unconverted
def neighbors_within(
    queries: TensorLike,
    keys: TensorLike | None = None,
    *,
    radius: TensorLike,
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
    function = "neighbors_within"
    exclude_self = keys is None
    checks = arguments.Checks(function)
    arguments.choice(function, "metric", metric, SEARCH_METRICS)
    queries, searched = arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    queries = tf.stop_gradient(queries)
    searched = tf.stop_gradient(searched)
    radius = arguments.scalar(function, "radius", radius, COMPUTE_DTYPES[searched.dtype])
    if metric == "dot":
        checks.require(tf.equal(radius, radius), "radius must be a number, but is", radius)
    else:
        checks.require(radius >= 0, "radius must be 0 or more, but is", radius)
    radius = tf.stop_gradient(checks.guard(radius))
    max_pairs = arguments.integer(function, "max_pairs", max_pairs)
    if not 0 <= max_pairs < 2**62:
        raise ValueError(f"{function}: max_pairs is {max_pairs}, but must be from 0 to below 2^62")

    limit = tf.constant(max_pairs, tf.int64)
    found = _WITHIN(queries, searched, radius, limit, exclude_self=exclude_self, metric=metric)
    distances, indices, lengths, total = found
    rule = f"more than max_pairs, {max_pairs}, pairs lie within the radius, which is"
    checks.require(total <= limit, rule, radius)
    total = checks.guard(total)
    indices = tf.RaggedTensor.from_row_lengths(
        indices[:total], checks.guard(lengths), validate=False
    )
    return indices.with_flat_values(tf.cast(distances[:total], searched.dtype)), indices


class _Call(NamedTuple):
    """The functions below turn it into the distances, indices, row lengths and total of the op."""

    queries: tf.Tensor
    keys: tf.Tensor
    radius: tf.Tensor
    max_pairs: tf.Tensor
    exclude_self: bool
    metric: str


def _call_kernel(kernel: Kernel, *inputs: tf.Tensor, exclude_self: bool, metric: str) -> Tensors:
    """A long eager search is cut into several, so that Ctrl-C can stop it."""
    queries, keys, radius, max_pairs = inputs
    call = _Call(queries, keys, radius, max_pairs, exclude_self, metric)
    parts = eager_parts(call.queries, call.keys, 1)
    results = []
    total = 0
    if len(parts) == 1:
        return _with_enough_room(kernel, call)
    for rows in parts:
        # A part does not know which keys are its own queries, so it finds those too.
        queries = call.queries[rows]
        limit = call.max_pairs - total + len(queries) * call.exclude_self
        part = call._replace(queries=queries, max_pairs=limit, exclude_self=False)
        distances, indices, lengths, count = _with_enough_room(kernel, part)
        if count > limit:
            return distances, indices, lengths, call.max_pairs + 1
        owners = tf.repeat(tf.range(len(queries), dtype=tf.int64), lengths)
        keep = tf.not_equal(indices[:count], owners + rows.start) | (not call.exclude_self)
        lengths = tf.math.unsorted_segment_sum(tf.cast(keep, tf.int64), owners, len(queries))
        results.append([distances[:count][keep], indices[:count][keep], lengths])
        total += tf.reduce_sum(lengths)
    return *(tf.concat(pieces, 0) for pieces in zip(*results, strict=True)), total


def _with_enough_room(kernel: Kernel, call: _Call) -> Tensors:
    def with_room(pairs: tf.Tensor) -> Tensors:
        room = tf.zeros(tf.stack([pairs, 0]), tf.int32)
        return list(kernel(*call[:4], room, exclude_self=call.exclude_self, metric=call.metric))

    likely = _LIKELY_PAIRS + _LIKELY_PAIRS_OF_A_QUERY * tf.cast(size(call.queries), tf.int64)
    found = with_room(tf.minimum(likely, call.max_pairs))
    total = found[-1]
    needs_more = (likely < total) & (total <= call.max_pairs)
    results: Tensors = tf.cond(needs_more, lambda: with_room(total), lambda: found)
    return results


def _stock(
    queries: tf.Tensor,
    keys: tf.Tensor,
    radius: tf.Tensor,
    max_pairs: tf.Tensor,
    room: tf.Tensor | None = None,
    *,
    exclude_self: bool,
    metric: str,
    target: Target,
) -> Tensors:
    """Given `room`, as a node of the op is, its results have the kernel's fixed size."""
    queries, keys, room = with_ranks([queries, keys, room], (2, 2, 2))
    distances, rows, indices = pairs_within(
        queries, keys, radius, max_pairs, exclude_self, metric, target
    )
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, size(queries))
    total = tf.minimum(tf.size(rows, tf.int64), max_pairs + 1)
    if room is None:
        return distances, indices, lengths, total

    fits = total <= tf.minimum(tf.cast(size(room), tf.int64), max_pairs)
    padded = [tf.pad(part, [[0, size(room)]])[: size(room)] for part in (distances, indices)]
    results = [tf.where(fits, part, tf.zeros_like(part)) for part in (*padded, lengths)]
    return [*results, total]


_WITHIN = Op("NeighborsWithin", ("exclude_self", "metric"), _stock, call_kernel=_call_kernel)
