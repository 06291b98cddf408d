"""ArcFace and CosFace as Keras losses, on the cosines that `layers.ClassCenters` gives."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._tensors import size, with_shape
from tf_normops._types import Size, TensorLike
from tf_normops.losses._base import Loss, register, whole_samples
from tf_normops.losses._batch import sample_weights
from tf_normops.losses._center_losses import (
    ADDITIVE_MARGIN,
    ANGULAR_MARGIN,
    MarginRule,
    arcface_loss,
    center_loss,
    check_angle,
    cosface_loss,
    loss_of_cosines,
    points_behind,
)


class _MarginLoss(Loss):
    _rule: ClassVar[MarginRule]
    _option_names = ("scale", "margin")

    def __init__(self, scale: TensorLike, margin: TensorLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale
        self.margin = margin

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self._losses(y_true, y_pred, None)

    def _reduced(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> tf.Tensor:
        """As Keras does it, but the weights go into the op, whose gradient then needs one sweep."""
        if type(self).call is not _MarginLoss.call:
            return super()._reduced(y_true, y_pred, sample_weight)
        name = type(self).__name__
        mask = getattr(y_pred, "_keras_mask", None)
        with keras.name_scope(self.name):
            y_pred = arguments.tensor(name, "y_pred", y_pred, self.dtype)
            # Even the size of the cosines must not be asked for, or they would be computed.
            points = points_behind(y_pred)
            rows = tf.cast(y_pred, self.dtype) if points is None else points[0]
            weights = None
            counted = tf.ones([size(rows)], self.dtype)
            if sample_weight is not None or mask is not None:
                weights = sample_weights(name, sample_weight, rows)
            if mask is not None:
                present = whole_samples(mask, y_pred)
                weights = tf.where(present, weights, 0)
                counted = tf.cast(present, self.dtype)
            if self.reduction == "mean_with_sample_weight" and weights is not None:
                counted = tf.cast(weights, self.dtype)
            return self._reduction_of(self._losses(y_true, y_pred, weights), tf.reduce_sum(counted))

    def _losses(
        self, y_true: TensorLike, y_pred: tf.Tensor, weights: tf.Tensor | None
    ) -> tf.Tensor:
        name = type(self).__name__
        options = (self.scale, self.margin, self._rule, weights)
        if not y_pred.shape.is_compatible_with([None, None]):
            raise ValueError(
                f"{name}: y_pred has shape {y_pred.shape}, but must be cosines of shape (batch, "
                "classes), as from tf_normops.layers.ClassCenters"
            )
        points = points_behind(y_pred)
        cosines = with_shape(tf.cast(y_pred, self.dtype), [None, None])
        classes = size(cosines, 1) if points is None else size(points[1])
        labels = _class_numbers(name, y_true, classes, weights)
        if points is None:
            losses = loss_of_cosines(name, labels, cosines, *options)
        else:
            embeddings, centers = points
            losses = center_loss(name, labels, embeddings, centers, *options)
        return tf.cast(losses, self.dtype)


def _class_numbers(
    function: str, y_true: TensorLike, classes: Size, weights: tf.Tensor | None
) -> tf.Tensor:
    """One-hot rows become numbers. Where nothing can raise, any other row becomes -1."""
    y_true = arguments.tensor(function, "y_true", y_true)
    if y_true.shape.rank != 2 or y_true.shape[1] == 1:
        return y_true
    width = size(y_true, 1)
    if isinstance(width, int) and isinstance(classes, int) and width != classes:
        raise ValueError(
            f"{function}: y_true has shape {y_true.shape}, but must hold class numbers, or one-hot "
            f"rows of {classes}"
        )
    rows = tf.cast(y_true, tf.float32)
    sums = tf.reduce_sum(tf.abs(rows), 1)
    is_one_hot = tf.equal(tf.reduce_max(rows, 1), 1) & tf.equal(sums, 1) & tf.equal(width, classes)
    is_valid = is_one_hot | tf.equal(width, 1)
    if weights is not None:
        is_valid |= tf.equal(weights, 0)
    checks = arguments.Checks(function)
    rule = "y_true has a row that is not one-hot, as a margin needs. Its largest value is"
    checks.require(is_valid, rule, tf.reduce_max(rows, 1))
    numbers = checks.guard(tf.where(is_one_hot, tf.argmax(rows, 1), -1))
    if isinstance(width, int):
        return numbers
    # Only a run will tell whether this is a column of class numbers after all.
    column = tf.cast(y_true[:, 0], tf.float64)
    return tf.where(tf.equal(width, 1), column, tf.cast(numbers, tf.float64))


@register
class ArcFaceLoss(_MarginLoss):
    """See `arcface_loss`. It is an ordinary Keras loss, with one value for each sample.

    `y_true` holds class numbers or one-hot rows, and `y_pred` each sample's cosine with each class.
    If those come straight from `tf_normops.layers.ClassCenters`, a traced loss runs on its
    embeddings and centres. The step then stores no cosines, unless a metric reads them.

    >>> model = keras.Sequential([keras.Input((4,)), tf_normops.layers.ClassCenters(4)])
    >>> loss = tf_normops.losses.ArcFaceLoss()
    >>> model.compile(keras.optimizers.Adam(0.1), loss, metrics=["accuracy"])
    >>> model.fit(np.eye(4), np.arange(4), epochs=20, verbose=0).history["accuracy"][-1]
    1.0
    """

    _function = arcface_loss
    _rule = ANGULAR_MARGIN

    def __init__(self, scale: TensorLike = 64.0, margin: TensorLike = 0.5, **kwargs: Any) -> None:
        super().__init__(scale, margin, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "margin":
            check_angle(type(self).__name__, value)
        super().__setattr__(name, value)


@register
class CosFaceLoss(_MarginLoss):
    """As `ArcFaceLoss`, with `cosface_loss`.

    >>> print(f"{tf_normops.losses.CosFaceLoss()([0], [[0.5, 0.5]]):.2f}")
    22.40
    """

    _function = cosface_loss
    _rule = ADDITIVE_MARGIN

    def __init__(self, scale: TensorLike = 64.0, margin: TensorLike = 0.35, **kwargs: Any) -> None:
        super().__init__(scale, margin, **kwargs)
