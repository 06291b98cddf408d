"""The mining losses as one op."""

import tensorflow as tf

from tf_normops._ops.distance.pairwise_distance import PAIRWISE_DISTANCE
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Op, gradient_op
from tf_normops._runtime.targets import Target
from tf_normops._stock.distance_matrix import distance_matrix, has_few_differences
from tf_normops._stock.mining import batch_padded_to_max_size, mine_matrix
from tf_normops._stock.triplets import TripletLoss
from tf_normops._tensors import with_ranks
from tf_normops._types import Gradients, Tensors


def _stock(*inputs: tf.Tensor, rule: str, metric: str, target: Target) -> Tensors:
    x, labels, weights, margin = with_ranks(inputs, (2, 1, 1, 0))
    by_kernel = target.favours_differences(x) and PAIRWISE_DISTANCE.kernel_can_run()

    def measure(points: tf.Tensor) -> tf.Tensor:
        if by_kernel:
            return PAIRWISE_DISTANCE(points, points, metric=metric, Tout=points.dtype)[0]
        return distance_matrix(points, points, metric, target)

    # The lifted loss depends on every distance, and a triplet loss on only a few.
    if rule == "lifted" or has_few_differences(x, x, target.max_mined_differences):
        return [mine_matrix(x, labels, weights, margin, rule, measure, target)]
    x, labels, weights = batch_padded_to_max_size(x, labels, weights, target)
    loss = TripletLoss(labels, weights, rule, metric, measure, by_kernel, target)
    return [loss(x, weights, margin)]


def _gradient(op: tf.Operation, dloss: tf.Tensor, *_: tf.Tensor) -> Gradients:
    attrs = attrs_of(op, "rule", "metric")
    dx, dweights, dmargin = _GRAD.raw(*op.inputs, dloss, *op.outputs[1:], *attrs)
    return [dx, None, dweights, dmargin]


MINING_LOSS = Op(
    "MiningLossV2",
    ("rule", "metric"),
    _stock,
    _gradient,
    saved_outputs=3,
    saves_gradients=True,
)
_GRAD = gradient_op(MINING_LOSS, inputs=4)
