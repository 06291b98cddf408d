"""All that uses TensorFlow's private Python API, which the pin to one minor version keeps stable.

It lets tf.vectorized_map and Jacobians batch our ops and tf.function notice portable(), and it
saves an eager call from Python that would take longer than a small op does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.parallel_for import pfor

from tf_normops._arguments import COMPUTE_DTYPES
from tf_normops._definitions import ALL_OPS, Tensors, definition
from tf_normops._portable import in_portable_scope

Function = TypeVar("Function", bound=Callable[..., Any])

_FLOAT_DTYPES = {dtype.as_datatype_enum: dtype for dtype in COMPUTE_DTYPES}


def eager_floats(value: Any) -> tuple[tf.DType, tuple[int, ...]] | None:
    """The dtype and shape of a float tensor that a kernel would run on at once, or else None."""
    if type(value) is EagerTensor and context._context.executing_eagerly():
        dtype = _FLOAT_DTYPES.get(value._datatype_enum())
        if dtype is not None and not in_portable_scope():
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


def wanted(op: tf.Operation) -> list[int]:
    """For each of two inputs, 1 unless a gradient tape has said that it needs no gradient."""
    skipped = getattr(op, "skip_input_indices", None) or ()
    return [int(index not in skipped) for index in (0, 1)]


def _through_kernel(batch: Any) -> Tensors | None:
    """The op with a batch axis in front, where its kernel can take that."""
    op_type: str = batch.op_type
    if op_type.startswith(("Normops>L2Normalize", "Normops>Cosine", "Normops>Pairwise")):
        batched = range(batch.num_inputs)
    elif op_type.startswith("Normops>CrossChannelNorm"):
        # The kernels have one scale for all examples, and sum its gradient over them.
        if batch.input(1).is_stacked or (op_type.endswith("Grad") and batch.get_attr("num_dscale")):
            return None
        batched = range(0, batch.num_inputs, 2)
    else:
        return None
    batch.stack_inputs(list(batched))
    attrs = dict(batch.op.node_def.attr)
    if "axis" in attrs and attrs["axis"].i >= 0:
        attrs["axis"] = tf.compat.v1.AttrValue(i=attrs["axis"].i + 1)
    op = tf.compat.v1.get_default_graph().create_op(
        op_type,
        [item.t for item in batch.inputs],
        [output.dtype for output in batch.outputs],
        attrs={name: value for name, value in attrs.items() if not name.startswith("_")},
    )
    tf.__internal__.record_gradient(op_type, op.inputs, _recorded_attrs(op), op.outputs)
    return list(op.outputs)


def _recorded_attrs(op: tf.Operation) -> tuple[Any, ...]:
    return tuple(item for attr in op.op_def.attr for item in (attr.name, op.get_attr(attr.name)))


def _through_definition(batch: Any) -> Tensors:
    function = definition(batch.op_type, batch.get_attr)

    def one_example(stacked: Tensors) -> Tensors:
        remaining = iter(stacked)
        return list(function(*(next(remaining) if i.is_stacked else i.t for i in batch.inputs)))

    stacked = [item.t for item in batch.inputs if item.is_stacked]
    return list(tf.vectorized_map(one_example, stacked, fallback_to_while_loop=False))


def _vectorize(batch: Any) -> list[Any]:
    outputs = _through_kernel(batch) or _through_definition(batch)
    return [pfor.wrap(output, True) for output in outputs]


for _op_type in ALL_OPS:
    pfor.RegisterPFor(_op_type)(_vectorize)


_make_function_context = function_context.make_function_context


def _make_context_with_portability(*args: Any, **kwargs: Any) -> Any:
    """The key under which tf.function caches a trace. Outside portable() it is TensorFlow's own."""
    key = _make_function_context(*args, **kwargs)
    return key._replace(context=(key.context, "portable")) if in_portable_scope() else key


function_context.make_function_context = _make_context_with_portability
