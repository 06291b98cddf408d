"""The losses as serialisable Keras classes."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_normops.losses._batch import DistanceMetric, check_metric, column
from tf_normops.losses._functions import (
    contrastive_loss,
    lifted_struct_loss,
    register,
    triplet_hard_loss,
    triplet_semihard_loss,
)


class _Loss(keras.losses.Loss):
    def __init__(
        self, function: Callable[..., tf.Tensor], options: dict[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_metric(type(self).__name__, options.get("distance_metric", "L2"))
        self._function = function
        self._options = options

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self._function(y_true, y_pred, **self._options)

    def get_config(self) -> dict[str, Any]:
        options = keras.saving.serialize_keras_object(self._options)
        return {**super().get_config(), "dtype": self.dtype, **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(
            **{key: keras.saving.deserialize_keras_object(value) for key, value in config.items()}
        )


class _MiningLoss(_Loss):
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        # Keras casts labels to float, which would merge large ones. So each integer label becomes
        # the position of its first sample.
        labels = column(type(self).__name__, "y_true", tf.convert_to_tensor(y_true))
        if labels.dtype.size > 4 or not labels.dtype.is_floating:
            positions = tf.range(tf.size(labels))
            same = tf.equal(labels[:, None], labels[None, :])
            labels = tf.reduce_min(tf.where(same, positions, tf.size(labels)), 1)
        return super().__call__(labels, y_pred, sample_weight)


@register
class TripletSemiHardLoss(_MiningLoss):
    """See `triplet_semihard_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        distance_metric: DistanceMetric = "L2",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        options = {"margin": margin, "distance_metric": distance_metric}
        super().__init__(triplet_semihard_loss, options, name=name, **kwargs)


@register
class TripletHardLoss(_MiningLoss):
    """See `triplet_hard_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        soft: bool = False,
        distance_metric: DistanceMetric = "L2",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        options = {"margin": margin, "soft": soft, "distance_metric": distance_metric}
        super().__init__(triplet_hard_loss, options, name=name, **kwargs)


@register
class LiftedStructLoss(_MiningLoss):
    """See `lifted_struct_loss`."""

    def __init__(self, margin: float = 1.0, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(lifted_struct_loss, {"margin": margin}, name=name, **kwargs)


@register
class ContrastiveLoss(_Loss):
    """See `contrastive_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        reduction: str | None = "sum_over_batch_size",
        name: str = "contrastive_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            contrastive_loss, {"margin": margin}, reduction=reduction, name=name, **kwargs
        )
