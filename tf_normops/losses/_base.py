"""What the Keras classes of the losses have in common."""

import contextvars
from collections.abc import Callable
from typing import ClassVar

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.call_stack import Caller, called_from
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import Config, TensorLike
from tf_normops.losses._batch import sample_weights
from tf_normops.losses._replicas import replica_count

register = keras.saving.register_keras_serializable(package="tf_normops")

# `call` takes no weights, and a user's subclass may override it. Each replica has its own thread.
_weights: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("weights", default=None)


class Loss(keras.losses.Loss):
    _function: ClassVar[Callable[..., tf.Tensor]]
    _option_names: ClassVar[tuple[str, ...]]  # attributes, which the function takes as keywords

    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> tf.Tensor:
        self._refuse_keras2()
        for argument, value in (("y_true", y_true), ("y_pred", y_pred)):
            arguments.refuse_unless_dense(type(self).__name__, argument, value)
        return self._reduced(y_true, y_pred, sample_weight)

    def _reduced(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike
    ) -> tf.Tensor:
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return type(self)._function(y_true, y_pred, **self._options())

    def _reduction_of(self, losses: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
        """Keras's own, for losses that hold their weights already. A mean divides by `count`."""
        if self.reduction in (None, "none"):
            return losses
        total = tf.reduce_sum(losses)
        if self.reduction == "sum":
            return total
        return tf.math.divide_no_nan(total, tf.cast(count * replica_count(), total.dtype))

    def _options(self) -> Config:
        return {name: getattr(self, name) for name in self._option_names}

    def _refuse_keras2(self) -> None:
        if called_from(Caller.KERAS_2_LOSS):
            raise TypeError(
                f"{type(self).__name__} is a Keras 3 class, to which tf_keras would pass no "
                f"weights; use the function tf_normops.losses.{type(self)._function.__name__}"
            )

    def get_config(self) -> Config:
        # A variable is saved as its value: a loss has no weights.
        options = {
            name: value.numpy().item() if isinstance(value, tf.Variable | keras.Variable) else value
            for name, value in self._options().items()
        }
        serialized = keras.saving.serialize_keras_object(options)
        return {**super().get_config(), "dtype": self.dtype, **serialized}

    @classmethod
    def from_config(cls, config: Config) -> "Loss":
        return cls(
            **{key: keras.saving.deserialize_keras_object(value) for key, value in config.items()}
        )


class BatchLoss(Loss):
    """A loss whose terms depend on the whole batch, so that weights and masks must go into it."""

    def _reduced(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike
    ) -> tf.Tensor:
        name = type(self).__name__
        mask = getattr(y_pred, "_keras_mask", None)
        if sample_weight is not None and self.reduction == "mean_with_sample_weight":
            raise ValueError(
                f"{name}: reduction is 'mean_with_sample_weight', which this loss cannot apply to "
                "weights; use the default reduction, and divide the weights by their mean"
            )
        with keras.name_scope(self.name):
            # Unlike Keras, this leaves the labels as they are: a float would merge large ones.
            y_pred = self._predictions(arguments.tensor(name, "y_pred", y_pred, self.dtype))
            if mask is not None:
                weights = sample_weights(name, sample_weight, y_pred)
                sample_weight = tf.where(self._whole_samples(mask, y_pred), weights, 0)
                y_pred._keras_mask = mask  # which a cast has dropped
            token = _weights.set(sample_weight)
            try:
                loss = tf.cast(tf.reduce_sum(self.call(y_true, y_pred)), self.dtype)
            finally:
                _weights.reset(token)
            return self._reduction_of(loss, 1)

    def _whole_samples(self, mask: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return whole_samples(mask, y_pred)

    def _predictions(self, y_pred: tf.Tensor) -> tf.Tensor:
        """In this loss's dtype, or in 16 bits where the function would widen them to it.

        A GPU multiplies those faster. A subclass with a `call` of its own gets what Keras gives.
        """
        stays = COMPUTE_DTYPES.get(y_pred.dtype) == self.dtype and type(self).call is BatchLoss.call
        if stays:
            return y_pred
        return tf.cast(y_pred, self.dtype)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self._weighted(y_true, y_pred, _weights.get())

    def _weighted(
        self, y_true: TensorLike, y_pred: tf.Tensor, sample_weight: TensorLike
    ) -> tf.Tensor:
        return type(self)._function(y_true, y_pred, sample_weight=sample_weight, **self._options())


def whole_vectors(mask: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """From a Keras mask, whether each vector of `points` is there. It is if any element is."""
    mask = tf.cast(mask, tf.bool)
    if mask.shape.rank == points.shape.rank:
        return tf.reduce_any(mask, -1)
    if mask.shape.rank == 1 and points.shape.rank == 3:
        return tf.broadcast_to(mask[:, None], tf.shape(points)[:2])
    return mask


def whole_samples(mask: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Whether each sample has all of its vectors."""
    mask = whole_vectors(mask, y_pred)
    return tf.reduce_all(mask, list(range(1, mask.shape.rank)))
