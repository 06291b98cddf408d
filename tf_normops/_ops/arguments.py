"""Checks of what is known about a call at trace time. The kernels check the rest."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

EPSILON_MODES = ("max_squared", "max_norm", "add_squared")

COMPUTE_DTYPES = {
    tf.float16: tf.float32,
    tf.bfloat16: tf.float32,
    tf.float32: tf.float32,
    tf.float64: tf.float64,
}

_LAYERS = {
    "l2_normalize": "L2Normalization",
    "cross_channel_norm": "CrossChannelNormalization",
    "squared_l2_distance": "SquaredL2Distance",
    "l2_distance": "L2Distance",
    "cosine_similarity": "CosineSimilarity",
}


def in_compute_type(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, COMPUTE_DTYPES[x.dtype])


def _way_out(function: str, value: Any) -> str | None:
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
    if function in _LAYERS:
        route = f"use the layer tf_normops.layers.{_LAYERS[function]}"
    else:
        route = (
            "call it in a function that is decorated with "
            "@keras.saving.register_keras_serializable(), and give that to keras.layers.Lambda"
        )
    return f"a symbolic Keras tensor; to build a model, {route}"


def refuse_unless_dense(function: str, argument: str, value: Any) -> None:
    if problem := _way_out(function, value):
        raise TypeError(f"{function}: {argument} is {problem}")


def tensor(
    function: str, argument: str, value: Any, dtype_hint: tf.DType | None = None
) -> tf.Tensor:
    if isinstance(value, tf.Tensor):
        return value
    refuse_unless_dense(function, argument, value)
    return tf.convert_to_tensor(value, dtype_hint=dtype_hint)


def float_tensor(
    function: str, argument: str, value: Any, dtype_hint: tf.DType | None = None
) -> tf.Tensor:
    value = tensor(function, argument, value, dtype_hint)
    if value.dtype not in COMPUTE_DTYPES:
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be float16, bfloat16, "
            "float32 or float64"
        )
    return value


def scalar(function: str, argument: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """A number, tensor or variable as a scalar of `dtype`."""
    # tf.cast alone would take a Python number through float32.
    value = tensor(function, argument, value, dtype)
    if value.shape.num_elements() not in (1, None):
        raise ValueError(f"{function}: {argument} has shape {value.shape}, but must be a scalar")
    return tf.cast(value if value.shape.rank == 0 else tf.reshape(value, []), dtype)


def size(tensor: tf.Tensor, axis: int = 0) -> Any:
    """An int if it is known while tracing, and otherwise a tensor."""
    return tf.shape(tensor)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def with_shape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """Tells the trace what is sure to hold. tf.ensure_shape would leave an op that LiteRT lacks."""
    if not tensor.shape.is_subtype_of(tf.TensorShape(shape)):
        tensor = tf.identity(tensor)
        tensor.set_shape(shape)
    return tensor


def integers(function: str, argument: str, value: Any) -> tf.Tensor:
    value = tensor(function, argument, value, tf.int64)
    if not value.dtype.is_integer:
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be integers"
        )
    return tf.cast(value, tf.int64)


def one_for_each(function: str, argument: str, values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`(N,)` or `(N, 1)` as `(N,)`, where N is the number of `rows`."""
    count = rows.shape[0]
    if not any(map(values.shape.is_compatible_with, ([count], [count, 1]))):
        raise ValueError(
            f"{function}: {argument} has shape {values.shape}, but must have one value for each "
            f"row of a tensor of shape {rows.shape}"
        )
    return (
        values
        if count is not None and values.shape == [count]
        else tf.reshape(values, [size(rows)])
    )


def _first_element(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _common_dtype(x: Any, y: Any) -> tf.DType | None:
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
    function: str, x: Any, y: Any, names: tuple[str, str] = ("x", "y")
) -> tuple[tf.Tensor, tf.Tensor]:
    """Two tensors of one dtype."""
    refused = _way_out(function, x) or _way_out(function, y)
    dtype = None if refused else _common_dtype(x, y)
    x = float_tensor(function, names[0], x, dtype)
    y = float_tensor(function, names[1], y, dtype or x.dtype)
    if x.dtype != y.dtype:
        raise TypeError(
            f"{function}: {names[0]} has dtype {x.dtype.name} and {names[1]} has dtype "
            f"{y.dtype.name}, but they must be the same"
        )
    return x, y


def _plain(value: Any) -> Any:
    """NumPy values and constant tensors as Python's own."""
    if tf.is_tensor(value) and (constant := tf.get_static_value(value)) is not None:
        value = constant
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def is_variable(value: Any) -> bool:
    """Whether an axis or epsilon is, or holds, a tensor whose value only a run will tell."""
    if isinstance(value, list | tuple):
        return any(map(is_variable, value))
    return bool(tf.is_tensor(value) and tf.get_static_value(value) is None)


def epsilon_or_tensor(function: str, value: Any) -> float | tf.Tensor:
    if type(value) is float or not is_variable(value):
        return epsilon(function, value)
    value = float_tensor(function, "epsilon", value)
    if not value.shape.is_compatible_with([]):
        raise ValueError(f"{function}: epsilon has shape {value.shape}, but must be a scalar")
    message = [f"{function}: epsilon must be a finite number >= 0, but is", value]
    with tf.control_dependencies(
        [tf.debugging.Assert((value >= 0) & tf.math.is_finite(value), message)]
    ):
        return tf.cast(tf.identity(value), COMPUTE_DTYPES[value.dtype])


def axis_tensor(function: str, value: Any) -> tf.Tensor:
    value = tensor(function, "axis", value)
    if not value.dtype.is_integer:
        raise TypeError(f"{function}: axis has dtype {value.dtype.name}, but must be an integer")
    return tf.cast(value, tf.int32)


def epsilon(function: str, value: Any) -> float:
    if type(value) is not float:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{function}: epsilon is {value!r}, but must be a constant number")
    if not 0 <= value < math.inf:
        raise ValueError(f"{function}: epsilon is {value!r}, but must be a finite number >= 0")
    return float(value)


def epsilon_mode(function: str, value: Any) -> str:
    if not isinstance(value, str) or value not in EPSILON_MODES:
        raise ValueError(
            f"{function}: epsilon_mode is {value!r}, but must be one of {list(EPSILON_MODES)}"
        )
    return value


def integer(function: str, argument: str, value: Any) -> int:
    if type(value) is not int:
        value = _plain(value)
        if type(value) is not int:
            raise TypeError(f"{function}: {argument} is {value!r}, but must be a constant int")
    return value


def axis(function: str, given: Any, shape: tf.TensorShape) -> int:
    """One axis of x, as given."""
    value = integer(function, "axis", given)
    rank = shape.rank
    if rank is not None and not -rank <= value < rank:
        allowed = f"an axis must be in [{-rank}, {rank})" if rank else "it has no axis"
        raise ValueError(f"{function}: axis is {value}, but x has shape {shape}, so {allowed}")
    return value


def axis_or_tensor(function: str, value: Any, shape: tf.TensorShape) -> int | tf.Tensor:
    if type(value) is int or isinstance(value, list | tuple) or not is_variable(value):
        return axis(function, value, shape)
    return tf.ensure_shape(axis_tensor(function, value), [])


def axes(function: str, value: Any, shape: tf.TensorShape) -> list[int] | None:
    """Distinct axes of x in ascending order, not negative if the rank is known; None for all."""
    value = _plain(value)
    if value is None:
        return None
    listed = [_plain(item) for item in value] if isinstance(value, Iterable) else [value]
    if isinstance(value, str | bytes) or any(type(item) is not int for item in listed):
        raise TypeError(
            f"{function}: axis is {value!r}, but must be an int, a sequence of ints or None"
        )
    listed = [axis(function, item, shape) for item in listed]
    distinct = sorted({item % shape.rank for item in listed} if shape.rank else set(listed))
    if len(distinct) < len(listed):
        raise ValueError(f"{function}: axis is {value!r}, but must not name an axis twice")
    return distinct
