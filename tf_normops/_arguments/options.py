"""The arguments that are usually constants: axes, epsilons, counts and names."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._arguments.tensors import float_tensor, tensor
from tf_normops._tensors import COMPUTE_DTYPES
from tf_normops._types import TensorLike

EPSILON_MODES = ("max_squared", "max_norm", "add_squared")
_ACTIVATIONS = {name: name for name in ("relu", "relu6", "silu", "hard_silu")}
_ACTIVATIONS |= {"swish": "silu", "hard_swish": "hard_silu"}


def _plain(value: Any) -> Any:
    """NumPy values and constant tensors as Python's own."""
    if tf.is_tensor(value) and (constant := tf.get_static_value(value)) is not None:
        value = constant
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value


def is_variable(value: object) -> bool:
    """Whether an axis or epsilon is, or holds, a tensor whose value only a run will tell."""
    if isinstance(value, list | tuple):
        return any(map(is_variable, value))
    return bool(tf.is_tensor(value) and tf.get_static_value(value) is None)


def epsilon_or_tensor(function: str, value: TensorLike) -> float | tf.Tensor:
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


def axis_tensor(function: str, value: TensorLike) -> tf.Tensor:
    value = tensor(function, "axis", value)
    if not value.dtype.is_integer:
        raise TypeError(f"{function}: axis has dtype {value.dtype.name}, but must be an integer")
    return tf.cast(value, tf.int32)


def epsilon(function: str, value: object) -> float:
    if type(value) is not float:
        value = _plain(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{function}: epsilon is {value!r}, but must be a constant number")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{function}: epsilon is {value!r}, but must be a finite number >= 0")
    return float(value)


def choice(function: str, argument: str, value: object, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{function}: {argument} is {value!r}, but must be one of {list(allowed)}")
    return value


def epsilon_mode(function: str, value: object) -> str:
    return choice(function, "epsilon_mode", value, EPSILON_MODES)


def activation(function: str, value: object) -> str:
    """The name that the kernels know it by."""
    if value is None:
        return ""
    return _ACTIVATIONS[choice(function, "activation", value, _ACTIVATIONS)]


def integer(function: str, argument: str, value: object) -> int:
    if type(value) is not int:
        value = _plain(value)
        if type(value) is not int:
            raise TypeError(f"{function}: {argument} is {value!r}, but must be a constant int")
    return value


def axis(function: str, given: object, shape: tf.TensorShape) -> int:
    """One axis of x, as given."""
    value = integer(function, "axis", given)
    rank = shape.rank
    if rank is not None and not -rank <= value < rank:
        if rank:
            allowed = f"an axis must be in [{-rank}, {rank})"
        else:
            allowed = "it has no axis"
        raise ValueError(f"{function}: axis is {value}, but x has shape {shape}, so {allowed}")
    return value


def axis_or_tensor(function: str, value: TensorLike, shape: tf.TensorShape) -> int | tf.Tensor:
    if type(value) is int or isinstance(value, list | tuple) or not is_variable(value):
        return axis(function, value, shape)
    return tf.ensure_shape(axis_tensor(function, value), [])


def axes(function: str, value: object, shape: tf.TensorShape) -> list[int] | None:
    """Distinct axes of x in ascending order, not negative if the rank is known; None for all."""
    value = _plain(value)
    if value is None:
        return None
    if isinstance(value, Iterable):
        listed = [_plain(item) for item in value]
    else:
        listed = [value]
    if isinstance(value, str | bytes) or any(type(item) is not int for item in listed):
        raise TypeError(
            f"{function}: axis is {value!r}, but must be an int, a sequence of ints or None"
        )
    listed = [axis(function, item, shape) for item in listed]
    if shape.rank:
        listed = [item % shape.rank for item in listed]
    distinct = sorted(set(listed))
    if len(distinct) < len(listed):
        raise ValueError(f"{function}: axis is {value!r}, but must not name an axis twice")
    return distinct


def some_axes(function: str, value: object, shape: tf.TensorShape) -> list[int]:
    """As `axes`, but one or more that are named."""
    if named := axes(function, value, shape):
        return named
    raise ValueError(f"{function}: axis is {value!r}, but must name one axis or more")


def channel_axis(function: str, given: object, shape: tf.TensorShape) -> int:
    """Any axis of x but the first."""
    value = axis(function, given, shape)
    if value == 0 or -value == shape.rank:
        raise ValueError(
            f"{function}: axis is {value}, but the first axis of x, with shape {shape}, holds the "
            "samples"
        )
    return value


def groups(function: str, given: object, shape: tf.TensorShape, channel_axis: int) -> int:
    value = integer(function, "groups", given)
    if value < 1 and value != -1:
        raise ValueError(f"{function}: groups is {value}, but must be positive, or -1")
    channels = shape[channel_axis]
    if channels is not None and channels % value != 0:
        raise ValueError(
            f"{function}: groups is {value}, but must divide the {channels} channels on axis "
            f"{channel_axis} of x with shape {shape}"
        )
    return value


def constant(value: object) -> float | None:
    """The value of a scalar option, or None if only a run will tell, as for a variable."""
    value = _plain(value)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, numbers.Real):
        return float(value)
    return None
