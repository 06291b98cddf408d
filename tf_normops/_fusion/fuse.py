"""fuse: makes the normalisation layers of an existing model run by our ops."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_normops._fusion.activations import merge_activations
from tf_normops._fusion.kinds import KINDS, Kind, is_named_as_a_norm
from tf_normops._fusion.report import CHANGED, FUSED_BEFORE, Report
from tf_normops._fusion.traces import renew_traces
from tf_normops._fusion.trial import Call, Failure, Trials
from tf_normops._runtime.nested_layers import all_layers
from tf_normops._runtime.scopes import current_scope
from tf_normops._runtime.tracing import tracing_for_a_file, unconverted
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops.layers._base import Layer, require_tensorflow_backend

# A subclass may have its own of these, since `call` uses none of them.
_HARMLESS_OVERRIDES = {"__init__", "build", "compute_output_shape", "get_config"}


def fuse(model: keras.Layer, *, verbose: bool = False) -> int:
    """Makes a model's batch, layer, RMS, group and unit normalisations run by our ops.

    It takes Keras's own layers, and the RMS norms of keras-hub. Each is first tried both ways on a
    small input, and is left alone unless the results agree. In a functional or `Sequential` model,
    an activation that alone reads a batch or group normalisation runs in the same op.

    It changes how the model runs, and not what it is. The weights, the optimizer's state, the
    config, a `.keras` file and an export stay Keras's own. So a model that is loaded or cloned is
    not fused.

    Args:
        model: A Keras 3 model or layer, which is changed in place. If it makes layers in its
            `build`, build it first.
        verbose: Whether to print, for each class, how many layers it changed, and how many it left
            and why. If no layer ends up fused, a warning says that in any case.

    Returns:
        How many layers it changed.

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.LayerNormalization()])
    >>> tf_normops.fuse(model)
    1
    >>> tf_normops.fuse(model, verbose=True)
    LayerNormalization: 0 changed; 1 fused already
    0
    """
    if not isinstance(model, keras.Layer):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"fuse: model is a {kind}, but must be a Keras 3 model or layer")
    require_tensorflow_backend("fuse")
    layers = all_layers(model)
    report = Report()
    trials = Trials()
    for layer in layers:
        if outcome := _fuse_layer(layer, trials):
            report.add(layer, outcome)
    # Even where nothing has changed now, a part may have been fused since the model was traced.
    for layer in layers:
        merge_activations(layer)
        renew_traces(layer)

    if verbose:
        print(report)
    if not report.count(CHANGED) and not report.count(FUSED_BEFORE):
        warnings.warn(f"fuse: no layer of the model is fused.\n{report}", stacklevel=2)
    return report.count(CHANGED)


def _fuse_layer(layer: keras.Layer, trials: Trials) -> str | None:
    """The outcome for the report, or None for a layer that does not belong there."""
    if isinstance(layer, Layer):
        return "it runs by our ops as it is" if is_named_as_a_norm(layer) else None
    kind = next((kind for kind in KINDS if kind.recognises(layer)), None)
    if kind is None:
        return _why_unknown(layer)
    if method := _replaced_method(kind, layer):
        return f"it has its own {method}"
    if objection := kind.objection(layer, {}):
        return objection
    own_call = _unfused(layer.call)
    if call := Call.as_built(layer):
        verdict = trials.verdict(kind, layer, own_call, call)
        if isinstance(verdict, Failure) and not verdict.is_the_layers_own:
            return verdict.reason
    if own_call != layer.call:
        return FUSED_BEFORE
    # On the instance, so that the class that Keras saves stays its own.
    layer.call = _fused_call(kind, layer, trials)
    return CHANGED


def _why_unknown(layer: keras.Layer) -> str | None:
    if not layer.built and not type(layer).__module__.startswith("keras."):
        return "it is not built yet, and may make its layers only then; build the model first"
    if is_named_as_a_norm(layer):
        return "fuse does not know this class"
    return None


def _unfused(method: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(method, "unfused", method)


def _replaced_method(kind: Kind, layer: keras.Layer) -> str | None:
    """One that a subclass or the user has replaced. No trial could show all that it does."""
    if kind.keras_class is None:
        methods = {"call": type(layer).call}
    else:
        methods = dict(vars(kind.keras_class))
    for name, method in methods.items():
        if inspect.isfunction(method) and name not in _HARMLESS_OVERRIDES:
            bound = _unfused(getattr(layer, name))
            if getattr(bound, "__func__", None) is not method:
                return name
    return None


def _fused_call(kind: Kind, layer: keras.Layer, trials: Trials) -> Callable[..., tf.Tensor]:
    """Each new sort of call gets its own trial, and stays the layer's own if it fails."""
    own_call = layer.call
    signature = inspect.signature(own_call)

    @unconverted
    @functools.wraps(own_call)
    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        (_, x), *others = signature.bind(*args, **kwargs).arguments.items()
        arguments = {name: value for name, value in others if value is not None}
        is_ordinary = isinstance(x, tf.Tensor) and x.dtype in COMPUTE_DTYPES and x.shape.rank
        if not is_ordinary or _is_exported_unfused() or kind.objection(layer, arguments):
            return own_call(*args, **kwargs)
        if not kind.gains(layer, x, arguments):
            return own_call(*args, **kwargs)
        verdict = trials.verdict(kind, layer, own_call, Call.under_way(layer, x, arguments))
        if isinstance(verdict, Failure):
            return own_call(*args, **kwargs)
        return verdict.apply(layer, x, **arguments)

    # A user's wrapper around this one may copy these attributes. The second then tells them apart.
    vars(call).update(unfused=own_call, fused=call)
    return call


def _is_exported_unfused() -> bool:
    """An export is the unfused model's, op for op, unless `for_device` asks for our forms."""
    scope = current_scope()
    is_for_a_file = tracing_for_a_file() or scope.exporter.writes_saved_model
    return scope.portable or (is_for_a_file and scope.target is None)
