"""What a gradient function needs to know of tapes and nodes, through TensorFlow's private API."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function.polymorphic_function import OptionalXlaContext

from tf_normops._runtime.tracing import tracing_for_xla, unconverted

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
