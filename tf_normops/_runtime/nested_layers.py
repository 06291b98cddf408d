"""The layers of a model, through Keras's private API."""

import keras


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and those inside it at any depth."""
    return list(layer._flatten_layers())
