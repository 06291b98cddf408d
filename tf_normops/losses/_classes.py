"""The losses as serialisable Keras classes. Their options are attributes."""

from typing import Any

import tensorflow as tf

from tf_normops._tensors import with_shape
from tf_normops._types import TensorLike
from tf_normops.losses._base import BatchLoss, Loss, register, whole_vectors
from tf_normops.losses._batch import check_temperature, column, sample_weights
from tf_normops.losses._info_nce import info_nce_loss
from tf_normops.losses._margin_losses import (
    DistanceMetric,
    check_distance_metric,
    contrastive_loss,
    lifted_struct_loss,
    triplet_hard_loss,
    triplet_semihard_loss,
)
from tf_normops.losses._supcon import supcon_loss
from tf_normops.losses._two_towers import losses_and_mean


@register
class TripletSemiHardLoss(BatchLoss):
    """See `triplet_semihard_loss`. Keras gives the class its weights and masks.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0], [100.0, 0.0]]
    >>> loss = tf_normops.losses.TripletSemiHardLoss()
    >>> print(loss([0, 0, 1, 1, 0], points, sample_weight=[1, 1, 1, 1, 0]).numpy())
    1.0
    """

    _function = triplet_semihard_loss
    _option_names = ("margin", "distance_metric", "across_replicas")

    def __init__(
        self,
        margin: TensorLike = 1.0,
        distance_metric: DistanceMetric = "L2",
        name: str | None = None,
        *,
        across_replicas: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        check_distance_metric(type(self).__name__, distance_metric)
        self.margin = margin
        self.distance_metric = distance_metric
        self.across_replicas = across_replicas


@register
class TripletHardLoss(BatchLoss):
    """See `triplet_hard_loss`.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0]]
    >>> print(tf_normops.losses.TripletHardLoss(margin=2.0)([0, 0, 1, 1], points).numpy())
    3.5
    """

    _function = triplet_hard_loss
    _option_names = ("margin", "soft", "distance_metric", "across_replicas")

    def __init__(
        self,
        margin: TensorLike = 1.0,
        soft: bool = False,
        distance_metric: DistanceMetric = "L2",
        name: str | None = None,
        *,
        across_replicas: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        check_distance_metric(type(self).__name__, distance_metric)
        self.margin = margin
        self.soft = soft
        self.distance_metric = distance_metric
        self.across_replicas = across_replicas


@register
class LiftedStructLoss(BatchLoss):
    """See `lifted_struct_loss`.

    >>> points = [[0.0, 0.0], [2.0, 0.0], [1.0, 0.0], [5.0, 0.0]]
    >>> print(f"{tf_normops.losses.LiftedStructLoss()([0, 0, 1, 1], points):.2f}")
    7.60
    """

    _function = lifted_struct_loss
    _option_names = ("margin", "across_replicas")

    def __init__(
        self,
        margin: TensorLike = 1.0,
        name: str | None = None,
        *,
        across_replicas: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.margin = margin
        self.across_replicas = across_replicas


@register
class ContrastiveLoss(Loss):
    """See `contrastive_loss`.

    >>> print(tf_normops.losses.ContrastiveLoss()([1, 1], [1.0, 3.0], [1, 0]).numpy())
    0.5
    """

    _function = contrastive_loss
    _option_names = ("margin",)

    def __init__(
        self,
        margin: TensorLike = 1.0,
        reduction: str | None = "sum_over_batch_size",
        name: str = "contrastive_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(reduction=reduction, name=name, **kwargs)
        self.margin = margin

    def _reduced(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> tf.Tensor:
        # A pair that is absent may hold anything, and 0 times NaN would still be NaN.
        mask = getattr(y_pred, "_keras_mask", None)
        if sample_weight is None and mask is None:
            return super()._reduced(y_true, y_pred, None)
        name = type(self).__name__
        distances = tf.cast(column(name, "y_pred", y_pred, self.dtype), self.dtype)
        present = tf.not_equal(sample_weights(name, sample_weight, distances), 0)
        if mask is not None:
            mask = tf.broadcast_to(tf.reshape(mask, [-1]), tf.shape(present))
            present &= mask
        distances = tf.where(present, distances, 0)
        distances._keras_mask = mask
        y_true = tf.where(present, tf.cast(column(name, "y_true", y_true), self.dtype), 0)
        return super()._reduced(y_true, distances, sample_weight)


@register
class InfoNCELoss(BatchLoss):
    """The mean of `info_nce_loss` over the pairs that are present.

    `y_pred` has shape `(B, 1 + C, D)`: each query, its right candidate, and any hard negatives.
    Every query meets the candidates of all. `y_true` holds the candidates' ids, as `(B, C)`, or
    those of the right ones alone. A candidate with the id of a query's right one is no wrong answer
    for it. After the first column, an id of -1 marks padding. One value throughout the batch, such
    as a dummy of zeros, counts as no ids.

    For a sampling correction or a learned temperature, use `tf_normops.layers.InfoNCE`.

    >>> pairs = tf.stack([tf.eye(2), tf.eye(2)], 1)
    >>> print(f"{tf_normops.losses.InfoNCELoss(temperature=1.0)([7, 9], pairs):.4f}")
    0.3133
    """

    _function = info_nce_loss
    _option_names = ("temperature", "normalize", "symmetric", "across_replicas")

    def __init__(
        self,
        temperature: TensorLike = 0.07,
        *,
        normalize: bool = True,
        symmetric: bool = False,
        across_replicas: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_temperature(type(self).__name__, temperature)
        self.temperature = temperature
        self.normalize = normalize
        self.symmetric = symmetric
        self.across_replicas = across_replicas

    def _weighted(
        self, y_true: TensorLike, y_pred: tf.Tensor, sample_weight: TensorLike | None
    ) -> tf.Tensor:
        name = type(self).__name__
        if not y_pred.shape.is_compatible_with([None] * 3) or y_pred.shape[1:2] in ([0], [1]):
            raise ValueError(
                f"{name}: y_pred has shape {y_pred.shape}, but must be (batch, 2, features), or "
                "have more than 2 with hard negatives; stack the queries and the candidates with "
                "keras.ops.stack([queries, candidates], 1)"
            )
        queries, candidates = _split(with_shape(y_pred, [None] * 3))
        mask = getattr(y_pred, "_keras_mask", None)
        if mask is None:
            masks = (None, None)
        else:
            masks = _split(whole_vectors(mask, y_pred))
        _, mean = losses_and_mean(
            name,
            queries,
            candidates,
            ids=y_true,
            ids_may_be_dummies=True,
            weights=sample_weight,
            query_mask=masks[0],
            candidate_mask=masks[1],
            **self._options(),
        )
        return mean

    def _whole_samples(self, mask: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """A hard negative that is masked is absent, but its query stays."""
        return tf.reduce_all(whole_vectors(mask, y_pred)[:, :2], 1)


def _split(stacked: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What is the queries', and what the candidates'."""
    first, rest = tf.split(stacked, [1, -1], 1)
    return tf.squeeze(first, 1), rest


@register
class SupConLoss(BatchLoss):
    """See `supcon_loss`.

    >>> points = [[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]
    >>> print(f"{tf_normops.losses.SupConLoss(temperature=1.0)([0, 0, 1], points):.4f}")
    0.3133
    """

    _function = supcon_loss
    _option_names = ("temperature", "across_replicas")

    def __init__(
        self, temperature: TensorLike = 0.1, *, across_replicas: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_temperature(type(self).__name__, temperature)
        self.temperature = temperature
        self.across_replicas = across_replicas
