"""nearest_neighbors. It runs on the search op, or on a plain one that has a CUDA kernel too."""

from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.neighbors.columns import Columns
from tf_normops._ops.neighbors.search import eager_parts, query_rows, search, stock_search
from tf_normops._ops.neighbors.search_gradient import search_gradient
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.op import Op
from tf_normops._runtime.scopes import current_scope
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.metrics import DISTANCES, SEARCH_METRICS
from tf_normops._tensors import COMPUTE_DTYPES, maximum, size, with_shape
from tf_normops._types import IdLists, Size, TensorLike, Tensors


@unconverted
def nearest_neighbors(
    queries: TensorLike,
    keys: TensorLike | None = None,
    k: int | tf.Tensor = 1,
    metric: str = "euclidean",
    *,
    exclude: IdLists | None = None,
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
    function = "nearest_neighbors"
    if current_scope().exporter.calibrates:  # LiteRT would abort the process that runs it
        raise ValueError(
            f"{function}: an exact search cannot run in int8. Quantise the embedder alone, or give "
            "the converter no representative_dataset and make the keys an input of the model"
        )
    exclude_self = keys is None
    checks = arguments.Checks(function)
    arguments.choice(function, "metric", metric, SEARCH_METRICS)
    queries, searched = arguments.point_matrices(function, ("queries", "keys"), queries, keys)
    k = _checked_k(checks, k, searched, exclude_self)
    plain = exclude is None and _is_plain(queries, searched, k, metric)
    op_checks_k = plain and searched.shape[0] is None
    if isinstance(k, int) and not op_checks_k:
        _require_enough_keys(checks, k, searched, exclude_self)

    if plain:
        wide = COMPUTE_DTYPES[searched.dtype]
        distances, indices = _NEIGHBORS(
            queries, searched, k=k, exclude_self=exclude_self, metric=metric, Tout=wide, name=name
        )
    else:
        count = tf.cast(size(searched), tf.int64)
        if exclude is not None:
            exclude = arguments.exclusions(checks, exclude, queries)
            rule = "exclude must hold indices below the number of keys, but holds"
            checks.require(exclude.values < count, rule, exclude.values)
        columns = Columns(searched, used=count)
        distances, indices = search(
            checks.guard(queries), columns, k, metric, exclude, exclude_self=exclude_self, name=name
        )
        indices = checks.guard_indices(indices)
    return tf.cast(distances, queries.dtype), indices


def _checked_k(checks: arguments.Checks, k: Size, keys: tf.Tensor, exclude_self: bool) -> Size:
    function = checks.function
    candidates = size(keys) - int(exclude_self)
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
    candidates = maximum(size(keys) - int(exclude_self), 0)
    rule = f"k is {k}, but must be at most the number of candidates,"
    checks.require(candidates >= k, rule, candidates)


def _is_plain(queries: tf.Tensor, keys: tf.Tensor, k: Size, metric: str) -> bool:
    """Whether the op that has a CUDA kernel too can do this search, and is the faster way."""
    target = current_target()
    size_may_depend_on_data = keys.shape[0] is None and target.under_xla
    if metric not in DISTANCES or tf.is_tensor(k) or size_may_depend_on_data:
        return False
    if target.kind == "CPU":  # where only the other op can be cut into parts
        return len(eager_parts(queries, keys, k)) == 1
    return target.favours_differences(keys)


def _stock_neighbors(
    queries: tf.Tensor, keys: tf.Tensor, *, k: int, Tout: tf.DType, **attrs: Any
) -> Tensors:
    queries, keys = (with_shape(side, [None, None]) for side in (queries, keys))
    checks = arguments.Checks("nearest_neighbors")
    _require_enough_keys(checks, k, keys, attrs["exclude_self"])
    count = tf.cast(size(keys), tf.int64)
    return stock_search(checks.guard(queries), keys, count, k=k, **attrs)


_NEIGHBORS = Op(
    "NearestNeighbors",
    ("k", "exclude_self", "metric", "Tout"),
    _stock_neighbors,
    search_gradient,
    gpu_trial=(
        [(5, 8), (90, 8)],
        {"k": 3, "exclude_self": False, "metric": "euclidean", "Tout": tf.float32},
    ),
    batched_rows=query_rows,
)
