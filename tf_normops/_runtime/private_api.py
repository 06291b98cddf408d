"""Small uses of what is private in TensorFlow and Keras. Many only save an eager call some time."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import OptionalXlaContext
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import cond_v2, control_flow_util
from tensorflow.python.saved_model.save_context import in_save_context

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_FLOAT_DTYPES = {
    dtype.as_datatype_enum: dtype for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
}


# A scope for the forward part of a custom gradient. A tape would otherwise keep its tensors, and
# differentiate its loops beforehand.
unrecorded = record.stop_recording


def run_apart(device: str, function: Callable[..., Result], *args: Any) -> Result:
    """Eagerly, in a new thread, which is outside the caller's trace, tapes, strategy and scopes."""

    def run() -> Result:
        with context.eager_mode(), tf.device(device):
            return function(*args)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def with_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> list[tf.Tensor]:
    """tf.custom_gradient, for outputs that were made `unrecorded`.

    In a trace, forward mode would take that decorator's word that they are constants. So it is told
    of the gradient directly.
    """
    is_for_xla = tracing_for_xla()

    @unconverted
    def backward(*upstream: tf.Tensor) -> Any:
        # The gradient of a compiled function is compiled too, but may be traced outside of it.
        with OptionalXlaContext(is_for_xla):
            return gradient(*upstream)

    attach = tf.custom_gradient(unconverted(lambda *_: (list(outputs), backward)))
    with unrecorded():
        results = list(attach(*inputs))
    record.record_operation("CustomGradient", results, list(inputs), backward)
    return results


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and those inside it at any depth."""
    return list(layer._flatten_layers())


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


def tracing_for_a_file() -> bool:
    """Whether this trace is for a SavedModel. TensorFlow runs no such trace in this process."""
    return not tf.executing_eagerly() and bool(in_save_context())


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
