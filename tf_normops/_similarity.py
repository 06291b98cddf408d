"""cosine_similarity."""

from typing import Any

import tensorflow as tf

from tf_normops import _arguments, _stock
from tf_normops._arguments import COMPUTE_DTYPES
from tf_normops._broadcast import broadcast_except
from tf_normops._library import ops
from tf_normops._portable import use_stock_ops
from tf_normops._private_api import unconverted

_FUNCTION = "cosine_similarity"


@unconverted
def cosine_similarity(
    x: Any,
    y: Any,
    axis: int | tf.Tensor = -1,
    epsilon: float | tf.Tensor = 1e-12,
    *,
    name: str | None = None,
) -> tf.Tensor:
    """`sum(l2_normalize(x) * l2_normalize(y))` along `axis`, always within [-1, 1].

    Unlike Keras's loss of this name, it is not negated.

    Args:
        x: float16, bfloat16, float32 or float64.
        y: Of the same dtype, and the same size along `axis`. The other axes broadcast.
        axis: The axis of the broadcast shape to reduce and drop.
        epsilon: As in `l2_normalize`, with the mode "max_squared".
        name: A name for the operation.
    """
    x, y = _arguments.float_pair(_FUNCTION, x, y)
    return tf.cast(wide_cosine(x, y, axis, epsilon, name), x.dtype)


def wide_cosine(
    x: tf.Tensor, y: tf.Tensor, axis: Any, epsilon: Any, name: str | None = None
) -> tf.Tensor:
    """The cosines in the compute type."""
    epsilon = _arguments.epsilon_or_tensor(_FUNCTION, epsilon)
    axis = _arguments.axis_or_tensor(_FUNCTION, axis, tf.TensorShape(None))
    if isinstance(axis, int) and x.shape.rank is not None and y.shape.rank is not None:
        cosines_shape(_FUNCTION, x.shape, y.shape, axis)
    if not (x.shape.is_fully_defined() and x.shape == y.shape):
        x, y = broadcast_except(x, y, [axis])
    if not isinstance(axis, int) or not isinstance(epsilon, float) or use_stock_ops():
        with tf.name_scope(name or _FUNCTION):
            return _stock.cosine_similarity(x, y, axis, epsilon)
    return ops.normops_cosine_similarity(
        x, y, axis, repr(epsilon), COMPUTE_DTYPES[x.dtype], name=name
    )


def cosines_shape(
    function: str, x: tf.TensorShape, y: tf.TensorShape, axis: int
) -> tuple[Any, ...]:
    """The result's shape, for inputs of known rank."""

    def mismatch() -> ValueError:
        return ValueError(
            f"{function}: x has shape {x} and y has shape {y}, but they must be equal along axis "
            f"{axis} and broadcast along the others"
        )

    try:
        both = tf.broadcast_static_shape(x, y)
    except ValueError:
        raise mismatch() from None
    position = _arguments.axis(function, axis, both) % both.rank
    from_end = position - both.rank
    if len({shape[from_end] if shape.rank >= -from_end else 1 for shape in (x, y)} - {None}) > 1:
        raise mismatch()
    return (*both[:position], *both[position + 1 :])
