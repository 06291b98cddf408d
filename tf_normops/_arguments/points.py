"""The two sets of points that a pair op takes."""

from collections.abc import Iterable

import tensorflow as tf

from tf_normops._arguments.tensors import float_pair, float_tensor
from tf_normops._types import TensorLike


def _broken_rule(x: Iterable[int | None], y: Iterable[int | None]) -> str | None:
    lengths, _, *batches = zip(list(x)[::-1], list(y)[::-1], strict=False)
    if len(set(lengths) - {None}) > 1:
        return "their last axes must be equal"
    if any(len(set(sizes) - {None, 1}) > 1 for sizes in batches):
        return "their batch axes must broadcast"
    return None


def point_sets(
    function: str, names: tuple[str, str], x: TensorLike, y: TensorLike
) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks two sets of points. None for `y` means `x`."""
    if y is None:
        x = y = float_tensor(function, names[0], x)
    else:
        x, y = float_pair(function, x, y, names)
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


def point_matrices(
    function: str, names: tuple[str, str], x: TensorLike, y: TensorLike
) -> tuple[tf.Tensor, tf.Tensor]:
    """The same without batch axes."""
    sides = point_sets(function, names, x, y)
    for name, points in zip(names, sides, strict=True):
        if points.shape.rank not in (2, None):
            raise ValueError(f"{function}: {name} has shape {points.shape}, but must have rank 2")
    x, y = (side if side.shape.rank else tf.ensure_shape(side, [None, None]) for side in sides)
    return x, y
