"""The layers that own a centre for each class."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type
from tf_normops._types import Config, Identifier, Masks, Shape, TensorLike, Tensors
from tf_normops.layers._base import Layer, register
from tf_normops.layers._heads import Head, require_unrounded
from tf_normops.losses._base import whole_samples
from tf_normops.losses._batch import sample_weights
from tf_normops.losses._center_losses import (
    ADDITIVE_MARGIN,
    ANGULAR_MARGIN,
    MarginRule,
    center_loss,
    check_angle,
    class_cosines,
)

_CLASSIFIER = (
    "end the model in tf_normops.layers.ClassCenters(num_classes), compile it with "
    "tf_normops.losses.{}(), and pass the labels as y"
)


class _Centers(Layer):
    _has_state = True
    _options_that_shape_weights = ("num_classes",)

    def __init__(
        self,
        num_classes: int,
        *,
        centers_initializer: Identifier = "glorot_uniform",
        centers_regularizer: Identifier = None,
        **kwargs: Any,
    ) -> None:
        # Without autocast, which would round float labels to 16 bits.
        super().__init__(**{"autocast": False, **kwargs})
        name = type(self).__name__
        self.num_classes = arguments.integer(name, "num_classes", num_classes)
        if self.num_classes < 1:
            raise ValueError(f"{name}: num_classes is {num_classes}, but must be 1 or more")
        self.centers_initializer = keras.initializers.get(centers_initializer)
        self.centers_regularizer = keras.regularizers.get(centers_regularizer)

    def _add_centers(self, shape: Shape) -> None:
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

    def _embeddings(self, given: tf.Tensor) -> tf.Tensor:
        """In the layer's own dtype. 16 bits stay, for a GPU's matmul."""
        if COMPUTE_DTYPES.get(given.dtype) == self.dtype:
            return given
        return tf.cast(given, self.dtype)

    @property
    def _output_dtype(self) -> str:
        return str(COMPUTE_DTYPES[tf.as_dtype(self.dtype)].name)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "num_classes": self.num_classes,
            "centers_initializer": keras.initializers.serialize(self.centers_initializer),
            "centers_regularizer": keras.regularizers.serialize(self.centers_regularizer),
        }


@register
class ClassCenters(_Centers):
    """The last layer of a classifier: each embedding's cosine with each of its `centers`.

    Train it with `tf_normops.losses.ArcFaceLoss` or `CosFaceLoss`. It takes `(B, D)`, and gives
    `(B, num_classes)`, in float32 under mixed precision.

    Args:
        num_classes: The number of centres.
        centers_initializer: Anything that `keras.initializers.get` takes.
        centers_regularizer: An optional regularizer of `centers`.

    >>> layer = tf_normops.layers.ClassCenters(2, centers_initializer="identity")
    >>> print(layer(np.array([[3.0, 4.0]])).numpy().round(3))
    [[0.6 0.8]]
    """

    _function = "losses.arcface_loss"

    def build(self, input_shape: Shape) -> None:
        self._add_centers(input_shape)
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: input_shape[1]})

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        centers = in_compute_type(tf.convert_to_tensor(self.centers))
        return class_cosines(self._embeddings(inputs), centers)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self._output_dtype)

    def compute_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor | None:
        """A sample is there if any element of its embedding is."""
        if mask is None or len(mask.shape) == 1:
            return mask
        return keras.ops.any(mask, -1)


class _CenterLoss(_Centers, Head):
    _rule: ClassVar[MarginRule]

    def __init__(
        self, num_classes: int, scale: TensorLike, margin: TensorLike, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, **kwargs)
        self.scale = scale
        self.margin = margin

    def _parts(self, items: Any) -> list[Any]:
        is_list = isinstance(items, list | tuple) and len(items) in (2, 3)
        if not is_list or any(item is None or isinstance(item, int) for item in items[:2]):
            raise ValueError(
                f"{type(self).__name__}: got {items}, but must be called on [embeddings, labels] "
                "or [embeddings, labels, weights]"
            )
        return [*items, None][:3]

    def build(self, input_shape: Sequence[Shape]) -> None:
        self._add_centers(self._parts(input_shape)[0])

    def call(self, inputs: Sequence[tf.Tensor], mask: Masks | None = None) -> tf.Tensor:
        name = type(self).__name__
        (embeddings, labels, given) = self._parts(inputs)
        self._refuse_what_keras_would_ignore()
        embeddings = self._embeddings(embeddings)
        labels = arguments.one_for_each(name, "labels", labels, embeddings)
        weights = sample_weights(name, given, embeddings)
        if mask is not None and mask[0] is not None:
            weights = tf.where(whole_samples(mask[0], embeddings), weights, 0)
        checks = arguments.Checks(name)
        require_unrounded(checks, "labels", labels)
        weights = checks.guard(weights)
        centers = tf.convert_to_tensor(self.centers)
        losses = center_loss(
            name, labels, embeddings, centers, self.scale, self.margin, self._rule, weights
        )
        self.add_loss(
            tf.math.divide_no_nan(tf.reduce_sum(losses), tf.cast(tf.size(losses), losses.dtype))
        )
        return losses

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (self._parts(input_shape)[0][0],)

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], mask: tf.Tensor | None = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape[:1], self._output_dtype)

    def compute_mask(self, inputs: Tensors, mask: Masks | None = None) -> None:
        return None

    def get_config(self) -> Config:
        scalars = {"scale": _scalar_config(self.scale), "margin": _scalar_config(self.margin)}
        return {**super().get_config(), **scalars}

    @classmethod
    def from_config(cls, config: Config) -> Any:
        scalars: Config = {
            name: _scalar_from_config(name, config[name]) for name in ("scale", "margin")
        }
        return cls(**config | scalars)


# What a Keras variable may have been given after it was made, and the module that saves each.
_VARIABLE_RULES = {"constraint": keras.constraints, "regularizer": keras.regularizers}


def _scalar_config(value: float | keras.Variable) -> float | Config:
    """A Keras variable is one of the layer's weights, and so must be made again on loading."""
    if not isinstance(value, keras.Variable):
        return float(np.asarray(value).item())
    config = {
        "initializer": value.numpy().tolist(),
        "dtype": value.dtype,
        "trainable": value.trainable,
    }
    return config | {
        name: module.serialize(rule)
        for name, module in _VARIABLE_RULES.items()
        if (rule := getattr(value, name)) is not None
    }


def _scalar_from_config(name: str, config: float | Config) -> float | keras.Variable:
    if not isinstance(config, dict):
        return config
    options = {key: value for key, value in config.items() if key not in _VARIABLE_RULES}
    variable = keras.Variable(name=name, **options)
    for rule, module in _VARIABLE_RULES.items():
        setattr(variable, rule, module.get(config.get(rule)))
    return variable


@register
class ArcFace(_CenterLoss):
    """Owns the `centers` of `tf_normops.losses.arcface_loss`.

    It is called on `[embeddings, labels]` or `[embeddings, labels, weights]`, returns each sample's
    weighted loss, and adds their mean with `add_loss`. So the model is compiled without a loss.

    For `fit`'s `sample_weight` or `class_weight`, or for an accuracy, use `ClassCenters` with
    `tf_normops.losses.ArcFaceLoss`. This layer refuses them.

    `margin` is in radians. It and `scale` may be Keras variables, which are then trained and saved
    with the layer.

    >>> embeddings, labels = keras.Input((8,)), keras.Input((), dtype="int32")
    >>> losses = tf_normops.layers.ArcFace(10)([embeddings, labels])
    >>> model = keras.Model([embeddings, labels], losses)
    >>> model([np.ones((3, 8)), np.arange(3)]).shape, len(model.losses)
    (TensorShape([3]), 1)
    """

    _function = "losses.arcface_loss"
    _rule = ANGULAR_MARGIN
    _form_with_a_loss = _CLASSIFIER.format("ArcFaceLoss")

    def __init__(
        self, num_classes: int, scale: TensorLike = 64.0, margin: TensorLike = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "margin":
            check_angle(type(self).__name__, value)
        super().__setattr__(name, value)

    @classmethod
    def from_config(cls, config: Config) -> Any:
        """Version 0.2.0 took any margin, and a file that it wrote must still load."""
        try:
            check_angle(cls.__name__, config["margin"])
        except ValueError as error:
            warnings.warn(f"{error}. Set the layer's margin before you train it.", stacklevel=1)
            layer = super().from_config(config | {"margin": 0.0})
            _CenterLoss.__setattr__(layer, "margin", config["margin"])
            return layer
        return super().from_config(config)


@register
class CosFace(_CenterLoss):
    """As `ArcFace`, with `tf_normops.losses.cosface_loss`.

    >>> layer = tf_normops.layers.CosFace(2, centers_initializer="identity")
    >>> print(f"{layer([np.ones((1, 2)), np.zeros(1)])[0]:.2f}")
    22.40
    """

    _function = "losses.cosface_loss"
    _rule = ADDITIVE_MARGIN
    _form_with_a_loss = _CLASSIFIER.format("CosFaceLoss")

    def __init__(
        self, num_classes: int, scale: TensorLike = 64.0, margin: TensorLike = 0.35, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, **kwargs)
