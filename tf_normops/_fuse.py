"""fuse: makes Keras's own normalisation layers run by our ops."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_normops._ops.l2_normalize import l2_normalize
from tf_normops._runtime.private_api import all_layers, unconverted
from tf_normops._runtime.scopes import current_scope
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops.layers._base import require_tensorflow_backend
from tf_normops.layers._keras_normalization import run_group_norm, run_layer_norm, run_rms_norm

# A subclass may have its own of these, since `call` uses none of them.
_HARMLESS_OVERRIDES = {"__init__", "build", "compute_output_shape", "get_config"}


def fuse(model: keras.Layer) -> int:
    """Makes every Keras layer, RMS, group and unit normalisation in a model run by our ops.

    It changes how the model runs, and not what it is. The weights, the optimizer's state, the
    config and a `.keras` file stay Keras's own, so a model that is loaded or cloned is not fused.

    A layer is left alone where our result would differ from Keras's: a subclass with its own
    `call`, `rms_scaling=True`, and an `RMSNormalization` that is not over the last axes.

    Args:
        model: A Keras 3 model or layer, which is changed in place. If it makes layers in its
            `build`, build it first.

    Returns:
        How many layers it changed.

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.LayerNormalization()])
    >>> tf_normops.fuse(model), tf_normops.fuse(model)
    (1, 0)
    """
    if not isinstance(model, keras.Layer):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"fuse: model is a {kind}, but must be a Keras 3 model or layer")
    require_tensorflow_backend("fuse")
    layers = all_layers(model)
    count = sum(_fuse_layer(layer) for layer in layers)
    for layer in layers:
        if count and isinstance(layer, keras.Model):  # so that Keras traces its steps again
            layer.train_function = layer.test_function = layer.predict_function = None
    return count


class _Fusion(NamedTuple):
    keras_class: type
    run: Callable[[keras.Layer, tf.Tensor], tf.Tensor]
    # Whether `run` gives what Keras gives on input of this rank, or with None, of any rank.
    agrees: Callable[[keras.Layer, int | None], bool]
    casts_result: bool  # to the layer's compute dtype


def _run_unit_norm(layer: keras.layers.UnitNormalization, x: tf.Tensor) -> tf.Tensor:
    return l2_normalize(x, layer.axis, 1e-12, epsilon_mode="max_norm")


def _is_over_last_axes(layer: keras.layers.RMSNormalization, rank: int | None) -> bool:
    axes = [layer.axis] if isinstance(layer.axis, int) else list(layer.axis)
    if rank is not None:
        axes = [axis - rank if axis >= 0 else axis for axis in axes]
    return axes == list(range(-len(axes), 0))


def _keeps_samples_apart(layer: keras.layers.GroupNormalization, rank: int | None) -> bool:
    return layer.axis != 0 and (rank is None or layer.axis != -rank)


_FUSIONS = (
    _Fusion(
        keras.layers.LayerNormalization,
        run_layer_norm,
        lambda layer, _: not layer.rms_scaling,
        casts_result=True,
    ),
    _Fusion(keras.layers.GroupNormalization, run_group_norm, _keeps_samples_apart, True),
    _Fusion(keras.layers.RMSNormalization, run_rms_norm, _is_over_last_axes, False),
    _Fusion(keras.layers.UnitNormalization, _run_unit_norm, lambda *_: True, False),
)


def _fuse_layer(layer: keras.Layer) -> bool:
    for fusion in _FUSIONS:
        is_stock = isinstance(layer, fusion.keras_class) and _computes_as(fusion.keras_class, layer)
        if is_stock and fusion.agrees(layer, _built_rank(layer)):
            # On the instance, so that the class that Keras saves stays its own.
            layer.call = _fused_call(layer, fusion)
            return True
    return False


def _computes_as(keras_class: type, layer: keras.Layer) -> bool:
    """Whether neither a subclass, the user nor `fuse` has replaced `call` or one of its helpers."""
    return all(
        getattr(getattr(layer, name), "__func__", None) is method
        for name, method in vars(keras_class).items()
        if inspect.isfunction(method) and name not in _HARMLESS_OVERRIDES
    )


def _built_rank(layer: keras.Layer) -> int | None:
    shape = (layer.get_build_config() or {}).get("input_shape")
    return None if shape is None else len(shape)


def _fused_call(layer: keras.Layer, fusion: _Fusion) -> Callable[..., tf.Tensor]:
    keras_call = layer.call

    @unconverted
    @functools.wraps(keras_call)
    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        (x,) = *args, *kwargs.values()
        is_ordinary = isinstance(x, tf.Tensor) and x.dtype in COMPUTE_DTYPES and x.shape.rank
        # Inside portable() the model is Keras's own, op for op.
        if current_scope().portable or not is_ordinary or not fusion.agrees(layer, x.shape.rank):
            return keras_call(x)
        y = fusion.run(layer, x)
        if fusion.casts_result:
            return tf.cast(y, layer.compute_dtype)
        return y

    return call
