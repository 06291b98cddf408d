"""Distances between every pair of two sets of points, and the nearest of them."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_normops import _arguments, _stock
from tf_normops._arguments import COMPUTE_DTYPES
from tf_normops._broadcast import broadcast_except
from tf_normops._library import ops
from tf_normops._portable import use_stock_ops
from tf_normops._private_api import unconverted

METRICS = ("euclidean", "sqeuclidean", "cosine")


def _broken_rule(x: Iterable[int | None], y: Iterable[int | None]) -> str | None:
    lengths, _, *batches = zip(list(x)[::-1], list(y)[::-1], strict=False)
    if len(set(lengths) - {None}) > 1:
        return "their last axes must be equal"
    if any(len(set(sizes) - {None, 1}) > 1 for sizes in batches):
        return "their batch axes must broadcast"
    return None


def _point_sets(
    function: str, names: tuple[str, str], x: Any, y: Any, metric: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"{function}: metric is {metric!r}, but must be one of {list(METRICS)}")
    if y is None:
        x = y = _arguments.float_tensor(function, names[0], x)
    else:
        x, y = _arguments.float_pair(function, x, y, names)
    for name, points in zip(names, (x, y), strict=True):
        if points.shape.rank is not None and points.shape.rank < 2:
            raise ValueError(
                f"{function}: {name} has shape {points.shape}, but must have rank 2 or more"
            )
    if x.shape.rank is not None and y.shape.rank is not None:
        rule = _broken_rule(x.shape, y.shape)
        if rule is not None:
            raise ValueError(
                f"{function}: {names[0]} has shape {x.shape} and {names[1]} has shape {y.shape}, "
                f"but {rule}"
            )
    return x, y


@unconverted
def pairwise_distance(
    x: Any, y: Any = None, metric: str = "euclidean", *, name: str | None = None
) -> tf.Tensor:
    """The distance of each row of `x` to each row of `y`, accurate however close they lie.

    Args:
        x: Of shape `(..., N, D)`, in float16, bfloat16, float32 or float64.
        y: Of shape `(..., M, D)` and the same dtype; None means `x`. The batch axes broadcast.
        metric: "euclidean", "sqeuclidean" or "cosine" (1 minus the similarity), as in SciPy.
        name: A name for the operation.

    Returns:
        A tensor of shape `(..., N, M)`. It is exactly 0 between identical rows, with gradient 0.
    """
    x, y = _point_sets("pairwise_distance", ("x", "y"), x, y, metric)
    return tf.cast(wide_pairwise(x, y, metric, name), x.dtype)


def wide_pairwise(x: tf.Tensor, y: tf.Tensor, metric: str, name: str | None = None) -> tf.Tensor:
    """The distances in the compute type."""
    if x is not y and not x.shape.rank == y.shape.rank == 2:
        x, y = broadcast_except(x, y, [-2, -1])
    if use_stock_ops():
        with tf.name_scope(name or "pairwise_distance"):
            return _stock.pairwise_distance(x, y, metric)
    return ops.normops_pairwise_distance(x, y, metric, COMPUTE_DTYPES[x.dtype], name=name)


@unconverted
def nearest_neighbors(
    queries: Any,
    keys: Any = None,
    k: int = 1,
    metric: str = "euclidean",
    *,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `k` nearest keys of each query, found exactly and without storing all distances.

    Args:
        queries: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        keys: Of shape `(M, D)` and the same dtype. None searches the queries, and leaves out each
            query itself.
        k: From 1 to the number of candidates.
        metric: As in `pairwise_distance`.
        name: A name for the operation.

    Returns:
        Differentiable distances and int64 indices, each `(N, k)`: nearest first, NaN last, and ties
        to the lower index.
    """
    function, exclude_self = "nearest_neighbors", keys is None
    queries, keys = _point_sets(function, ("queries", "keys"), queries, keys, metric)
    for argument, points in (("queries", queries), ("keys", keys)):
        if points.shape.rank not in (2, None):
            raise ValueError(
                f"{function}: {argument} has shape {points.shape}, but must have rank 2"
            )
    k = _arguments.integer(function, "k", k)
    if not 1 <= k < 2**63:
        raise ValueError(f"{function}: k is {k}, but must be from 1 to the number of candidates")
    count = keys.shape[0] if keys.shape.rank else None
    if count is not None and k > count - exclude_self:
        raise ValueError(
            f"{function}: k is {k}, but must be at most the number of candidates, "
            f"{max(count - exclude_self, 0)}"
        )
    if use_stock_ops():
        with tf.name_scope(name or function):
            distances, indices = _stock.nearest_neighbors(queries, keys, k, exclude_self, metric)
    else:
        distances, indices = ops.normops_nearest_neighbors(
            queries, keys, k, exclude_self, metric, COMPUTE_DTYPES[queries.dtype], name=name
        )
    return tf.cast(distances, queries.dtype), indices
