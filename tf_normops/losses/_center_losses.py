"""ArcFace and CosFace, the softmax losses over a learned centre for each class."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.loss.cross_entropy import cross_entropies, weighted, with_rows
from tf_normops._ops.loss.pairwise_logsumexp import logit_spec
from tf_normops._ops.normalization.l2_normalize import directions, l2_normalize
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.logsumexp import safe_logsumexp
from tf_normops._stock.metrics import root
from tf_normops._stock.normalize import BUILTIN_FLOOR
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type, size
from tf_normops._types import Size, TensorLike
from tf_normops.losses._batch import blank_absent, require_exact

# A product of unit vectors that was taken in bfloat16 may be three roundings above 1.
_MAX_COSINE = 1 + 2**-6


class MarginRule(NamedTuple):
    """Gives the *shifts*: what the margin adds to each sample's cosine with its own centre."""

    # From the embeddings, the centres, the labels and the margin. It returns the centres too.
    of_points: Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    # From those cosines and the margin.
    of_cosines: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def class_cosines(embeddings: tf.Tensor, centers: tf.Tensor) -> tf.Tensor:
    """`(B, C)`. In a trace they remember their points, so that a loss need not compute them."""
    # With this floor, an export takes the form that runs in int8.
    epsilon = BUILTIN_FLOOR if current_target().is_export else 0.0
    x, y = (l2_normalize(in_compute_type(side), -1, epsilon) for side in (embeddings, centers))
    cosines = tf.clip_by_value(tf.matmul(x, y, transpose_b=True), -1, 1)
    if not tf.executing_eagerly():
        cosines._tf_normops_points = embeddings, centers
    return cosines


def points_behind(cosines: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """The embeddings and the centres, if this very tensor was traced by `class_cosines`."""
    return getattr(cosines, "_tf_normops_points", None)


def _checked_points(
    function: str, y_pred: TensorLike, centers: TensorLike
) -> tuple[tf.Tensor, tf.Tensor]:
    # Under mixed precision the embeddings have 16 bits and the centres 32.
    sides = [y_pred, centers]
    for i, side in enumerate(sides):
        if isinstance(side, tf.Tensor) and side.dtype in COMPUTE_DTYPES:
            sides[i] = in_compute_type(side)
    return arguments.point_matrices(function, ("y_pred", "centers"), *sides)


def _checked_labels(
    checks: arguments.Checks,
    y_true: TensorLike,
    rows: tf.Tensor,
    classes: Size,
    present: tf.Tensor | None,
) -> tf.Tensor:
    """The labels in int64. One that is invalid is clipped, since XLA goes on without raising."""
    given = arguments.tensor(checks.function, "y_true", y_true)
    given = arguments.one_for_each(checks.function, "y_true", given, rows)
    if present is not None:  # an absent sample may hold anything, such as a label of -1
        given = tf.where(present, given, tf.zeros_like(given))
    if given.dtype.is_floating:
        labels = tf.cast(given, tf.int64)
    else:
        labels = arguments.comparable_ids(checks.function, "y_true", given)
    labels = tf.maximum(tf.minimum(labels, tf.cast(classes, tf.int64) - 1), 0)
    valid = tf.equal(tf.cast(labels, given.dtype), given)
    limit = classes
    if tf.is_tensor(classes) or classes == 0:
        valid &= classes > 0
        limit = "the number of centers"
    checks.require(
        valid, f"y_true must hold whole numbers from 0 to below {limit}, but holds", given
    )
    require_exact(checks, "y_true", given, None)
    return labels


def center_loss(
    function: str,
    y_true: TensorLike,
    y_pred: TensorLike,
    centers: TensorLike,
    scale: TensorLike,
    margin: TensorLike,
    rule: MarginRule,
    weights: tf.Tensor | None = None,
) -> tf.Tensor:
    """Each sample's weighted loss, by the fused op."""
    checks = arguments.Checks(function)
    spec = logit_spec(y_pred, True, arguments.constant(scale))
    embeddings, centers = _checked_points(function, y_pred, centers)
    present = None if weights is None else tf.not_equal(weights, 0)
    embeddings = blank_absent(embeddings, present)
    labels = _checked_labels(checks, y_true, embeddings, size(centers), present)
    scale = checks.guard(arguments.scalar(function, "scale", scale, embeddings.dtype))
    margin = arguments.scalar(function, "margin", margin, embeddings.dtype)

    centers, shifts = rule.of_points(embeddings, centers, labels, margin)
    classes = tf.range(tf.cast(size(centers), tf.int64))
    return cross_entropies(
        embeddings,
        centers,
        scale,
        labels,
        classes,
        normalize=True,
        spec=spec,
        labels=labels,
        offsets=scale * shifts,
        weights=weights,
    )


def loss_of_cosines(
    function: str,
    y_true: TensorLike,
    cosines: tf.Tensor,
    scale: TensorLike,
    margin: TensorLike,
    rule: MarginRule,
    weights: tf.Tensor | None,
) -> tf.Tensor:
    """`center_loss` by the plain formula, on cosines of shape `(B, C)`."""
    checks = arguments.Checks(function)
    present = None if weights is None else tf.not_equal(weights, 0)
    cosines = blank_absent(in_compute_type(cosines), present)
    labels = _checked_labels(checks, y_true, cosines, size(cosines, 1), present)
    rule_of_cosines = (
        "y_pred must hold cosines, as from tf_normops.layers.ClassCenters, and not the logits of a "
        "Dense layer, but holds"
    )
    # A NaN passes, and shows in the loss.
    checks.require(~(tf.abs(cosines) > _MAX_COSINE), rule_of_cosines, cosines)
    scale = checks.guard(arguments.scalar(function, "scale", scale, cosines.dtype))
    margin = arguments.scalar(function, "margin", margin, cosines.dtype)

    is_own = tf.equal(labels[:, None], tf.range(tf.cast(size(cosines, 1), tf.int64)))
    own = tf.reduce_sum(tf.where(is_own, cosines, 0), 1)
    right = scale * (own + rule.of_cosines(own, margin))
    wrong = safe_logsumexp(tf.where(~is_own, scale * cosines, -math.inf), 1)
    return weighted(tf.nn.softplus(wrong - right), weights)


def check_angle(function: str, margin: TensorLike) -> None:
    """From π on, the right class would be made more likely, and the loss would fall to 0."""
    angle = arguments.constant(margin)
    if angle is not None and angle >= math.pi:
        raise ValueError(
            f"{function}: margin is {angle:g}, but is in radians and must be below π; {angle:g} "
            f"degrees are {math.radians(angle):.3g} radians"
        )


def _additive_shifts(rows: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
    return tf.fill([size(rows)], -margin)


def _angular_shifts(cosine: tf.Tensor, sine: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
    shifts = cosine * (tf.cos(margin) - 1) - sine * tf.sin(margin)
    past_pi = (margin > 0) & (cosine < -tf.cos(margin))
    return tf.where(past_pi, -margin * tf.sin(margin), shifts)


def _angular_shifts_of_points(
    embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor, margin: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    centers, own = with_rows(centers, labels)
    unit, own = tf.unstack(directions(tf.stack([embeddings, own])))
    cosine = tf.reduce_sum(unit * own, 1)
    # Near 0 and π, 1 - cos² has lost its digits. What the embedding has across its centre has not.
    across = tf.reduce_sum(tf.square(unit - cosine[:, None] * own), 1)
    sine = root(tf.where(tf.abs(cosine) < 0.5, 1 - cosine * cosine, across))
    return centers, _angular_shifts(cosine, sine, margin)


ADDITIVE_MARGIN = MarginRule(
    lambda embeddings, centers, _, margin: (centers, _additive_shifts(embeddings, margin)),
    _additive_shifts,
)
ANGULAR_MARGIN = MarginRule(
    _angular_shifts_of_points,
    lambda cosine, margin: _angular_shifts(cosine, root(1 - cosine * cosine), margin),
)


@unconverted
def arcface_loss(
    y_true: TensorLike,
    y_pred: TensorLike,
    centers: TensorLike,
    scale: TensorLike = 64.0,
    margin: TensorLike = 0.5,
) -> tf.Tensor:
    """The cross-entropy over `scale * cos θ`, with `margin` added to the angle of the right class.

    Once that would pass π, `cos θ - margin * sin(margin)` stands in. The gradient is finite at θ =
    0 and π, and for a zero embedding.

    Args:
        y_true: Classes from 0 to C - 1, of shape `(B,)` or `(B, 1)`.
        y_pred: Embeddings, of shape `(B, D)`. They need not have unit length, nor need the centres.
        centers: Of shape `(C, D)`.
        scale: A number or a variable.
        margin: The same, in radians. A constant must be below π.

    Returns:
        A tensor of shape `(B,)`, in float32 for 16-bit input.

    >>> print(f"{tf_normops.losses.arcface_loss([0], [[1.0, 1.0]], tf.eye(2))[0]:.2f}")
    27.24
    """
    check_angle("arcface_loss", margin)
    return center_loss("arcface_loss", y_true, y_pred, centers, scale, margin, ANGULAR_MARGIN)


@unconverted
def cosface_loss(
    y_true: TensorLike,
    y_pred: TensorLike,
    centers: TensorLike,
    scale: TensorLike = 64.0,
    margin: TensorLike = 0.35,
) -> tf.Tensor:
    """As `arcface_loss`, with `cos θ - margin` for the right class.

    >>> print(f"{tf_normops.losses.cosface_loss([0], [[1.0, 1.0]], tf.eye(2))[0]:.2f}")
    22.40
    """
    return center_loss("cosface_loss", y_true, y_pred, centers, scale, margin, ADDITIVE_MARGIN)
