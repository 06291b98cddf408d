"""The layers that own a centre for each class, and add a loss."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops.layers._base import Layer, Shape, register
from tf_normops.losses import arcface_loss, cosface_loss
from tf_normops.losses._base import whole_samples
from tf_normops.losses._batch import sample_weights


class _CenterLoss(Layer):
    _loss: ClassVar[Callable[..., tf.Tensor]]
    _has_state = True

    def __init__(
        self,
        num_classes: int,
        scale: Any,
        margin: Any,
        *,
        centers_initializer: Any = "glorot_uniform",
        centers_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        # Without autocast, which would round float labels to 16 bits.
        super().__init__(**{"autocast": False, **kwargs})
        name = type(self).__name__
        self.num_classes = arguments.integer(name, "num_classes", num_classes)
        if self.num_classes < 1:
            raise ValueError(f"{name}: num_classes is {num_classes}, but must be 1 or more")
        self.scale = scale
        self.margin = margin
        self.centers_initializer = keras.initializers.get(centers_initializer)
        self.centers_regularizer = keras.regularizers.get(centers_regularizer)

    def _parts(self, items: Any) -> list[Any]:
        is_list = isinstance(items, list | tuple) and len(items) in (2, 3)
        if not is_list or any(item is None or isinstance(item, int) for item in items[:2]):
            raise ValueError(
                f"{type(self).__name__}: got {items}, but must be called on [embeddings, labels] "
                "or [embeddings, labels, weights]"
            )
        return [*items, None][:3]

    def build(self, input_shape: Sequence[Shape]) -> None:
        shape = self._parts(input_shape)[0]
        if len(shape) != 2 or shape[1] is None:
            raise ValueError(
                f"{type(self).__name__}: the embeddings have shape {shape}, but must be "
                "(batch, features) with a known number of features"
            )
        self.centers = self.add_weight(
            name="centers",
            shape=(self.num_classes, shape[1]),
            initializer=self.centers_initializer,
            regularizer=self.centers_regularizer,
            autocast=False,
        )

    def call(self, inputs: Sequence[tf.Tensor], mask: Sequence[Any] | None = None) -> tf.Tensor:
        name, (embeddings, labels, given) = type(self).__name__, self._parts(inputs)
        embeddings = tf.cast(embeddings, self.dtype)
        labels = arguments.one_for_each(name, "labels", labels, embeddings)
        weights = sample_weights(name, given, embeddings)
        if mask is not None and mask[0] is not None:
            weights = tf.where(whole_samples(mask[0], embeddings), weights, 0)
        # An absent sample may hold anything, such as a label of -1.
        present = tf.not_equal(weights, 0)
        embeddings = tf.where(present[:, None], embeddings, tf.zeros([], embeddings.dtype))
        labels = tf.where(present, labels, tf.zeros_like(labels))
        losses = weights * type(self)._loss(
            labels, embeddings, self.centers, self.scale, self.margin
        )
        self.add_loss(
            tf.math.divide_no_nan(tf.reduce_sum(losses), tf.cast(tf.size(losses), losses.dtype))
        )
        return losses

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (self._parts(input_shape)[0][0],)

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: Any = None
    ) -> keras.KerasTensor:
        dtype = arguments.COMPUTE_DTYPES[tf.as_dtype(self.dtype)].name
        return keras.KerasTensor(inputs[0].shape[:1], dtype)

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        def saved(value: Any) -> Any:
            """A Keras variable is one of this layer's weights, and so must be made again."""
            if isinstance(value, keras.Variable):
                return {
                    "initializer": float(value),
                    "dtype": value.dtype,
                    "trainable": value.trainable,
                }
            return float(value)

        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "scale": saved(self.scale),
            "margin": saved(self.margin),
            "centers_initializer": keras.initializers.serialize(self.centers_initializer),
            "centers_regularizer": keras.regularizers.serialize(self.centers_regularizer),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        variables = [key for key in ("scale", "margin") if isinstance(config[key], dict)]
        return cls(**config | {key: keras.Variable(name=key, **config[key]) for key in variables})


@register
class ArcFace(_CenterLoss):
    """Owns the `centers` of `tf_normops.losses.arcface_loss`.

    It is called on `[embeddings, labels]` or `[embeddings, labels, weights]`, returns each sample's
    weighted loss, and adds their mean with `add_loss`. So the model is compiled without a loss.
    `scale` and `margin` may be Keras variables, which are then trained and saved with the layer.

    >>> embeddings, labels = keras.Input((8,)), keras.Input((), dtype="int32")
    >>> losses = tf_normops.layers.ArcFace(10)([embeddings, labels])
    >>> model = keras.Model([embeddings, labels], losses)
    >>> model([np.ones((3, 8)), np.arange(3)]).shape, len(model.losses)
    (TensorShape([3]), 1)
    """

    _function = "losses.arcface_loss"
    _loss = arcface_loss

    def __init__(
        self, num_classes: int, scale: Any = 64.0, margin: Any = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)


@register
class CosFace(_CenterLoss):
    """As `ArcFace`, with `tf_normops.losses.cosface_loss`.

    >>> layer = tf_normops.layers.CosFace(2, centers_initializer="identity")
    >>> print(f"{layer([np.ones((1, 2)), np.zeros(1)])[0]:.2f}")
    22.40
    """

    _function = "losses.cosface_loss"
    _loss = cosface_loss

    def __init__(
        self, num_classes: int, scale: Any = 64.0, margin: Any = 0.35, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)
