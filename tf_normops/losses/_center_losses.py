"""ArcFace and CosFace, the softmax losses over a learned centre for each class."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import COMPUTE_DTYPES, in_compute_type, size
from tf_normops._ops.checks import require
from tf_normops._ops.l2_normalize import directions
from tf_normops._ops.metrics import root
from tf_normops._ops.pairwise_distance import point_matrices
from tf_normops._ops.pairwise_logsumexp import logsumexps
from tf_normops._runtime.private_api import unconverted
from tf_normops.losses._batch import unless_merged

# From unit embeddings, their own unit centres and the margin, to what stands for their cosines.
Target = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


def _with_rows(table: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The table and some of its rows. Their gradients are added in place, with no second table."""

    @tf.custom_gradient
    def both(table: tf.Tensor) -> Any:
        def gradient(dtable: tf.Tensor, drows: tf.Tensor) -> tf.Tensor:
            return tf.tensor_scatter_nd_add(dtable, rows[:, None], drows)

        return [tf.identity(table), tf.gather(table, rows)], unconverted(gradient)

    if (table.shape.num_elements() or math.inf) < 2**16:  # too small for that to matter
        return table, tf.gather(table, rows)
    whole, taken = both(table)
    return whole, taken


def _loss(
    function: str, y_true: Any, y_pred: Any, centers: Any, scale: Any, margin: Any, target: Target
) -> tf.Tensor:
    # Under mixed precision the embeddings have 16 bits and the centres 32.
    sides = [
        in_compute_type(side)
        if isinstance(side, tf.Tensor) and side.dtype in COMPUTE_DTYPES
        else side
        for side in (y_pred, centers)
    ]
    unit, centers = map(directions, point_matrices(function, ("y_pred", "centers"), *sides))
    scale = arguments.scalar(function, "scale", scale, unit.dtype)
    margin = arguments.scalar(function, "margin", margin, unit.dtype)

    given = arguments.one_for_each(
        function, "y_true", arguments.tensor(function, "y_true", y_true), unit
    )
    labels = (
        tf.cast(given, tf.int64)
        if given.dtype.is_floating
        else arguments.integers(function, "y_true", given)
    )
    classes = tf.cast(tf.range(size(centers)), tf.int64)
    valid = (
        (labels >= 0)
        & (labels < tf.size(classes, tf.int64))
        & tf.equal(tf.cast(labels, given.dtype), given)
    )
    limit = centers.shape[0] or "the number of centers"
    message = f"{function}: y_true must hold whole numbers from 0 to below {limit}, but holds"
    scale = unless_merged(
        function, "y_true", "", given, True, require(valid, message, given, scale)
    )

    centers, own = _with_rows(centers, tf.where(valid, labels, 0))
    wrong = logsumexps(unit * scale, centers, None, labels, classes)[0]
    return tf.nn.softplus(wrong - scale * target(unit, own, margin))


def _angular_margin(unit: tf.Tensor, own: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
    cosine = tf.reduce_sum(unit * own, 1)
    # Near 0 and π, 1 - cos² has lost its digits. What the embedding has across its centre has not.
    across = tf.reduce_sum(tf.square(unit - cosine[:, None] * own), 1)
    sine = root(tf.where(tf.abs(cosine) < 0.5, 1 - cosine * cosine, across))
    widened = cosine * tf.cos(margin) - sine * tf.sin(margin)
    past_pi = (margin > 0) & (cosine < -tf.cos(margin))
    return tf.where(past_pi, cosine - margin * tf.sin(margin), widened)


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
        margin: The same, in radians.

    Returns:
        A tensor of shape `(B,)`, in float32 for 16-bit input.

    >>> print(f"{tf_normops.losses.arcface_loss([0], [[1.0, 1.0]], tf.eye(2))[0]:.2f}")
    27.24
    """
    return _loss("arcface_loss", y_true, y_pred, centers, scale, margin, _angular_margin)


@unconverted
def cosface_loss(
    y_true: Any, y_pred: Any, centers: Any, scale: Any = 64.0, margin: Any = 0.35
) -> tf.Tensor:
    """As `arcface_loss`, with `cos θ - margin` for the right class.

    >>> print(f"{tf_normops.losses.cosface_loss([0], [[1.0, 1.0]], tf.eye(2))[0]:.2f}")
    22.40
    """

    def target(unit: tf.Tensor, own: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(unit * own, 1) - margin

    return _loss("cosface_loss", y_true, y_pred, centers, scale, margin, target)
