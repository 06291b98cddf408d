"""What all of the layers have in common."""

from typing import Any

import keras

Shape = tuple[int | None, ...]

register = keras.saving.register_keras_serializable(package="tf_normops")


class Layer(keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"{type(self).__name__}: the Keras backend is '{keras.backend.backend()}', but "
                "must be 'tensorflow'; set KERAS_BACKEND=tensorflow before importing Keras"
            )
        super().__init__(**kwargs)
        self.supports_masking = True
