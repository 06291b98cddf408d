"""pairwise_distance, and the *pull* that the gradient of every metric is made of.

The pull on a point is a weighted sum of its differences from the points of the other side.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.l2_normalize import L2_NORMALIZE, L2_NORMALIZE_GRAD
from tf_normops._runtime.batching import every_input
from tf_normops._runtime.gradients import requested
from tf_normops._runtime.op import Op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.distance_matrix import distance_matrix
from tf_normops._stock.metrics import DISTANCES
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type
from tf_normops._types import Gradients, TensorLike, Tensors

# From the points of both sides and the weights, to the pull on side 0 or 1.
Pull = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, int], tf.Tensor]


@unconverted
def pairwise_distance(
    x: TensorLike,
    y: TensorLike | None = None,
    metric: str = "euclidean",
    *,
    name: str | None = None,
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
    arguments.choice("pairwise_distance", "metric", metric, DISTANCES)
    x, others = arguments.point_sets("pairwise_distance", ("x", "y"), x, y)
    if x is not others and not x.shape.rank == others.shape.rank == 2:
        x, others = arguments.broadcast_except(x, others, [-2, -1])
    (distances,) = PAIRWISE_DISTANCE(
        x, others, metric=metric, Tout=COMPUTE_DTYPES[x.dtype], name=name
    )
    return tf.cast(distances, x.dtype)


def _stock_distances(
    x: tf.Tensor, y: tf.Tensor, *, metric: str, Tout: tf.DType, target: Target
) -> Tensors:
    return [distance_matrix(x, y, metric, target)]


def _stock_pull(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, *, target: Target) -> Tensors:
    centre = tf.stop_gradient(tf.reduce_mean(x, -2, keepdims=True))  # to lessen cancellation
    return [tf.reduce_sum(weights, -1, keepdims=True) * (x - centre) - weights @ (y - centre)]


def _transposed(matrices: tf.Tensor) -> tf.Tensor:
    rank = tf.rank(matrices)
    return tf.transpose(matrices, tf.concat([tf.range(rank - 2), [rank - 1, rank - 2]], 0))


def pull_all(x: tf.Tensor, y: tf.Tensor, weights: tf.Tensor, side: int) -> tf.Tensor:
    if side == 0:
        return _PULL.raw(x, y, weights)
    return _PULL.raw(y, x, _transposed(weights))


def gradients_from_pulls(
    sides: Tensors, weights: tf.Tensor, metric: str, pull: Pull, wanted: list[int]
) -> Gradients:
    """In the compute type, those of the two sides that have a 1 in `wanted`."""
    given = [in_compute_type(side) for side in sides]
    points = given
    on_directions = metric in DISTANCES and DISTANCES[metric].on_directions
    to_direction = (-1, 1, "0.0", "max_norm")
    if on_directions:
        points = [L2_NORMALIZE.raw(side, *to_direction, [])[0] for side in given]

    def gradient(side: int) -> tf.Tensor:
        result = pull(points[0], points[1], weights, side)
        if on_directions:
            return L2_NORMALIZE_GRAD.raw(given[side], result, [], *to_direction)
        return result

    return [gradient(side) if needed else None for side, needed in enumerate(wanted)]


def _gradient(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    dout = tf.convert_to_tensor(dout)
    wanted = requested(op, 0, 1)
    if op.inputs[0] is op.inputs[1]:  # the matrix is symmetric, so one pull does for both sides
        dout = dout + _transposed(dout)
        wanted = [1, 0]
    metric = PAIRWISE_DISTANCE.attrs_of(op)["metric"]
    weights = DISTANCES[metric].weights(dout, op.outputs[0])
    gradients = gradients_from_pulls(op.inputs, weights, metric, pull_all, wanted)
    return [None if found is None else tf.cast(found, op.inputs[0].dtype) for found in gradients]


PAIRWISE_DISTANCE = Op(
    "PairwiseDistance",
    ("metric", "Tout"),
    _stock_distances,
    _gradient,
    batched_inputs=every_input,
    gpu_trial=([(5, 24), (7, 24)], {"metric": "euclidean", "Tout": tf.float32}),
)
_PULL = Op("PairwisePull", (), _stock_pull, batched_inputs=every_input)
