"""Turns what a caller gives into dense tensors of the right type."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._arguments.containers import is_unordered, unpacked
from tf_normops._tensors import COMPUTE_DTYPES, size
from tf_normops._types import TensorLike

_LAYERS = {
    "l2_normalize": "L2Normalization",
    "cross_channel_norm": "CrossChannelNormalization",
    "layer_norm": "LayerNormalization",
    "rms_norm": "RMSNormalization",
    "group_norm": "GroupNormalization",
    "squared_l2_distance": "SquaredL2Distance",
    "l2_distance": "L2Distance",
    "cosine_similarity": "CosineSimilarity",
}


def _why_not_dense(function: str, value: object) -> str | None:
    """What is wrong with a value that is like a tensor but is no dense one, and what to do."""
    if isinstance(value, tf.RaggedTensor):
        return "ragged, but must be dense; pad it with its to_tensor(), or pass its flat_values"
    if isinstance(value, tf.SparseTensor):
        return "sparse, but must be dense; convert it with tf.sparse.to_dense()"
    # By name, so that neither package need be imported.
    kind = type(value)
    if kind.__module__.startswith("scipy.sparse"):
        return "sparse, but must be dense; convert it with its toarray()"
    if not (kind.__module__.startswith("keras.") and kind.__name__ == "KerasTensor"):
        return None
    if function == "batch_norm":
        advice = "let tf_normops.fuse speed up the layer keras.layers.BatchNormalization"
    elif function in _LAYERS:
        advice = f"use the layer tf_normops.layers.{_LAYERS[function]}"
    else:
        advice = (
            "call it in a function that is decorated with "
            "@keras.saving.register_keras_serializable(), and give that to keras.layers.Lambda"
        )
    return f"a symbolic Keras tensor; to build a model, {advice}"


def refuse_unless_dense(function: str, argument: str, value: object) -> None:
    if problem := _why_not_dense(function, value):
        raise TypeError(f"{function}: {argument} is {problem}")


def refuse_unless_ordered(function: str, argument: str, value: object) -> None:
    if is_unordered(value):
        raise TypeError(f"{function}: {argument} is a set, but must have an order; pass a list")


def tensor(
    function: str, argument: str, value: TensorLike, dtype_hint: tf.DType | None = None
) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    refuse_unless_dense(function, argument, value)
    refuse_unless_ordered(function, argument, value)
    value = unpacked(value)
    if isinstance(value, list) and value and all(isinstance(row, np.ndarray) for row in value):
        # TensorFlow would convert the rows number by number.
        with contextlib.suppress(ValueError):
            value = np.stack(value)
    first = _first_element(value)
    if isinstance(first, np.ndarray | np.generic) and np.iscomplexobj(first):
        dtype_hint = None  # which would drop the imaginary part
    try:
        return tf.convert_to_tensor(value, dtype_hint=dtype_hint)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{function}: {argument} must be numbers, in rows of one length. {str(error)[-200:]}"
        ) from None


def real_tensor(function: str, argument: str, value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """Real numbers of any type, as `dtype`."""
    value = tensor(function, argument, value, dtype)
    if not (value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool):
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be real numbers"
        )
    return tf.cast(value, dtype)


def float_tensor(
    function: str, argument: str, value: TensorLike, dtype_hint: tf.DType | None = None
) -> tf.Tensor:
    value = tensor(function, argument, value, dtype_hint)
    if value.dtype not in COMPUTE_DTYPES:
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be float16, bfloat16, "
            "float32 or float64"
        )
    return value


def scalar(function: str, argument: str, value: TensorLike, dtype: tf.DType) -> tf.Tensor:
    """A number, tensor or variable as a scalar of `dtype`."""
    # tf.cast alone would take a Python number through float32.
    value = tensor(function, argument, value, dtype)
    if value.shape.num_elements() not in (1, None):
        raise ValueError(f"{function}: {argument} has shape {value.shape}, but must be a scalar")
    if value.shape.rank != 0:
        value = tf.reshape(value, [])
    return tf.cast(value, dtype)


def one_for_each(function: str, argument: str, values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`(N,)` or `(N, 1)` as `(N,)`, where N is the number of `rows`."""
    count = rows.shape[0]
    if not any(map(values.shape.is_compatible_with, ([count], [count, 1]))):
        raise ValueError(
            f"{function}: {argument} has shape {values.shape}, but must have one value for each "
            f"row of a tensor of shape {rows.shape}"
        )
    if count is not None and values.shape == [count]:
        return values
    return tf.reshape(values, [size(rows)])


def _first_element(value: Any) -> Any:
    if hasattr(value, "iloc"):
        value = unpacked(value.iloc[:1])
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _common_dtype(x: TensorLike, y: TensorLike) -> tf.DType | None:
    """A tensor sets it, as in TensorFlow's own ops. Arrays promote, and Python's numbers follow."""
    firsts = [_first_element(side) for side in (x, y)]
    for first in firsts:
        if tf.is_tensor(first):
            return tf.as_dtype(first.dtype)
    dtypes = {np.asarray(first).dtype for first in firsts if hasattr(first, "__array__")}
    if not dtypes or any(dtype.kind in "OSU" for dtype in dtypes):
        return None
    if len(dtypes) > 1:  # NumPy cannot promote bfloat16
        dtypes = {np.dtype(np.float32) if d.name == "bfloat16" else d for d in dtypes}
    return tf.as_dtype(np.result_type(*dtypes))


def float_pair(
    function: str, x: TensorLike, y: TensorLike, names: tuple[str, str] = ("x", "y")
) -> tuple[tf.Tensor, tf.Tensor]:
    """Two tensors of one dtype."""
    refused = _why_not_dense(function, x) or _why_not_dense(function, y)
    dtype = None if refused else _common_dtype(x, y)
    x = float_tensor(function, names[0], x, dtype)
    y = float_tensor(function, names[1], y, dtype or x.dtype)
    if x.dtype != y.dtype:
        raise TypeError(
            f"{function}: {names[0]} has dtype {x.dtype.name} and {names[1]} has dtype "
            f"{y.dtype.name}, but they must be the same"
        )
    return x, y
