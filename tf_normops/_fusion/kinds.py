"""The table of layers that our ops can run. `fuse` and our own subclasses of them both read it.

A row need not be right for every layer that it recognises, since `fuse` tries each one first.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_normops._fusion import batch_normalization
from tf_normops._ops.normalization.group_norm import group_norm
from tf_normops._ops.normalization.l2_normalize import l2_normalize
from tf_normops._ops.normalization.layer_norm import layer_norm, rms_norm
from tf_normops._runtime.nested_layers import all_layers
from tf_normops._tensors import COMPUTE_DTYPES

# From a layer, its input, and the other arguments of its `call`, to its result in the input's type.
Run = Callable[..., tf.Tensor]
# Those other arguments, such as `training` and `mask`, by name. None counts as absent.
Arguments = Mapping[str, Any]


def _more_than_the_input(_: keras.Layer, arguments: Arguments) -> str | None:
    if arguments:
        return f"it is called with {', '.join(arguments)}"
    return None


class Kind(NamedTuple):
    """A row of the table.

    Attributes:
        recognises: Whether a layer is of this kind.
        runs: The formulas that such a layer may have. The first to pass its trial is taken.
        objection: Why a call with these arguments is to stay the layer's own, if it is.
        gains: Whether ours is worth taking for this input, in this place. By default it always is.
        keras_class: If there is one, a subclass that replaces a method of it is left alone.
    """

    recognises: Callable[[keras.Layer], bool]
    runs: tuple[Run, ...]
    objection: Callable[[keras.Layer, Arguments], str | None] = _more_than_the_input
    gains: Callable[[keras.Layer, tf.Tensor, Arguments], bool] = lambda *_: True
    keras_class: type | None = None


def run_layer_norm(layer: keras.layers.LayerNormalization, x: tf.Tensor) -> tf.Tensor:
    # Keras 3.10 keeps the axes as they were given, and reshapes the weights.
    shape = [x.shape[axis] for axis in sorted(_axes(layer, x))]
    scale, offset = (_weight(variable, x, shape) for variable in (layer.gamma, layer.beta))
    return layer_norm(x, scale, offset, list(layer.axis), layer.epsilon)


def run_rms_norm(layer: keras.layers.RMSNormalization, x: tf.Tensor) -> tf.Tensor:
    scale = _weight(layer.scale, x)
    axes = _axes(layer, x)
    if axes != sorted(axes):
        scale = tf.transpose(scale, np.argsort(axes))
    return rms_norm(x, scale, list(layer.axis), layer.epsilon)


def run_group_norm(layer: keras.layers.GroupNormalization, x: tf.Tensor) -> tf.Tensor:
    scale = _weight(layer.gamma, x)
    offset = _weight(layer.beta, x)
    return group_norm(x, layer.groups, scale, offset, layer.axis, layer.epsilon)


def _run_unit_norm(layer: keras.layers.UnitNormalization, x: tf.Tensor) -> tf.Tensor:
    return l2_normalize(x, layer.axis, 1e-12, epsilon_mode="max_norm")


def _run_hub_rms_norm(layer: keras.Layer, x: tf.Tensor, adds_one: bool) -> tf.Tensor:
    (variable,) = layer.weights
    scale: tf.Tensor = _weight(variable, x)
    return rms_norm(x, scale + 1 if adds_one else scale, -1, layer.epsilon)


def _axes(layer: keras.Layer, x: tf.Tensor) -> list[int]:
    """In the order of the weights' axes, and not negative if the rank is known."""
    return [axis % x.shape.rank if x.shape.rank else axis for axis in layer.axis]


def _weight(
    variable: keras.Variable | None, x: tf.Tensor, shape: list[int | None] | None = None
) -> tf.Tensor | None:
    """Where Keras rounds a weight to 16 bits, so does its conversion here."""
    if variable is None:
        return None
    weight = tf.cast(tf.convert_to_tensor(variable), COMPUTE_DTYPES[x.dtype])
    is_permuted = shape and len(shape) > 1 and not weight.shape.is_compatible_with(shape)
    if is_permuted:
        return tf.reshape(weight, shape)
    return weight


def _may_be_a_hub_rms_norm(layer: keras.Layer) -> bool:
    """Each model of keras-hub has a class of its own, and they share no base and no name."""
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    if owner.__module__.partition(".")[0] != "keras_hub" or not hasattr(layer, "epsilon"):
        return False
    if layer.built:
        return len(layer.weights) == 1
    # Until it is built, only its name tells it from a block that will hand its epsilon on.
    return is_named_as_a_norm(layer)


def is_named_as_a_norm(layer: keras.Layer) -> bool:
    return "Norm" in type(layer).__name__ and len(all_layers(layer)) == 1


def _layer_norm_objection(layer: keras.Layer, arguments: Arguments) -> str | None:
    if layer.rms_scaling:
        return "rms_scaling=True is neither a layer nor an RMS normalisation"
    return _more_than_the_input(layer, arguments)


def _of_keras(keras_class: type, run: Run, **fields: Any) -> Kind:
    return Kind(
        lambda layer: isinstance(layer, keras_class), (run,), keras_class=keras_class, **fields
    )


KINDS = [
    _of_keras(keras.layers.LayerNormalization, run_layer_norm, objection=_layer_norm_objection),
    _of_keras(keras.layers.RMSNormalization, run_rms_norm),
    _of_keras(keras.layers.GroupNormalization, run_group_norm),
    _of_keras(
        keras.layers.BatchNormalization,
        batch_normalization.run,
        objection=batch_normalization.objection,
        gains=batch_normalization.gains,
    ),
    _of_keras(keras.layers.UnitNormalization, _run_unit_norm),
    Kind(
        _may_be_a_hub_rms_norm,
        tuple(functools.partial(_run_hub_rms_norm, adds_one=adds) for adds in (False, True)),
    ),
]
