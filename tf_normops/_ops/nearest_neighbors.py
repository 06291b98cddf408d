"""nearest_neighbors, and the search that an index builds on.

Its ops have one gradient and one stock form. The plain one has a CUDA kernel too.
"""

import math
import os
import sys
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.pairwise_distance import differences_beat_matmuls
from tf_normops._ops.search_gradient import search_gradient
from tf_normops._runtime import library
from tf_normops._runtime.devices import targets_cpu
from tf_normops._runtime.op import Op
from tf_normops._runtime.private_api import unconverted
from tf_normops._runtime.scopes import current_scope
from tf_normops._stock.bounds import size_may_depend_on_data
from tf_normops._stock.filters import KeyFacts, Queries
from tf_normops._stock.metrics import DISTANCES, SEARCH_METRICS, between_rows
from tf_normops._stock.search import ShortlistSearch
from tf_normops._tensors import (
    COMPUTE_DTYPES,
    HOST,
    Tensors,
    ceil_div,
    int64,
    most,
    size,
    take_rows,
    with_shape,
)

# About as many multiplications as the kernels, which are for Linux only, make in a second.
_WORK_OF_A_CALL = 2**35 * (len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1)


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
        exclude: The indices of the keys that a query must not be given: `(N, E)` or ragged, or
            `(E,)` for all queries. Negative values are padding.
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
    checks = arguments.Checks(function)
    arguments.choice(function, "metric", metric, SEARCH_METRICS)
    queries, keys = arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    k = _checked_k(checks, k, keys, exclude_self)
    plain = exclude is None and _is_plain(queries, keys, k, metric)
    if isinstance(k, int) and not (plain and keys.shape[0] is None):  # which the plain op checks
        _require_enough_keys(checks, k, keys, exclude_self)

    if plain:
        attrs: dict[str, Any] = {"k": k, "exclude_self": exclude_self, "metric": metric}
        distances, indices = _NEIGHBORS(
            queries, keys, Tout=COMPUTE_DTYPES[keys.dtype], name=name, **attrs
        )
    else:
        count = tf.cast(size(keys), tf.int64)
        if exclude is not None:
            exclude = arguments.exclusions(checks, exclude, queries)
            rule = "exclude must hold indices below the number of keys, but holds"
            checks.require(exclude.values < count, rule, exclude.values)
        columns = Columns(keys, used=count)
        distances, indices = search(
            checks.guard(queries), columns, k, metric, exclude, None, exclude_self, name
        )
        indices = checks.guard_indices(indices)
    return tf.cast(distances, queries.dtype), indices


def _checked_k(checks: arguments.Checks, k: Any, keys: tf.Tensor, exclude_self: bool) -> Any:
    function, candidates = checks.function, size(keys) - int(exclude_self)
    if arguments.is_variable(k):
        k = arguments.scalar(function, "k", arguments.integers(function, "k", k), tf.int64)
        valid = (k >= 1) & (k <= tf.cast(candidates, tf.int64))
        checks.require(valid, "k must be from 1 to the number of candidates, but is", k)
        return tf.cast(tf.clip_by_value(k, 0, tf.cast(size(keys), tf.int64)), tf.int32)
    k = arguments.integer(function, "k", k)
    if not 1 <= k < 2**63:
        raise ValueError(f"{function}: k is {k}, but must be from 1 to the number of candidates")
    return k


def _require_enough_keys(
    checks: arguments.Checks, k: int, keys: tf.Tensor, exclude_self: bool
) -> None:
    candidates = most(size(keys) - int(exclude_self), 0)
    rule = f"k is {k}, but must be at most the number of candidates,"
    checks.require(candidates >= k, rule, candidates)


def _is_plain(queries: tf.Tensor, keys: tf.Tensor, k: Any, metric: str) -> bool:
    """Whether the op that has a CUDA kernel too can do this search, and is the faster way."""
    if metric not in DISTANCES or tf.is_tensor(k) or size_may_depend_on_data(keys):
        return False
    return (
        len(eager_parts(queries, keys, k)) == 1 if targets_cpu() else differences_beat_matmuls(keys)
    )


def eager_parts(queries: tf.Tensor, keys: Any, k: Any) -> list[slice]:
    """Python notices Ctrl-C only between ops, so a long eager search takes its queries in parts."""
    if not tf.executing_eagerly():
        return [slice(None)]
    rows, (count, length) = queries.shape[0], keys.shape
    work = rows * (count * (length + 16) + 2**12 * int(k))
    # A call with very few queries would sum in another order, and so change the last bits.
    parts = max(min(ceil_div(work, _WORK_OF_A_CALL), rows // 16), 1)
    return [slice(rows * i // parts, rows * (i + 1) // parts) for i in range(parts)]


class Columns(NamedTuple):
    """Keys, and what is known of each: tensors, arrays or variables, and None for the rest.

    Only the first `used` rows are searched.
    """

    keys: Any
    ids: Any = None
    attributes: Any = None
    squares: Any = None  # of key_squares, for the stock form
    codes: Any = None  # of encode_keys, for the kernel
    centre: Any = None  # which the codes are about
    used: Any = None
    valid: Any = None  # false for a row without a key

    def needed(self, has_where: bool) -> "Columns":
        """Only those that a search reads here, so that an export holds no others."""
        unneeded = ["squares"] if SEARCH.kernel_can_run() else ["codes", "centre"]
        if not has_where:
            unneeded.append("attributes")
        return self._replace(**dict.fromkeys(unneeded))


def unfilled_distance(metric: str) -> float:
    return -math.inf if metric == "dot" else math.inf


@unconverted
def search(
    queries: tf.Tensor,
    columns: Columns,
    k: Any,
    metric: str,
    exclude: arguments.Exclusions | None = None,
    where: tf.Tensor | None = None,
    exclude_self: bool = False,
    name: str | None = None,
) -> Tensors:
    """Distances in the compute type, and indices. Every negative value of `where` matches all."""
    wide, by_kernel = COMPUTE_DTYPES[queries.dtype], SEARCH.kernel_can_run()
    columns = columns.needed(has_where=where is not None)
    dtypes = Columns(queries.dtype, tf.int64, tf.int64, wide, tf.uint8, wide, tf.int64, tf.bool)
    keys, ids, attributes, squares, codes, centre, used, valid = (
        tf.constant([], dtype) if column is None else column
        for column, dtype in zip(columns, dtypes, strict=True)
    )
    no_columns, nothing = tf.zeros([1, 0], tf.int64), tf.zeros([0], tf.int64)
    values, spans = exclude or (no_columns, None)
    dense, ragged, spans = (
        (values, nothing, nothing) if spans is None else (no_columns, values, spans)
    )

    def call(
        queries: tf.Tensor, dense: tf.Tensor, spans: tf.Tensor, where: tf.Tensor, **attrs: Any
    ) -> Tensors:
        inputs = [queries, keys, used, tf.zeros([k, 0], tf.int32), dense, ids, codes, centre]
        inputs += [squares, ragged, spans, valid, attributes, where]
        return SEARCH(*inputs, metric=metric, name=name, **attrs)

    by_query = [queries, dense, spans, no_columns if where is None else where]
    if not by_kernel or len(parts := eager_parts(queries, keys, k)) == 1:
        return call(*by_query, exclude_self=exclude_self)
    # A result that cannot fit must fail now, and not after hours of parts that do.
    rows = len(queries)
    tf.raw_ops.Empty(shape=[rows, k], dtype=tf.int64)
    if exclude_self:
        own = tf.range(rows, dtype=tf.int64)[:, None]
        by_query[1] = tf.concat([tf.broadcast_to(dense, [rows, dense.shape[1]]), own], 1)
    results = [
        call(
            *(given[part] if len(given) == rows else given for given in by_query),
            exclude_self=False,
        )
        for part in parts
    ]
    return [tf.concat(pieces, 0) for pieces in zip(*results, strict=True)]


def encode_keys(keys: tf.Tensor, centre: tf.Tensor, metric: str) -> tf.Tensor:
    """The codes that the CPU's kernel screens by. Without kernels, they have no columns."""
    if library.ops is None:
        return tf.zeros([size(keys), 0], tf.uint8)
    with tf.device(HOST):
        return ENCODE_KEYS.raw(keys, centre, metric)


def _stock_search(*inputs: tf.Tensor, exclude_self: bool, metric: str) -> Tensors:
    """Of SearchV2, or of Search, which lacks the last five inputs."""
    queries, keys, count, places = inputs[:4]
    queries, keys, places = (with_shape(t, [None, None]) for t in (queries, keys, places))
    if places.shape[0] == 0:
        return [tf.zeros([size(queries), 0], t) for t in (COMPUTE_DTYPES[keys.dtype], tf.int64)]
    optional = [None if t.shape.num_elements() == 0 else t for t in inputs[4:]]
    optional += [None] * (10 - len(optional))
    exclude, ids, _, _, squares, ragged, spans, valid, attributes, where = optional
    exclude, where = (
        None if t is None or t.shape[1:] == [0] else with_shape(t, [None, None])
        for t in (exclude, where)
    )
    if exclude is not None and exclude.shape[1] is None and current_scope().portable:
        # ONNX Runtime reshapes nothing that is empty, so the rows get one place of padding.
        exclude = tf.pad(exclude, [[0, 0], [0, 1]], constant_values=-1)
    count = tf.minimum(count, tf.cast(size(keys), tf.int64))
    if keys.shape[0] == 0:  # there must be a row to gather, even if it is never found
        keys, where = tf.zeros([1, size(keys, 1)], keys.dtype), None

    own = int64(tf.range(size(queries))) if exclude_self else None
    asked = Queries(queries, own, exclude, None if ragged is None else spans, where)
    facts = KeyFacts(count, ids, valid, attributes)
    indices = ShortlistSearch(asked, keys, facts, ragged, squares, size(places), metric).indices()

    # The keys that were found are measured again, this time with a gradient.
    filled = indices >= 0
    found = take_rows(keys, tf.maximum(indices, 0))
    found = tf.where(filled[:, :, None], found, tf.ones([], keys.dtype))
    distances = between_rows(queries[:, None], found, metric)
    return tf.where(filled, distances, unfilled_distance(metric)), indices


def _stock_neighbors(
    queries: tf.Tensor, keys: tf.Tensor, *, k: int, Tout: tf.DType, **attrs: Any
) -> Tensors:
    queries, keys = (with_shape(side, [None, None]) for side in (queries, keys))
    checks = arguments.Checks("nearest_neighbors")
    _require_enough_keys(checks, k, keys, attrs["exclude_self"])
    count = tf.cast(size(keys), tf.int64)
    return _stock_search(checks.guard(queries), keys, count, tf.zeros([k, 0]), **attrs)


def _stock_codes(keys: tf.Tensor, _: tf.Tensor, *, metric: str) -> Tensors:
    """Bytes of 255 mark a key that has no codes, which the screen always lets through."""
    width = ceil_div(size(keys, 1), 16) * 16 + 16  # CodeBytes of cc/core/search_args.h
    return [tf.fill([size(keys), width], tf.constant(255, tf.uint8))]


_NEIGHBORS = Op(
    "NearestNeighbors",
    ("k", "exclude_self", "metric", "Tout"),
    _stock_neighbors,
    search_gradient,
    gpu_trial=(
        [(5, 8), (90, 8)],
        {"k": 3, "exclude_self": False, "metric": "euclidean", "Tout": tf.float32},
    ),
)
# Models that were stored with 0.2.0 hold this op, which has no filter but a dense `exclude`.
Op("Search", ("exclude_self", "metric"), _stock_search, search_gradient)
SEARCH = Op("SearchV2", ("exclude_self", "metric"), _stock_search, search_gradient)
ENCODE_KEYS = Op("EncodeKeys", ("metric",), _stock_codes)
