"""ArcFace and CosFace, the softmax losses over a learned centre for each class."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.cross_entropy import Softmax, cross_entropies, with_rows
from tf_normops._ops.l2_normalize import directions
from tf_normops._ops.pairwise_logsumexp import hints_for
from tf_normops._runtime.private_api import unconverted
from tf_normops._stock.metrics import root
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type, size
from tf_normops.losses._batch import require_exact

# From the embeddings, the centres, the labels and the margin, to the centres again and what is
# added to each embedding's cosine with its own.
Margin = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def _checked_points(function: str, y_pred: Any, centers: Any) -> tuple[tf.Tensor, tf.Tensor]:
    # Under mixed precision the embeddings have 16 bits and the centres 32.
    sides = [
        in_compute_type(side)
        if isinstance(side, tf.Tensor) and side.dtype in COMPUTE_DTYPES
        else side
        for side in (y_pred, centers)
    ]
    return arguments.point_matrices(function, ("y_pred", "centers"), *sides)


def _checked_labels(
    checks: arguments.Checks, y_true: Any, embeddings: tf.Tensor, centers: tf.Tensor
) -> tf.Tensor:
    """In int64. One that fails the check is clipped, since XLA goes on without raising."""
    given = arguments.tensor(checks.function, "y_true", y_true)
    given = arguments.one_for_each(checks.function, "y_true", given, embeddings)
    if given.dtype.is_floating:
        labels = tf.cast(given, tf.int64)
    else:
        labels = arguments.comparable_ids(checks.function, "y_true", given)
    labels = tf.maximum(tf.minimum(labels, tf.cast(size(centers), tf.int64) - 1), 0)
    valid = tf.equal(tf.cast(labels, given.dtype), given)
    if not centers.shape[0]:
        valid &= size(centers) > 0
    limit = centers.shape[0] or "the number of centers"
    checks.require(
        valid, f"y_true must hold whole numbers from 0 to below {limit}, but holds", given
    )
    require_exact(checks, "y_true", given, None)
    return labels


def center_loss(
    function: str,
    y_true: Any,
    y_pred: Any,
    centers: Any,
    scale: Any,
    margin: Any,
    apply_margin: Margin,
    weights: tf.Tensor | None = None,
) -> tf.Tensor:
    checks, hints = arguments.Checks(function), hints_for(y_pred, True, arguments.constant(scale))
    embeddings, centers = _checked_points(function, y_pred, centers)
    labels = _checked_labels(checks, y_true, embeddings, centers)
    scale = checks.guard(arguments.scalar(function, "scale", scale, embeddings.dtype))
    margin = arguments.scalar(function, "margin", margin, embeddings.dtype)

    centers, shifts = apply_margin(embeddings, centers, labels, margin)
    classes = tf.cast(tf.range(size(centers)), tf.int64)
    softmax = Softmax(embeddings, centers, scale, None, labels, classes, weights, True, hints)
    return cross_entropies(softmax, labels, scale * shifts)


def check_angle(function: str, margin: Any) -> None:
    """From π on, the right class would be made more likely, and the loss would fall to 0."""
    angle = arguments.constant(margin)
    if angle is not None and angle >= math.pi:
        raise ValueError(
            f"{function}: margin is {angle:g}, but is in radians and must be below π; {angle:g} "
            f"degrees are {math.radians(angle):.3g} radians"
        )


def additive_margin(
    embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor, margin: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    return centers, tf.fill([size(embeddings)], -margin)


def angular_margin(
    embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor, margin: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    centers, own = with_rows(centers, labels)
    unit, own = tf.unstack(directions(tf.stack([embeddings, own])))
    cosine = tf.reduce_sum(unit * own, 1)
    # Near 0 and π, 1 - cos² has lost its digits. What the embedding has across its centre has not.
    across = tf.reduce_sum(tf.square(unit - cosine[:, None] * own), 1)
    sine = root(tf.where(tf.abs(cosine) < 0.5, 1 - cosine * cosine, across))
    shifts = cosine * (tf.cos(margin) - 1) - sine * tf.sin(margin)
    past_pi = (margin > 0) & (cosine < -tf.cos(margin))
    return centers, tf.where(past_pi, -margin * tf.sin(margin), shifts)


@unconverted
def arcface_loss(
    y_true: Any, y_pred: Any, centers: Any, scale: Any = 64.0, margin: Any = 0.5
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
    return center_loss("arcface_loss", y_true, y_pred, centers, scale, margin, angular_margin)


@unconverted
def cosface_loss(
    y_true: Any, y_pred: Any, centers: Any, scale: Any = 64.0, margin: Any = 0.35
) -> tf.Tensor:
    """As `arcface_loss`, with `cos θ - margin` for the right class.

    >>> print(f"{tf_normops.losses.cosface_loss([0], [[1.0, 1.0]], tf.eye(2))[0]:.2f}")
    22.40
    """
    return center_loss("cosface_loss", y_true, y_pred, centers, scale, margin, additive_margin)
