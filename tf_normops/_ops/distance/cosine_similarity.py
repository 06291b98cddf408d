"""cosine_similarity."""

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.batching import every_input
from tf_normops._runtime.gradients import attrs_of, requested
from tf_normops._runtime.op import Op, gradient_op, optional_gradients
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.normalize import takes_plain_line, unit_and_norm
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Gradients, Shape, TensorLike, Tensors

_FUNCTION = "cosine_similarity"


@unconverted
def cosine_similarity(
    x: TensorLike,
    y: TensorLike,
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

    >>> print(tf_normops.cosine_similarity([[2.0, 0.0], [0.0, 3.0]], [-1.0, 0.0]).numpy() + 0)
    [-1.  0.]
    """
    x, y = arguments.float_pair(_FUNCTION, x, y)
    epsilon = arguments.epsilon_or_tensor(_FUNCTION, epsilon)
    axis = arguments.axis_or_tensor(_FUNCTION, axis, tf.TensorShape(None))
    if isinstance(axis, int) and x.shape.rank is not None and y.shape.rank is not None:
        cosines_shape(_FUNCTION, x.shape, y.shape, axis)
    return tf.cast(unrounded_cosines(x, y, axis, epsilon, name), x.dtype)


def unrounded_cosines(
    x: tf.Tensor,
    y: tf.Tensor,
    axis: int | tf.Tensor,
    epsilon: float | tf.Tensor,
    name: str | None = None,
) -> tf.Tensor:
    """In the compute type, for arguments that have been checked."""
    if not (x.shape.is_fully_defined() and x.shape == y.shape):
        x, y = arguments.broadcast_except(x, y, [axis])
    return _COSINE(x, y, axis=axis, epsilon=epsilon, Tout=COMPUTE_DTYPES[x.dtype], name=name)[0]


def cosines_shape(function: str, x: tf.TensorShape, y: tf.TensorShape, axis: int) -> Shape:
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
    position = arguments.axis(function, axis, both) % both.rank
    from_end = position - both.rank
    lengths = {shape[from_end] if shape.rank >= -from_end else 1 for shape in (x, y)}
    if len(lengths - {None}) > 1:
        raise mismatch()
    return (*both[:position], *both[position + 1 :])


def _stock(
    x: tf.Tensor,
    y: tf.Tensor,
    *,
    axis: int | tf.Tensor,
    epsilon: float | tf.Tensor,
    Tout: tf.DType,
    target: Target,
) -> Tensors:
    u, v = (unit_and_norm(side, axis, epsilon, "max_squared", target)[0] for side in (x, y))
    cosine = tf.reduce_sum(u * v, axis)
    if takes_plain_line(x, epsilon, "max_squared", target):
        return [tf.clip_by_value(cosine, -1, 1)]
    # The clip only removes rounding errors, so it must not touch the derivatives.
    return [cosine + tf.stop_gradient(tf.clip_by_value(cosine, -1, 1) - cosine)]


def _gradient(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    attrs = attrs_of(op, "axis", "epsilon")
    return optional_gradients(_GRAD.raw(*op.inputs, dout, *attrs, *requested(op, 0, 1)))


_COSINE = Op(
    "CosineSimilarity",
    ("axis", "epsilon", "Tout"),
    _stock,
    _gradient,
    every_input,
    float_attrs=("epsilon",),
    gpu_trial=([(5, 48)] * 2, {"axis": -1, "epsilon": 1e-12, "Tout": tf.float32}),
)
_GRAD = gradient_op(_COSINE, 2, ("num_dx", "num_dy"), every_input)
