"""Distances between corresponding rows."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_normops import _arguments, _stock
from tf_normops._library import ops
from tf_normops._portable import use_stock_ops
from tf_normops._private_api import eager_floats, unconverted


@unconverted
def squared_l2_distance(
    x: Any, y: Any, *, return_difference: bool = False, name: str | None = None
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """The squared Euclidean distance of each row of `x` to the same row of `y`.

    Args:
        x: float16, bfloat16, float32 or float64, of rank 2 or more. It is flattened to `(N, D)`.
        y: Like `x`, with the same dtype and `D`. Either of the two may have one row, which is
            broadcast.
        return_difference: Whether to return `x - y` too.
        name: A name for the operation.

    Returns:
        The distances, of shape `(N, 1)`; or those and the difference, of shape `(N, D)`.
    """
    eager = eager_floats(x)
    if eager and not return_difference and len(eager[1]) > 1 and eager_floats(y) == eager:
        return ops.normops_squared_l2_distance(x, y, 0, eager[0], name)[0]  # nothing to check

    x, y = _arguments.float_pair("squared_l2_distance", x, y)
    out, *differences = squared_distance_as(x.dtype, x, y, return_difference, name)
    return (out, differences[0]) if return_difference else out


def squared_distance_as(
    dtype: tf.DType, x: tf.Tensor, y: tf.Tensor, with_difference: bool, name: str | None = None
) -> list[tf.Tensor]:
    """The distances in `dtype`, which may be float32 beside 16-bit inputs, then any difference."""
    _check_rows("squared_l2_distance", x, y)
    if use_stock_ops():
        with tf.name_scope(name or "squared_l2_distance"):
            return list(_stock.squared_l2_distance(x, y, dtype))[: 2 if with_difference else 1]
    out, differences = ops.normops_squared_l2_distance(
        x, y, int(bool(with_difference)), dtype, name=name
    )
    return [out, *differences]


@unconverted
def l2_distance(x: Any, y: Any, *, name: str | None = None) -> tf.Tensor:
    """The root of `squared_l2_distance`, on the same shapes. Its gradient at distance 0 is 0."""
    x, y = _arguments.float_pair("l2_distance", x, y)
    return tf.cast(wide_distance(x, y, name), x.dtype)


def wide_distance(x: tf.Tensor, y: tf.Tensor, name: str | None = None) -> tf.Tensor:
    """The distances in the compute type, which is how the gradient needs them."""
    _check_rows("l2_distance", x, y)
    if use_stock_ops():
        with tf.name_scope(name or "l2_distance"):
            return _stock.l2_distance(x, y)
    return ops.normops_l2_distance(x, y, _arguments.COMPUTE_DTYPES[x.dtype], name=name)


def _check_rows(function: str, x: tf.Tensor, y: tf.Tensor) -> None:
    if x.shape.rank is not None and y.shape.rank is not None:
        row_count(function, tuple(x.shape), tuple(y.shape))


def row_count(function: str, x: Sequence[Any], y: Sequence[Any]) -> int | None:
    """The number of distances between tensors of these shapes, which may have unknown sizes."""

    def invalid(rule: str) -> ValueError:
        return ValueError(f"{function}: x has shape {x} and y has shape {y}, but {rule}")

    if len(x) < 2 or len(y) < 2:
        raise invalid("both must have rank 2 or more")
    if None not in x[1:] and None not in y[1:] and math.prod(x[1:]) != math.prod(y[1:]):
        raise invalid("they must have equally many elements beyond the first axis")
    counts: set[int | None] = {x[0], y[0]} - {1}
    if len(counts - {None}) > 1:
        raise invalid("their first axes must be equal, or one of them 1")
    return next(iter(counts - {None} or counts), 1)
