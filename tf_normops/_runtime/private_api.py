"""Small uses of TensorFlow's private Python API, most of which save an eager call some time."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.eager import context, record
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import control_flow_util
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.trackable.autotrackable import AutoTrackable

Function = TypeVar("Function", bound=Callable[..., Any])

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


class RestoredByOwner(ResourceVariable):
    """A variable that hands what a checkpoint holds for it to `restore`, and does not take it.

    With the value comes a number that is the same for all variables of one restoration.
    Making it directly also keeps it one plain variable under any distribution strategy.
    """

    def __init__(
        self, value: tf.Tensor, restore: Callable[[tf.Tensor, int], None], **options: Any
    ) -> None:
        super().__init__(value, trainable=False, **options)
        self._restore = restore

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        if not tf.executing_eagerly():
            return super()._restore_from_tensors(restored_tensors)
        (value,) = restored_tensors.values()
        return self._restore(value, self._update_uid)


class HasOptionalVariables(AutoTrackable):
    """An object with variables that a checkpoint may lack. They are restored if it has them.

    An older checkpoint, which has never heard of them, then still passes `assert_consumed`.
    """

    def _needless_variables(self) -> Sequence[str]:
        return ()

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        may_omit = save_type == "checkpoint" and tf.executing_eagerly()
        needless = self._needless_variables() if may_omit else ()
        return {name: child for name, child in children.items() if name not in needless}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return super()._lookup_dependency(name)  # the cache holds only the children above


def array_view(tensor: tf.Tensor) -> Any:
    """An eager tensor as a NumPy array that must not be changed. On a CPU it is no copy."""
    return tensor._numpy()


def call_unchecked(function: tf.types.experimental.ConcreteFunction, inputs: list[Any]) -> Any:
    """Skips matching the inputs to the signature, which takes longer than a few small ops."""
    return function._call_flat(inputs, function.captured_inputs)


def eager_tensor_facts(value: Any) -> tuple[tf.DType, tuple[int, ...]] | None:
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
    """Those that a strategy has handed to this replica's thread, outermost first."""
    stack = getattr(threading.current_thread(), "_variable_creator_stack", None)
    return [creator for _, creator in stack] if stack else ()


def device_scope_type() -> str | None:
    """The type of device, such as "CPU", of the innermost tf.device scope that names one.

    A function that is being traced for tf.data counts as a scope of the CPU.
    """
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        for scope in graph._device_function_stack.peek_objs():
            name = scope.raw_string
            if name and (device_type := tf.DeviceSpec.from_string(name).device_type):
                return str(device_type)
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


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA will neither fold as constants nor fuse with what uses them."""
    return gen_xla_ops.xla_optimization_barrier([tensor])[0] if tracing_for_xla() else tensor


def whole_buffer(tensor: tf.Tensor) -> tf.Tensor:
    """Under XLA, the tensor with as many rows as it can have at most. It has no gradient."""
    whole = gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, 0)
    whole.set_shape(tensor.shape)
    return whole
