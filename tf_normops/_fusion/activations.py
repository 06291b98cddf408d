"""Merges an activation into the batch or group normalisation that it alone reads.

While a functional model is traced, such an activation issues its input's op a second time, now with
the activation. TensorFlow then drops the first op, since nothing reads it. So no tensor changes its
value, whatever else shares the layers. A model that is cut at a normalisation has nodes of its own,
and is not affected. This file uses what is private in Keras's functional models.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_normops._ops.normalization.batch_norm import BATCH_NORM
from tf_normops._ops.normalization.group_norm import GROUP_NORM
from tf_normops._runtime.tracing import unconverted

_NORMS = keras.layers.BatchNormalization, keras.layers.GroupNormalization
_RECORDS = {"Normops>BatchNorm": BATCH_NORM, "Normops>GroupNorm": GROUP_NORM}
_FUNCTIONS = [
    (getattr(module, name), name)
    for module in (keras.activations, keras.ops)
    for name in ("relu", "relu6", "silu", "hard_silu")
] + [(tf.nn.relu, "relu"), (tf.nn.relu6, "relu6"), (tf.nn.silu, "silu")]

# From an operation of a model's graph, to what is called for its node.
OperationFn = Callable[[keras.Operation], Callable[..., Any]]


def merge_activations(layer: keras.Layer | None) -> None:
    """Of this layer's own graph, if it has one."""
    if isinstance(layer, keras.Function) and "_run_through_graph" not in vars(layer):
        if norms := _norms_read_only_by_activations(layer):
            layer._run_through_graph = _merging(layer._run_through_graph, norms)
    elif isinstance(layer, keras.Sequential) and "call" not in vars(layer):
        has_a_norm = any(isinstance(item, _NORMS) for item in layer.layers)
        if has_a_norm:
            layer.call = _merging_at_each_call(layer)


def _merging_at_each_call(model: keras.Sequential) -> Callable[..., Any]:
    """It makes a functional model of its layers when it is built, and a new one at each change."""
    own_call = model.call

    @unconverted
    @functools.wraps(own_call)
    def call(*args: Any, **kwargs: Any) -> Any:
        merge_activations(model._functional)
        return own_call(*args, **kwargs)

    return call


def _norms_read_only_by_activations(model: keras.Function) -> set[int]:
    """By their ids. A shared one counts only if that is so of each of its calls."""
    nodes = [node for level in model._nodes_by_depth.values() for node in level]
    readers = defaultdict(list, {id(output): [model] for output in model.outputs})
    for node in nodes:
        for tensor in node.input_tensors:
            readers[id(tensor)].append(node.operation)

    def is_activated(node: Any) -> bool:
        found = readers[id(node.outputs[0])]
        return len(found) == 1 and _activation_of(found[0]) is not None

    calls = [node for node in nodes if isinstance(node.operation, _NORMS)]
    exposed = {id(node.operation) for node in calls if not is_activated(node)}
    return {id(node.operation) for node in calls} - exposed


def _activation_of(layer: keras.Operation) -> str | None:
    """Its name, if the layer is Keras's own and does nothing else."""
    if type(layer) is keras.layers.Activation:
        name = next((name for function, name in _FUNCTIONS if function is layer.activation), None)
    elif type(layer) is keras.layers.ReLU and layer.negative_slope == layer.threshold == 0:
        name = {None: "relu", 6: "relu6"}.get(layer.max_value)
    else:
        return None
    is_plain = "call" not in vars(layer) and layer.activity_regularizer is None
    return name if is_plain else None


def _merging(run_through_graph: Callable[..., Any], norms: set[int]) -> Callable[..., Any]:
    @unconverted
    def run(inputs: Any, operation_fn: OperationFn = lambda op: op, call_fn: Any = None) -> Any:
        if tf.executing_eagerly() or call_fn is not None:  # the second infers shapes, or clones
            return run_through_graph(inputs, operation_fn, call_fn)
        normalized: set[Any] = set()  # references to the outputs of `norms`

        def call(layer: keras.Operation, *args: Any, **kwargs: Any) -> Any:
            if activation := _activation_of(layer):
                x = tf.nest.flatten([args, kwargs.get("inputs")])[0]
                is_mergeable = tf.is_symbolic_tensor(x) and x.ref() in normalized
                if is_mergeable and x.dtype == layer.compute_dtype:
                    return _activated(x, activation)
            y = operation_fn(layer)(*args, **kwargs)
            if id(layer) in norms and _is_private_output(layer, y):
                normalized.add(y.ref())
            return y

        return run_through_graph(inputs, lambda layer: functools.partial(call, layer))

    return run


def _is_private_output(norm: keras.Layer, y: tf.Tensor) -> bool:
    """Whether our kernel gave it, and no one has seen it through a wrapper around `call`."""
    call = vars(norm).get("call")
    is_ours = call is not None and getattr(call, "fused", None) is call
    return is_ours and tf.is_symbolic_tensor(y) and y.op.type in _RECORDS


def _activated(x: tf.Tensor, activation: str) -> tf.Tensor:
    record = _RECORDS[x.op.type]
    attrs: dict[str, Any] = record.attrs_of(x.op) | {"activation": activation}
    (y,) = record(*x.op.inputs, **attrs)
    if hasattr(x, "_keras_mask"):
        y._keras_mask = x._keras_mask
    return y
