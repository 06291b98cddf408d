"""Keras's layer, RMS and group normalisation, by our ops. Their weights stay Keras's."""

from typing import Any

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._fusion.kinds import Run, run_group_norm, run_layer_norm, run_rms_norm
from tf_normops._types import Shape
from tf_normops.layers._base import register
from tf_normops.layers._normalization import UnroundedInputLayer


class _KerasNormalization(UnroundedInputLayer):
    _has_state = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.epsilon: float = arguments.epsilon(type(self).__name__, self.epsilon)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """The kernels take float32 weights beside 16-bit inputs."""
        return super().add_weight(*args, **kwargs | {"autocast": False})

    def _require_known_axes(self, input_shape: Shape) -> None:
        name = type(self).__name__
        for axis in arguments.some_axes(name, self.axis, tf.TensorShape(input_shape)):
            if input_shape[axis] is None:
                raise ValueError(
                    f"{name}: axis {axis} of input shape {input_shape} is unknown, but must be "
                    "known, since the weights span it"
                )

    def _run(self, run: Run, inputs: tf.Tensor) -> tf.Tensor:
        x = arguments.float_tensor(type(self).__name__, "the input", self._operand(inputs))
        return tf.cast(run(self, x), self.compute_dtype)


@register
class LayerNormalization(_KerasNormalization, keras.layers.LayerNormalization):
    """`keras.layers.LayerNormalization`, with its arguments, by `tf_normops.layer_norm`.

    >>> layer = tf_normops.layers.LayerNormalization(epsilon=1e-12)
    >>> print(layer(np.float32([[1, 3], [10.1, 10.1]])).numpy())
    [[-1.  1.]
     [ 0.  0.]]
    """

    _function = "layer_norm"
    _options_that_shape_weights = ("axis", "center", "scale")

    def build(self, input_shape: Shape) -> None:
        if self.scale or self.center:
            self._require_known_axes(input_shape)
        super().build(input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if self.rms_scaling:  # which Keras has deprecated, and which is no RMS normalisation
            return super().call(inputs)
        return self._run(run_layer_norm, inputs)


@register
class RMSNormalization(_KerasNormalization, keras.layers.RMSNormalization):
    """`keras.layers.RMSNormalization`, with its arguments, by `tf_normops.rms_norm`.

    Unlike Keras's, it passes masks on, and lays its scale along `axis` and not along the last axis.

    >>> print(tf_normops.layers.RMSNormalization()(np.float32([[1, 7]])).numpy().round(3))
    [[0.2 1.4]]
    """

    _function = "rms_norm"
    _options_that_shape_weights = ("axis",)

    def build(self, input_shape: Shape) -> None:
        self._require_known_axes(input_shape)
        super().build(input_shape)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._run(run_rms_norm, x)


@register
class GroupNormalization(_KerasNormalization, keras.layers.GroupNormalization):
    """`keras.layers.GroupNormalization`, with its arguments, by `tf_normops.group_norm`.

    >>> layer = tf_normops.layers.GroupNormalization(groups=2, epsilon=1e-12)
    >>> print(layer(np.float32([[1, 3, 50, 10]])).numpy().round(3))
    [[-1.  1.  1. -1.]]
    """

    _function = "group_norm"
    _options_that_shape_weights = ("axis", "center", "scale")

    def build(self, input_shape: Shape) -> None:
        name = type(self).__name__
        shape = tf.TensorShape(input_shape)
        arguments.groups(name, self.groups, shape, arguments.channel_axis(name, self.axis, shape))
        super().build(input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._run(run_group_norm, inputs)
