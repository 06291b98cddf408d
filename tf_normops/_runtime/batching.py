"""Lets tf.vectorized_map and Jacobians batch our ops, through TensorFlow's private API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tf_normops._tensors import size

# Given an op and which of its inputs vary over the batch: the inputs that must hold all examples
# for the kernel to do the whole batch, or None if it cannot.
Rule = Callable[[tf.Operation, list[bool]], Sequence[int] | None]
StockForm = Callable[..., Sequence[tf.Tensor]]


def every_input(_: tf.Operation, varies: list[bool]) -> Sequence[int]:
    return range(len(varies))


def register(
    op_type: str,
    batched_inputs: Rule | None,
    batched_rows: Rule | None,
    stock_form_of: Callable[[tf.Operation], StockForm],
) -> None:
    def vectorize(batch: Any) -> list[Any]:
        varies = [item.is_stacked for item in batch.inputs]
        if batched_inputs and (chosen := batched_inputs(batch.op, varies)):
            outputs = _with_a_batch_axis(batch, chosen)
        elif batched_rows and (chosen := batched_rows(batch.op, varies)):
            outputs = _with_joined_rows(batch, chosen)
        else:
            outputs = _through_stock_form(batch, stock_form_of(batch.op))
        return [pfor.wrap(output, True) for output in outputs]

    pfor.RegisterPFor(op_type)(vectorize)


def _with_a_batch_axis(batch: Any, chosen: Sequence[int]) -> list[tf.Tensor]:
    """An attribute `axis` moves along."""
    batch.stack_inputs(list(chosen))
    attrs = dict(batch.op.node_def.attr)
    if "axis" in attrs and attrs["axis"].i >= 0:
        attrs["axis"] = tf.compat.v1.AttrValue(i=attrs["axis"].i + 1)
    return _kernel(batch, [item.t for item in batch.inputs], attrs)


def _with_joined_rows(batch: Any, chosen: Sequence[int]) -> list[tf.Tensor]:
    """The chosen inputs and all outputs are matrices with the first input's rows, or with one."""
    batch.stack_inputs(list(chosen))
    inputs = [item.t for item in batch.inputs]
    examples = size(inputs[0], 0)
    rows = size(inputs[0], 1)
    for i in chosen:
        columns = size(inputs[i], 2)
        every_row = tf.broadcast_to(inputs[i], [examples, rows, columns])
        inputs[i] = tf.reshape(every_row, [examples * rows, columns])
    outputs = _kernel(batch, inputs, batch.op.node_def.attr)
    return [tf.reshape(output, [examples, rows, size(output, 1)]) for output in outputs]


def _kernel(batch: Any, inputs: list[tf.Tensor], attrs: Mapping[str, Any]) -> list[tf.Tensor]:
    op = tf.compat.v1.get_default_graph().create_op(
        batch.op_type,
        inputs,
        [output.dtype for output in batch.outputs],
        attrs={name: value for name, value in attrs.items() if not name.startswith("_")},
    )
    tf.__internal__.record_gradient(batch.op_type, op.inputs, _recorded_attrs(op), op.outputs)
    return list(op.outputs)


def _recorded_attrs(op: tf.Operation) -> tuple[Any, ...]:
    return tuple(item for attr in op.op_def.attr for item in (attr.name, op.get_attr(attr.name)))


def _through_stock_form(batch: Any, stock: StockForm) -> list[tf.Tensor]:
    def one_example(stacked: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(stacked)
        outputs = stock(*(next(remaining) if i.is_stacked else i.t for i in batch.inputs))
        # What the kernel saves is read only by a gradient op, whose stock form has no use for it.
        saved = [
            tf.zeros([size or 0 for size in output.shape] if output.shape else [], output.dtype)
            for output in batch.outputs[len(outputs) :]
        ]
        return [*outputs, *saved]

    stacked = [item.t for item in batch.inputs if item.is_stacked]
    # TensorFlow batches the stock search's SparseToDense by a loop, which needs no warning.
    return list(tf.vectorized_map(one_example, stacked, warn=False))
