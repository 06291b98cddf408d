"""Small uses of what is private in TensorFlow and Keras. Many only save an eager call some time."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.eager import context, record
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import cond_v2, control_flow_util

Function = TypeVar("Function", bound=Callable[..., Any])

_LITERT_MODULES = ("tensorflow.lite.python.lite", "keras.src.export.litert")
_RUNS = ("fit", "evaluate", "train_on_batch", "test_on_batch", "train_step", "test_step")
_LAYER_MODULE = keras.Layer.__module__
_FLOAT_DTYPES = {
    dtype.as_datatype_enum: dtype for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
}


# A scope in which ops run at once, even while a function is being traced.
eager_mode = context.eager_mode
# A scope for the forward part of a custom gradient. A tape would otherwise keep its tensors, and
# differentiate its loops beforehand.
unrecorded = record.stop_recording


def with_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> list[tf.Tensor]:
    """tf.custom_gradient, for outputs that were made `unrecorded`.

    In a trace, forward mode would take that decorator's word that they are constants. So it is told
    of the gradient directly.
    """
    attach = tf.custom_gradient(unconverted(lambda *_: (list(outputs), unconverted(gradient))))
    with unrecorded():
        results = list(attach(*inputs))
    record.record_operation("CustomGradient", results, list(inputs), gradient)
    return results


def called_from(function_name: str) -> bool:
    """Whether a function of this name is on the stack, for where a framework has no hook."""
    return any(frame.f_code.co_name == function_name for frame, _ in traceback.walk_stack(None))


def is_being_quantized() -> bool:
    """Whether this trace is for a LiteRT converter that has calibration data."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in _LITERT_MODULES:
            owner = frame.f_locals.get("self")
            # Keras's exporter keeps the converter's options until it has traced the model.
            options = getattr(owner, "kwargs", None) or getattr(owner, "__dict__", {})
            if options.get("representative_dataset"):
                return True
    return False


class KerasRun(NamedTuple):
    model: keras.Model
    has_weights: bool
    metrics: list[Any]  # as given to `compile`


def keras_run() -> KerasRun | None:
    """The call of Keras's own `fit`, `evaluate` or one of their steps that is under way, if any."""
    for frame, _ in traceback.walk_stack(None):
        in_trainer = frame.f_globals.get("__name__") == "keras.src.backend.tensorflow.trainer"
        if in_trainer and frame.f_code.co_name in _RUNS:
            arguments = frame.f_locals
            model = arguments["self"]
            compiled = model._compile_metrics
            if compiled:
                metrics = [compiled._user_metrics, compiled._user_weighted_metrics]
            else:
                metrics = []
            weights = [arguments.get(name) for name in ("sample_weight", "class_weight")]
            has_weights = any(weight is not None for weight in weights)
            return KerasRun(model, has_weights, keras.tree.flatten(metrics))
    return None


def enclosing_layers_inputs() -> Iterator[tf.Tensor]:
    """The inputs of each layer and model that is being called, after Keras has cast them."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "__call__" and frame.f_globals.get("__name__") == _LAYER_MODULE:
            inputs = keras.tree.flatten([frame.f_locals["args"], frame.f_locals["kwargs"]])
            yield from (item for item in inputs if isinstance(item, tf.Tensor))


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and those inside it at any depth."""
    return list(layer._flatten_layers())


@contextlib.contextmanager
def keeping_added_losses() -> Iterator[None]:
    """Afterwards, the Keras layers that this thread's callers name have the losses they had."""
    named = [
        value
        for frame, _ in traceback.walk_stack(None)
        for value in [*frame.f_locals.values(), *frame.f_globals.values()]
        if issubclass(type(value), keras.Layer)
    ]
    kept = [(layer, list(layer._losses)) for root in named for layer in all_layers(root)]
    yield
    for layer, losses in kept:
        layer._losses[:] = losses


def collective_sum() -> Callable[[tf.Tensor], tf.Tensor] | None:
    """In a replica's trace, a sum over all replicas by a collective op, if there are such."""
    if tf.executing_eagerly():  # the replicas then take turns, and the first would wait for ever
        return None
    extended = tf.distribute.get_strategy().extended
    for name in ("_cross_device_ops", "_collective_ops"):
        if isinstance(collectives := getattr(extended, name, None), CollectiveAllReduce):
            replica = tf.distribute.get_replica_context()._replica_id
            launcher = collectives._launchers[extended._get_local_replica_id(replica)]
            return lambda tensor: launcher.all_reduce(tensor)
    return None


def is_local(device: str) -> bool:
    """Whether it belongs to this process, and not to another worker of a cluster."""
    spec = tf.DeviceSpec.from_string(device)
    own = tf.DeviceSpec.from_string(context.context().host_address_space())
    return spec.job is None or (spec.job, spec.task) == (own.job, own.task)


def array_view(tensor: tf.Tensor) -> Any:
    """An eager tensor as a NumPy array. On a CPU the two share their memory."""
    return tensor._numpy()


def call_unchecked(function: tf.types.experimental.ConcreteFunction, inputs: list[Any]) -> Any:
    """Skips matching the inputs to the signature, which takes longer than a few small ops."""
    return function._call_flat(inputs, function.captured_inputs)


def eager_float_spec(value: Any) -> tuple[tf.DType, tuple[int, ...]] | None:
    """The dtype and shape of a float tensor that an op would run on at once, or else None."""
    if type(value) is EagerTensor and context._context.executing_eagerly():
        dtype = _FLOAT_DTYPES.get(value._datatype_enum())
        if dtype is not None:
            return dtype, value._shape_tuple()
    return None


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph away from a function, like its do_not_convert but without a wrapper."""
    autograph_artifact(function)
    return function


def attrs_of(op: tf.Operation, *names: str) -> list[Any]:
    """Attributes to pass to another op. A tape has them as given, so they need no decoding."""
    recorded = getattr(op, "attrs", None)
    if recorded is None:
        return [op.get_attr(name) for name in names]
    given = dict(zip(recorded[::2], recorded[1::2], strict=True))
    return [given[name] for name in names]


def requested(op: tf.Operation, *inputs: int) -> list[int]:
    """For each of these inputs, 1 unless a gradient tape has said that it needs no gradient."""
    skipped = getattr(op, "skip_input_indices", None) or ()
    return [int(index not in skipped) for index in inputs]


def is_taped(inputs: Sequence[tf.Tensor]) -> bool:
    """Whether an op on these inputs would run at once, and a gradient tape would record it."""
    return tf.executing_eagerly() and bool(record.should_record_backprop(inputs))


def set_flag(op: tf.Operation, op_type: str, flag: str) -> None:
    """Sets a boolean attribute of the node whose gradient is being built, if that is in a graph.

    TensorFlow too rewrites a forward node for its gradient's sake, as when it differentiates a
    loop. A tape passes a stand-in for the node, which is why it is found through its output.
    """
    output = op.outputs[0]
    if tf.is_symbolic_tensor(output) and output.op.type == op_type:
        output.op._set_attr(flag, tf.compat.v1.AttrValue(b=True))


def inherited_variable_creators() -> Sequence[Any]:
    """The creators that a strategy has handed to this replica's thread, outermost first."""
    stack = getattr(threading.current_thread(), "_variable_creator_stack", None)
    if stack:
        return [creator for _, creator in stack]
    return ()


def device_scope_type() -> str | None:
    """The type of device, such as "CPU", of the innermost tf.device scope that names one.

    A function that is being traced for tf.data counts as a scope of the CPU.
    """
    if tf.executing_eagerly():
        graph = None
    else:
        graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        for scope in graph._device_function_stack.peek_objs():
            spec = scope.raw_string  # which holds a DeviceSpec, if the scope was given one
            if isinstance(spec, str):
                spec = tf.DeviceSpec.from_string(spec)
            if spec is not None and spec.device_type:
                return str(spec.device_type)
        if getattr(graph, "name", "").startswith("Dataset_"):
            return "CPU"
        graph = getattr(graph, "outer_graph", None)
    eager_type: str | None = context.context().device_spec.device_type
    return eager_type


def tracing_for_xla() -> bool:
    """Whether the function that is being traced, or one that calls it, has jit_compile=True."""
    return not tf.executing_eagerly() and bool(
        control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
    )


def foldable_choice(condition: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """One of two lists of tensors, without a copy. Converters fold it if the condition is constant.

    ONNX's keeps a tf.cond, and folds a Case only if that has state, which the assertion gives it.
    LiteRT's cannot read a Case that has been lowered, as tf.switch_case's would be.
    """

    def true_branch() -> Any:
        tf.raw_ops.Assert(condition=condition, data=[condition])
        return if_true

    branches = [lambda: if_false, true_branch]
    index = tf.cast(condition, tf.int32)
    return cond_v2.indexed_case(index, branches, lower_using_switch_merge=False)


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA will neither fold as constants nor fuse with what uses them."""
    if tracing_for_xla():
        return gen_xla_ops.xla_optimization_barrier([tensor])[0]
    return tensor


def whole_buffer(tensor: tf.Tensor) -> tf.Tensor:
    """Under XLA, the tensor with as many rows as it can have at most. It has no gradient."""
    whole = gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, 0)
    whole.set_shape(tensor.shape)
    return whole
