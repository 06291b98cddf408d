"""pairwise_distance, and the *pull* that the gradient of every metric is made of.

The pull on a point is a weighted sum of its differences from the points of the other side.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import COMPUTE_DTYPES, in_compute_type
from tf_normops._ops.broadcast import broadcast_except
from tf_normops._ops.expansion import pairwise_squares
from tf_normops._ops.l2_normalize import L2_NORMALIZE, L2_NORMALIZE_GRAD, unit_and_norm
from tf_normops._ops.metrics import DISTANCES, check_metric
from tf_normops._runtime.batching import every_input
from tf_normops._runtime.op import Gradients, Op, Tensors, attr
from tf_normops._runtime.private_api import requested, unconverted

# From the points of both sides and the weights, to the pull on side 0 or 1.
Pull = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, int], tf.Tensor]


def _broken_rule(x: Iterable[int | None], y: Iterable[int | None]) -> str | None:
    lengths, _, *batches = zip(list(x)[::-1], list(y)[::-1], strict=False)
    if len(set(lengths) - {None}) > 1:
        return "their last axes must be equal"
    if any(len(set(sizes) - {None, 1}) > 1 for sizes in batches):
        return "their batch axes must broadcast"
    return None


def point_sets(
    function: str, names: tuple[str, str], x: Any, y: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Checks two sets of points. None for `y` means `x`."""
    if y is None:
        x = y = arguments.float_tensor(function, names[0], x)
    else:
        x, y = arguments.float_pair(function, x, y, names)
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
    function: str, names: tuple[str, str], x: Any, y: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The same without batch axes."""
    sides = point_sets(function, names, x, y)
    for name, points in zip(names, sides, strict=True):
        if points.shape.rank not in (2, None):
            raise ValueError(f"{function}: {name} has shape {points.shape}, but must have rank 2")
    x, y = (side if side.shape.rank else tf.ensure_shape(side, [None, None]) for side in sides)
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

    >>> print(tf_normops.pairwise_distance([[10000.0, 0.0], [10003.0, 4.0]]).numpy())
    [[0. 5.]
     [5. 0.]]
    """
    check_metric("pairwise_distance", metric)
    x, y = point_sets("pairwise_distance", ("x", "y"), x, y)
    if x is not y and not x.shape.rank == y.shape.rank == 2:
        x, y = broadcast_except(x, y, [-2, -1])
    (distances,) = PAIRWISE_DISTANCE(x, y, metric=metric, Tout=COMPUTE_DTYPES[x.dtype], name=name)
    return tf.cast(distances, x.dtype)


def _stock_distances(x: tf.Tensor, y: tf.Tensor, *, metric: str, Tout: tf.DType) -> Tensors:
    sides = [in_compute_type(side) for side in ([x] if x is y else [x, y])]
    from_squares = DISTANCES[metric].from_squares
    if not DISTANCES[metric].on_directions:
        return [from_squares(pairwise_squares(sides[0], sides[-1]))]
    units, norms = zip(*(unit_and_norm(side, -1, 0.0, "max_norm") for side in sides), strict=True)
    zero = (norms[0] <= 0) | tf.expand_dims(norms[-1][..., 0] <= 0, -2)
    return [tf.where(zero, tf.ones([], Tout), from_squares(pairwise_squares(units[0], units[-1])))]


def _stock_pull(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor) -> Tensors:
    centre = tf.stop_gradient(tf.reduce_mean(x, -2, keepdims=True))  # to lessen cancellation
    return [tf.reduce_sum(weights, -1, keepdims=True) * (x - centre) - weights @ (y - centre)]


def _transposed(matrices: tf.Tensor) -> tf.Tensor:
    rank = tf.rank(matrices)
    return tf.transpose(matrices, tf.concat([tf.range(rank - 2), [rank - 1, rank - 2]], 0))


def pull_all(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
    return _PULL.raw(x, y, weights) if side == 0 else _PULL.raw(y, x, _transposed(weights))


def distance_gradients(
    op: tf.Operation, dout: tf.Tensor, pull: Pull, sides: list[int]
) -> Gradients:
    """Those of inputs 0 and 1 that have a 1 in `sides`, for an op whose output 0 is distances."""
    metric = DISTANCES[attr(op, "metric")]
    weights = metric.weights(dout, op.outputs[0])
    points = given = [in_compute_type(op.inputs[side]) for side in (0, 1)]
    to_direction = (-1, 1, "0.0", "max_norm")
    if metric.on_directions:
        points = [L2_NORMALIZE.raw(side, *to_direction, [])[0] for side in given]

    def gradient(side: int) -> tf.Tensor:
        result = pull(points[0], points[1], weights, side)
        if metric.on_directions:
            result = L2_NORMALIZE_GRAD.raw(given[side], result, [], *to_direction)
        return tf.cast(result, op.inputs[side].dtype)

    return [gradient(side) if needed else None for side, needed in enumerate(sides)]


def _gradient(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    dout = tf.convert_to_tensor(dout)
    if op.inputs[0] is op.inputs[1]:  # the matrix is symmetric, so one pull does for both sides
        return distance_gradients(op, dout + _transposed(dout), pull_all, [1, 0])
    return distance_gradients(op, dout, pull_all, requested(op, 0, 1))


PAIRWISE_DISTANCE = Op(
    "PairwiseDistance",
    ("metric", "Tout"),
    _stock_distances,
    _gradient,
    batched_inputs=every_input,
)
_PULL = Op("PairwisePull", (), _stock_pull, batched_inputs=every_input)
