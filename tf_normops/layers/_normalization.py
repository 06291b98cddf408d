"""The normalisation layers."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.normalization.cross_channel_norm import cross_channel_norm
from tf_normops._ops.normalization.l2_normalize import l2_normalize
from tf_normops._tensors import COMPUTE_DTYPES, in_compute_type
from tf_normops._types import Config, Identifier, Shape
from tf_normops.layers._base import Layer, register

_UNKNOWN = tf.TensorShape(None)


class UnroundedInputLayer(Layer):
    """Without Keras's autocast, which would turn float32 input beyond float16's range into inf."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"autocast": False, **kwargs})

    def _operand(self, inputs: tf.Tensor) -> tf.Tensor:
        """Only the result is rounded to a 16-bit compute dtype."""
        wide = COMPUTE_DTYPES[tf.as_dtype(self.compute_dtype)]
        x = self._floats(inputs, wide)
        if x.dtype.is_floating and x.dtype != self.compute_dtype:
            return tf.cast(x, wide)
        return x


class _Normalization(UnroundedInputLayer):
    def __init__(self, axis: Any, epsilon: float, epsilon_mode: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis
        self.epsilon = arguments.epsilon(type(self).__name__, epsilon)
        self.epsilon_mode = arguments.epsilon_mode(type(self).__name__, epsilon_mode)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        arguments.axes(type(self).__name__, self.axis, tf.TensorShape(input_shape))
        return input_shape

    def get_config(self) -> Config:
        own = {"axis": self.axis, "epsilon": self.epsilon, "epsilon_mode": self.epsilon_mode}
        return {**super().get_config(), **own}


@register
class L2Normalization(_Normalization):
    """Scales each vector along `axis` to unit length. See `tf_normops.l2_normalize`.

    >>> print(tf_normops.layers.L2Normalization()(np.uint8([[150, 200]])).numpy().round(3))
    [[0.6 0.8]]
    """

    _function = "l2_normalize"

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        epsilon: float = 1e-12,
        epsilon_mode: str = "max_squared",
        **kwargs: Any,
    ) -> None:
        arguments.axes(type(self).__name__, axis, _UNKNOWN)
        # A config holds plain ints, in the order given.
        plain_axis = None if axis is None else np.asarray(axis, int).tolist()
        super().__init__(plain_axis, epsilon, epsilon_mode, **kwargs)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = self._operand(inputs)
        y = l2_normalize(x, self.axis, self.epsilon, epsilon_mode=self.epsilon_mode)
        if x.dtype.is_complex:
            return y
        return tf.cast(y, self.compute_dtype)


@register
class CrossChannelNormalization(_Normalization):
    """SSD's normalisation across channels, with a learnt weight named `scale`.

    See `tf_normops.cross_channel_norm` for `axis`, `epsilon` and `epsilon_mode`.

    Args:
        channel_shared: Whether `scale` is one value, and not one for each channel.
        scale_initializer: A number, or anything that `keras.initializers.get` takes.
        scale_regularizer: An optional regularizer of `scale`.
        scale_constraint: An optional constraint on `scale`.

    >>> layer = tf_normops.layers.CrossChannelNormalization(scale_initializer=20.0)
    >>> print(layer(np.float32([[3, 4]])).numpy().round(3))
    [[12. 16.]]
    """

    _function = "cross_channel_norm"
    _has_state = True
    _options_that_shape_weights = ("axis", "channel_shared")

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-6,
        epsilon_mode: str = "add_squared",
        channel_shared: bool = False,
        scale_initializer: float | Identifier = 20.0,
        scale_regularizer: Identifier = None,
        scale_constraint: Identifier = None,
        **kwargs: Any,
    ) -> None:
        axis = arguments.axis(type(self).__name__, axis, _UNKNOWN)
        super().__init__(axis, epsilon, epsilon_mode, **kwargs)
        if isinstance(scale_initializer, numbers.Real):
            scale_initializer = keras.initializers.Constant(float(scale_initializer))
        self.channel_shared = bool(channel_shared)
        self.scale_initializer = keras.initializers.get(scale_initializer)
        self.scale_regularizer = keras.regularizers.get(scale_regularizer)
        self.scale_constraint = keras.constraints.get(scale_constraint)

    def build(self, input_shape: Shape) -> None:
        channels = self.compute_output_shape(input_shape)[self.axis]
        if not self.channel_shared:
            if channels is None:
                raise ValueError(
                    f"{type(self).__name__}: axis {self.axis} of input shape {input_shape} is "
                    "unknown, but must be known unless channel_shared=True"
                )
            self.input_spec = keras.InputSpec(axes={self.axis: channels})
        self.scale = self.add_weight(
            name="scale",
            shape=() if self.channel_shared else (channels,),
            initializer=self.scale_initializer,
            regularizer=self.scale_regularizer,
            constraint=self.scale_constraint,
            autocast=False,  # The kernels take a float32 scale beside 16-bit inputs.
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = self._operand(inputs)
        scale = in_compute_type(tf.convert_to_tensor(self.scale))
        y = cross_channel_norm(x, scale, self.axis, self.epsilon, epsilon_mode=self.epsilon_mode)
        return tf.cast(y, self.compute_dtype)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "channel_shared": self.channel_shared,
            "scale_initializer": keras.initializers.serialize(self.scale_initializer),
            "scale_regularizer": keras.regularizers.serialize(self.scale_regularizer),
            "scale_constraint": keras.constraints.serialize(self.scale_constraint),
        }
