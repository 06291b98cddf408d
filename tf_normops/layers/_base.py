"""What all of the layers have in common."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.call_stack import Caller, called_from
from tf_normops._types import TensorLike

register = keras.saving.register_keras_serializable(package="tf_normops")


def require_tensorflow_backend(caller: str) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"{caller}: the Keras backend is '{keras.backend.backend()}', but must be "
            "'tensorflow'; set KERAS_BACKEND=tensorflow before importing Keras"
        )


class Layer(keras.layers.Layer):
    _function: ClassVar[str]  # the function of tf_normops that does the same
    _has_state: ClassVar[bool] = False
    _options_that_shape_weights: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_tensorflow_backend(type(self).__name__)
        super().__init__(*args, **kwargs)
        self.supports_masking = True

    def __setattr__(self, name: str, value: object) -> None:
        is_fixed = name in self._options_that_shape_weights and self.built
        if is_fixed and value != getattr(self, name):
            raise ValueError(
                f"{type(self).__name__}: {name} cannot be changed once the layer is built, since "
                "it decides the layer's weights; make a new layer"
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        symbolic = any(type(x).__module__.startswith("tf_keras.") for x in tf.nest.flatten(args))
        if symbolic or (self._has_state and called_from(Caller.KERAS_2_LAYER)):
            raise TypeError(
                f"{type(self).__name__} is a Keras 3 layer, and this is a tf_keras model; call "
                f"tf_normops.{self._function} in a layer of tf_keras"
            )
        return super().__call__(*args, **kwargs)

    def _floats(self, value: TensorLike, dtype: str) -> tf.Tensor:
        """Keras casts only floats to a layer's dtype. This casts pixels, counts and flags too."""
        value = arguments.tensor(type(self).__name__, "an input", value)
        if value.dtype.is_integer or value.dtype.is_bool:
            return tf.cast(value, dtype)
        return value
