"""Distances between corresponding rows."""

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.eager import eager_float_spec
from tf_normops._runtime.gradients import requested
from tf_normops._runtime.op import Op, gradient_op, optional_gradients
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.metrics import root
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type
from tf_normops._types import Gradients, Shape, TensorLike, Tensors


@unconverted
def squared_l2_distance(
    x: TensorLike, y: TensorLike, *, return_difference: bool = False, name: str | None = None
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

    >>> print(tf_normops.squared_l2_distance([[0.0, 0.0], [3.0, 3.0]], [[3.0, 4.0]]).numpy())
    [[25.]
     [ 1.]]
    """
    eager = SQUARED_L2_DISTANCE.eager_floats(x)
    if eager and not return_difference and len(eager[1]) > 1 and eager_float_spec(y) == eager:
        return SQUARED_L2_DISTANCE.raw(x, y, 0, eager[0], name)[0]  # nothing to check

    x, y = _rows("squared_l2_distance", x, y)
    count = int(bool(return_difference))
    out, *differences = SQUARED_L2_DISTANCE(x, y, num_differences=count, Tout=x.dtype, name=name)
    if return_difference:
        return (out, differences[0])
    return out


@unconverted
def l2_distance(x: TensorLike, y: TensorLike, *, name: str | None = None) -> tf.Tensor:
    """The root of `squared_l2_distance`, on the same shapes. Its gradient at distance 0 is 0.

    >>> print(tf_normops.l2_distance([[0.0, 0.0], [1.0, 1.0]], [[3.0, 4.0], [1.0, 1.0]]).numpy())
    [[5.]
     [0.]]
    """
    x, y = _rows("l2_distance", x, y)
    # The op gives the compute type, which is how its gradient needs the distances.
    return tf.cast(L2_DISTANCE(x, y, Tout=COMPUTE_DTYPES[x.dtype], name=name)[0], x.dtype)


def _rows(function: str, x: TensorLike, y: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    x, y = arguments.float_pair(function, x, y)
    if x.shape.rank is not None and y.shape.rank is not None:
        row_count(function, tuple(x.shape), tuple(y.shape))
    return x, y


def row_count(function: str, x: Shape, y: Shape) -> int | None:
    """The number of distances between tensors of these shapes, which may have unknown sizes."""

    def invalid(rule: str) -> ValueError:
        return ValueError(f"{function}: x has shape {x} and y has shape {y}, but {rule}")

    if len(x) < 2 or len(y) < 2:
        raise invalid("both must have rank 2 or more")
    x_length, y_length = (tf.TensorShape(shape[1:]).num_elements() for shape in (x, y))
    if None not in (x_length, y_length) and x_length != y_length:
        raise invalid("they must have equally many elements beyond the first axis")
    counts: set[int | None] = {x[0], y[0]} - {1}
    if len(counts - {None}) > 1:
        raise invalid("their first axes must be equal, or one of them 1")
    return next(iter(counts - {None} or counts), 1)


def _as_rows(x: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 2:
        return x
    if x.shape[1:].is_fully_defined() and (length := x.shape[1:].num_elements()):
        return tf.reshape(x, [-1, length])
    shape = tf.shape(x, tf.int64)
    return tf.reshape(x, [shape[0], tf.reduce_prod(shape[1:])])


def _stock_squared(
    x: tf.Tensor, y: tf.Tensor, *, num_differences: int, Tout: tf.DType, target: Target
) -> Tensors:
    left = _as_rows(in_compute_type(x))
    right = _as_rows(in_compute_type(y))
    squares = tf.math.squared_difference(left, right)
    distances = tf.cast(tf.reduce_sum(squares, 1, keepdims=True), Tout)
    if num_differences:
        return [distances, tf.cast(left - right, x.dtype)]
    return [distances]


def _stock_root(x: tf.Tensor, y: tf.Tensor, *, Tout: tf.DType, target: Target) -> Tensors:
    return [root(_stock_squared(x, y, num_differences=0, Tout=Tout, target=target)[0])]


def _squared_gradient(op: tf.Operation, dout: tf.Tensor, *ddifference: tf.Tensor) -> Gradients:
    return optional_gradients(_GRAD.raw(*op.inputs, dout, ddifference, *requested(op, 0, 1)))


def _root_gradient(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    dsquare = tf.math.divide_no_nan(tf.convert_to_tensor(dout) / 2, op.outputs[0])
    return _squared_gradient(op, dsquare)


SQUARED_L2_DISTANCE = Op(
    "SquaredL2Distance",
    ("num_differences", "Tout"),
    _stock_squared,
    _squared_gradient,
    gpu_trial=([(5, 48)] * 2, {"num_differences": 0, "Tout": tf.float32}),
)
L2_DISTANCE = Op(
    "L2Distance",
    ("Tout",),
    _stock_root,
    _root_gradient,
    gpu_trial=([(5, 48), (1, 48)], {"Tout": tf.float32}),
)
_GRAD = gradient_op(SQUARED_L2_DISTANCE, 2, ("num_dx", "num_dy"))
