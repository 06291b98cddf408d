"""Short cuts for eager calls, through TensorFlow's private API."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.ops import EagerTensor

_FLOAT_DTYPES = {
    dtype.as_datatype_enum: dtype for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
}


def eager_float_spec(value: Any) -> tuple[tf.DType, tuple[int, ...]] | None:
    """The dtype and shape of a float tensor that an op would run on at once, or else None."""
    if type(value) is EagerTensor and context._context.executing_eagerly():
        dtype = _FLOAT_DTYPES.get(value._datatype_enum())
        if dtype is not None:
            return dtype, value._shape_tuple()
    return None


def array_view(tensor: tf.Tensor) -> Any:
    """An eager tensor as a NumPy array. On a CPU the two share their memory."""
    return tensor._numpy()


def call_unchecked(function: tf.types.experimental.ConcreteFunction, inputs: list[Any]) -> Any:
    """Skips matching the inputs to the signature, which takes longer than a few small ops."""
    return function._call_flat(inputs, function.captured_inputs)
