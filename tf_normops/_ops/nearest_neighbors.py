"""nearest_neighbors, and the search that an index builds on.

There are two ops. The plainer one has a GPU kernel too, and is used wherever it will do.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import COMPUTE_DTYPES, size, with_shape
from tf_normops._ops.checks import require
from tf_normops._ops.metrics import DISTANCES, SEARCH_METRICS, between_rows, check_metric
from tf_normops._ops.pairwise_distance import distance_gradients, point_matrices, pull_all
from tf_normops._ops.shortlist import ShortlistSearch
from tf_normops._runtime.op import Gradients, Op, Tensors, attr, pull_back
from tf_normops._runtime.private_api import requested, unconverted


@unconverted
def nearest_neighbors(
    queries: Any,
    keys: Any = None,
    k: int | tf.Tensor = 1,
    metric: str = "euclidean",
    *,
    exclude: Any = None,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` nearest keys of each query, found exactly and without storing all distances.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        keys: Of shape `(M, D)` and the same dtype. None searches the queries, and leaves out each
            query itself.
        k: From 1 to the number of candidates. It may be a scalar tensor.
        metric: As in `pairwise_distance`, or "dot" for the largest inner products.
        exclude: Of shape `(N, E)`, or ragged: the indices of the keys that each query must not be
            given. Negative values are padding.
        name: A name for the operation.

    Returns:
        Differentiable distances and int64 indices, each `(N, k)`: best first, NaN last, and ties to
        the lower index. A place that `exclude` leaves unfilled has index -1 and distance inf, or
        -inf for "dot".

    >>> distances, indices = tf_normops.nearest_neighbors([[2.0]], [[0.0], [5.0], [3.0]], k=2)
    >>> print(distances.numpy(), indices.numpy())
    [[1. 2.]] [[2 0]]
    """
    function, exclude_self = "nearest_neighbors", keys is None
    check_metric(function, metric, SEARCH_METRICS)
    queries, keys = point_matrices(function, ("queries", "keys"), queries, keys)
    candidates = size(keys) - int(exclude_self)
    if arguments.is_variable(k):
        k = arguments.scalar(function, "k", arguments.integers(function, "k", k), tf.int64)
        message = f"{function}: k must be from 1 to the number of candidates, but is"
        queries = require((k >= 1) & (k <= tf.cast(candidates, tf.int64)), message, k, queries)
        k = tf.cast(tf.clip_by_value(k, 0, tf.cast(size(keys), tf.int64)), tf.int32)
    else:
        k = arguments.integer(function, "k", k)
        if not 1 <= k < 2**63:
            raise ValueError(
                f"{function}: k is {k}, but must be from 1 to the number of candidates"
            )
        if isinstance(candidates, int) and k > candidates:
            raise ValueError(
                f"{function}: k is {k}, but must be at most the number of candidates, "
                f"{max(candidates, 0)}"
            )
        if metric in DISTANCES and exclude is None:
            attrs: dict[str, Any] = {
                "k": k,
                "exclude_self": exclude_self,
                "metric": metric,
                "name": name,
            }
            distances, indices = _NEIGHBORS(queries, keys, Tout=COMPUTE_DTYPES[keys.dtype], **attrs)
            return tf.cast(distances, queries.dtype), indices
        queries = _enough_keys(queries, keys, k, exclude_self)

    count, banned = tf.cast(size(keys), tf.int64), exclusions(function, exclude, queries)
    if exclude is not None:
        message = f"{function}: exclude must hold indices below the number of keys, but holds"
        queries = require(banned < count, message, banned, queries)
    distances, indices = search(queries, Keys(keys, count), k, metric, banned, exclude_self, name)
    return tf.cast(distances, queries.dtype), indices


def _enough_keys(queries: tf.Tensor, keys: tf.Tensor, k: int, exclude_self: bool) -> tf.Tensor:
    candidates = size(keys) - int(exclude_self)
    message = f"nearest_neighbors: k is {k}, but must be at most the number of candidates,"
    return require(candidates >= k, message, tf.convert_to_tensor(candidates), queries)


def exclusions(function: str, exclude: Any, queries: tf.Tensor) -> tf.Tensor:
    """`(N, E)` in int64, padded with -1."""
    if exclude is None:
        return tf.zeros([size(queries), 0], tf.int64)
    if isinstance(exclude, list | tuple) and all(isinstance(row, list | tuple) for row in exclude):
        width = max(map(len, exclude), default=0)
        rows = [[*row, *[-1] * (width - len(row))] for row in exclude]
        exclude = rows if width else tf.zeros([len(rows), 0], tf.int64)
    if isinstance(exclude, tf.RaggedTensor):
        values = arguments.integers(function, "exclude", exclude.flat_values)
        exclude = exclude.with_flat_values(values).to_tensor(-1)
    exclude = arguments.integers(function, "exclude", exclude)
    if not exclude.shape.is_compatible_with([queries.shape[0], None]):
        raise ValueError(
            f"{function}: exclude has shape {exclude.shape}, but must have a row for each row of "
            f"queries, whose shape is {queries.shape}"
        )
    return with_shape(exclude, [None, None])


class Keys(NamedTuple):
    """The first `count` rows of `points`, and what an index has made of them beforehand."""

    points: tf.Tensor
    count: tf.Tensor
    ids: tf.Tensor | None = None
    codes: tf.Tensor | None = None  # of ENCODE_KEYS, for the kernel
    centre: tf.Tensor | None = None
    squares: tf.Tensor | None = None  # of key_squares, for the stock form


def search(
    queries: tf.Tensor,
    keys: Keys,
    k: Any,
    metric: str,
    exclude: tf.Tensor,
    exclude_self: bool = False,
    name: str | None = None,
) -> Tensors:
    """Distances in the compute type, and indices."""
    dtype = COMPUTE_DTYPES[queries.dtype]
    optional = zip(keys[2:], (tf.int64, tf.uint8, dtype, dtype), strict=True)
    extras = [tf.constant([], kind) if given is None else given for given, kind in optional]
    inputs = [queries, keys.points, keys.count, tf.zeros([k, 0], tf.int32), exclude, *extras]
    return SEARCH(*inputs, exclude_self=exclude_self, metric=metric, name=name)


def _distances_to(
    queries: tf.Tensor, keys: tf.Tensor, indices: tf.Tensor, metric: str
) -> tf.Tensor:
    filled = indices >= 0
    # The reshape makes the gradient of the keys dense.
    found = tf.gather(tf.reshape(keys, tf.shape(keys)), tf.maximum(indices, 0))
    found = tf.where(tf.expand_dims(filled, -1), found, tf.ones([], keys.dtype))
    distances = between_rows(queries[:, None], found, metric)
    return tf.where(filled, distances, -math.inf if metric == "dot" else math.inf)


def _stock_search(*inputs: tf.Tensor, exclude_self: bool, metric: str) -> Tensors:
    queries, keys, count, places, exclude, ids, _, _, squares = inputs
    queries, keys, places, exclude = (
        with_shape(t, [None, None]) for t in (queries, keys, places, exclude)
    )
    ids, squares = (None if t.shape.num_elements() == 0 else t for t in (ids, squares))
    count = tf.minimum(count, tf.cast(size(keys), tf.int64))
    if keys.shape[0] == 0:
        keys = tf.zeros([1, size(keys, 1)], keys.dtype)
    if places.shape[0] == 0:
        return tf.zeros([size(queries), 0], COMPUTE_DTYPES[queries.dtype]), tf.zeros(
            [size(queries), 0], tf.int64
        )
    indices = ShortlistSearch(keys, count, ids, squares, size(places), metric).indices(
        queries, exclude, exclude_self
    )
    return _distances_to(queries, keys, indices, metric), tf.cast(indices, tf.int64)


def _stock_neighbors(
    queries: tf.Tensor, keys: tf.Tensor, *, k: int, exclude_self: bool, metric: str, Tout: tf.DType
) -> Tensors:
    queries, keys = (with_shape(side, [None, None]) for side in (queries, keys))
    queries = _enough_keys(queries, keys, k, exclude_self)
    shortlist = ShortlistSearch(keys, size(keys), None, None, k, metric)
    indices = shortlist.indices(queries, exclusions("", None, queries), exclude_self)
    return _distances_to(queries, keys, indices, metric), tf.cast(indices, tf.int64)


def _search_gradient(op: tf.Operation, ddistances: tf.Tensor, _: object) -> Gradients:
    def distances(queries: tf.Tensor, keys: tf.Tensor) -> Tensors:
        return [_distances_to(queries, keys, op.outputs[1], attr(op, "metric"))]

    return [*pull_back(distances, op.inputs[:2], [ddistances]), *[None] * (len(op.inputs) - 2)]


def _neighbors_gradient(op: tf.Operation, ddistances: tf.Tensor, _: object) -> Gradients:
    indices, keys = op.outputs[1], op.inputs[1]
    key_count = tf.shape(keys, tf.int64)[0]

    def gathered(queries: tf.Tensor, keys: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
        terms = weights[..., None] * (queries[:, None] - tf.gather(keys, indices))
        return (
            -tf.math.unsorted_segment_sum(terms, indices, key_count)
            if side
            else tf.reduce_sum(terms, 1)
        )

    def scattered(queries: tf.Tensor, keys: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
        # XLA takes a size that depends on data only as an int32.
        rows = tf.shape(indices)[0] if indices.shape[0] is None else indices.shape[0]
        columns = op.inputs[1].shape[0]
        places = tf.cumsum(tf.ones_like(indices), exclusive=True) * columns + indices
        dense = tf.math.unsorted_segment_sum(weights, places, rows * columns)
        return pull_all(queries, keys, tf.reshape(dense, [rows, columns]), side)

    # Whichever takes less memory: N x k x D or N x M.
    many = keys.shape.is_fully_defined() and op.get_attr("k") * keys.shape[1] > keys.shape[0]
    pull = scattered if many else gathered
    return distance_gradients(op, tf.convert_to_tensor(ddistances), pull, requested(op, 0, 1))


def _codes_that_say_nothing(keys: tf.Tensor, _: tf.Tensor, *, metric: str) -> Tensors:
    return [tf.fill([size(keys), (size(keys, 1) + 31) // 16 * 16], tf.constant(255, tf.uint8))]


_NEIGHBORS = Op(
    "NearestNeighbors",
    ("k", "exclude_self", "metric", "Tout"),
    _stock_neighbors,
    _neighbors_gradient,
)
SEARCH = Op("Search", ("exclude_self", "metric"), _stock_search, _search_gradient, devices=("CPU",))
ENCODE_KEYS = Op("EncodeKeys", ("metric",), _codes_that_say_nothing, devices=("CPU",))
