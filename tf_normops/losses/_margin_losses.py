"""The losses of TensorFlow Addons as functions: triplet, lifted and contrastive."""

from collections.abc import Callable

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.loss.mining import MINING_LOSS
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.metrics import DISTANCES
from tf_normops._stock.mining import mine_matrix
from tf_normops._tensors import in_compute_type
from tf_normops._types import TensorLike
from tf_normops.losses._batch import Batch, column, labelled_batch
from tf_normops.losses._replicas import as_function_result

DistanceMetric = str | Callable[[tf.Tensor], tf.Tensor]

_METRICS = {"L2": "euclidean", "squared-L2": "sqeuclidean", "angular": "cosine"}
_METRICS |= {name: name for name in DISTANCES}


def check_distance_metric(function: str, metric: object) -> None:
    if not callable(metric) and not (isinstance(metric, str) and metric in _METRICS):
        raise ValueError(
            f"{function}: distance_metric is {metric!r}, but must be a callable or one of "
            f"{list(_METRICS)}"
        )


def _mine(
    function: str, batch: Batch, margin: TensorLike, rule: str, metric: DistanceMetric
) -> tf.Tensor:
    check_distance_metric(function, metric)
    margin = arguments.scalar(function, "margin", margin, batch.weights.dtype)
    if isinstance(metric, str):
        return as_function_result(
            MINING_LOSS(*batch, margin, rule=rule, metric=_METRICS[metric])[0]
        )
    return as_function_result(mine_matrix(*batch, margin, rule, metric, current_target()))


@unconverted
def triplet_semihard_loss(
    y_true: TensorLike,
    y_pred: TensorLike,
    margin: TensorLike = 1.0,
    distance_metric: DistanceMetric = "L2",
    *,
    sample_weight: TensorLike | None = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The mean over positive pairs (a, p) of `max(margin + d_ap - d_an, 0)`.

    n is the nearest negative that is farther from a than p is, or else the farthest negative.

    Args:
        y_true: Class labels, of shape `(B,)` or `(B, 1)`.
        y_pred: Embeddings, of shape `(B, D)`. The loss is float32 if they are 16-bit.
        margin: How much farther than the positive the negative should be. It may be a variable.
        distance_metric: "L2", "squared-L2", "angular" (1 minus the cosine), SciPy's name for one
            of those, or a callable from embeddings to their distance matrix.
        sample_weight: A scalar, or one for each sample. It multiplies the terms of which the sample
            is the anchor. A sample of weight 0 is absent, as a positive and a negative too.
        across_replicas: Whether to mine the samples of all replicas of a `tf.distribute` strategy.

    Returns:
        A scalar, which is 0 if there is no positive pair or no negative. On several replicas it has
        shape `(1,)`, so that Keras divides it by their number; it is not divided here.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0]]
    >>> print(tf_normops.losses.triplet_semihard_loss([0, 0, 1, 1], points).numpy())
    1.0
    """
    function = "triplet_semihard_loss"
    batch = labelled_batch(
        function, "TripletSemiHardLoss", y_true, y_pred, sample_weight, across_replicas
    )
    return _mine(function, batch, margin, "semihard", distance_metric)


@unconverted
def triplet_hard_loss(
    y_true: TensorLike,
    y_pred: TensorLike,
    margin: TensorLike = 1.0,
    soft: bool = False,
    distance_metric: DistanceMetric = "L2",
    *,
    sample_weight: TensorLike | None = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The mean over anchors of `max(gap + margin, 0)`, or of `softplus(gap)` if `soft`.

    The gap is the distance of the farthest positive (0 if there is none) minus that of the nearest
    negative. The other arguments are those of `triplet_semihard_loss`.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0]]
    >>> print(tf_normops.losses.triplet_hard_loss([0, 0, 1, 1], points).numpy())
    2.5
    """
    function = "triplet_hard_loss"
    batch = labelled_batch(
        function, "TripletHardLoss", y_true, y_pred, sample_weight, across_replicas
    )
    rule = "soft_hard" if soft else "hard"
    return _mine(function, batch, margin, rule, distance_metric)


@unconverted
def lifted_struct_loss(
    y_true: TensorLike | None = None,
    y_pred: TensorLike | None = None,
    margin: TensorLike = 1.0,
    *,
    labels: TensorLike | None = None,
    embeddings: TensorLike | None = None,
    sample_weight: TensorLike | None = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """Half the mean over positive pairs (i, j) of `max(J, 0)²`.

    `J = d_ij + log(sum(exp(margin - d)))`, the sum being over the negatives of i and of j. The
    arguments are those of `triplet_semihard_loss`; `labels` and `embeddings` are Addons' names for
    the first two.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0]]
    >>> print(f"{tf_normops.losses.lifted_struct_loss([0, 0, 1, 1], points):.2f}")
    7.60
    """
    function = "lifted_struct_loss"
    if (y_true is None) == (labels is None) or (y_pred is None) == (embeddings is None):
        raise TypeError(
            f"{function}: give either y_true or labels, and either y_pred or embeddings"
        )
    if labels is not None:
        y_true = labels
    if y_pred is None:
        y_pred = embeddings
    batch = labelled_batch(
        function, "LiftedStructLoss", y_true, y_pred, sample_weight, across_replicas
    )
    return _mine(function, batch, margin, "lifted", "L2")


@unconverted
def contrastive_loss(y_true: TensorLike, y_pred: TensorLike, margin: TensorLike = 1.0) -> tf.Tensor:
    """`y d² + (1 - y) max(margin - d, 0)²` for each pair.

    Args:
        y_true: 1 for a similar pair and 0 for another, of shape `(B,)` or `(B, 1)`.
        y_pred: The pairs' distances, of shape `(B,)` or `(B, 1)`.
        margin: How far apart the other pairs should be.

    Returns:
        A tensor of shape `(B,)`, in float32 if the distances are 16-bit.

    >>> print(tf_normops.losses.contrastive_loss([1, 0], [3.0, 0.5]).numpy())
    [9.   0.25]
    """
    function = "contrastive_loss"
    distance = column(function, "y_pred", arguments.float_tensor(function, "y_pred", y_pred))
    distance = in_compute_type(distance)
    similar = tf.cast(column(function, "y_true", y_true), distance.dtype)
    if not similar.shape.is_compatible_with(distance.shape):
        raise ValueError(
            f"{function}: y_true has {similar.shape[0]} values and y_pred has {distance.shape[0]}, "
            "but they must have equally many"
        )
    checks = arguments.Checks(function)
    rule = "y_true must be from 0 to 1, where 1 marks a similar pair, but holds"
    checks.require((similar >= 0) & (similar <= 1), rule, similar)
    similar = tf.reshape(checks.guard(similar), tf.shape(distance))
    margin = tf.cast(arguments.tensor(function, "margin", margin, distance.dtype), distance.dtype)
    shortfall = tf.maximum(margin - distance, 0)
    # In this order a weight of 0 cancels a distance whose square would overflow.
    return similar * distance * distance + (1 - similar) * shortfall * shortfall
