"""Indices and ids, which TensorFlow's own conversion would round or wrap without a word."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._arguments.checks import Checks
from tf_normops._arguments.tensors import refuse_unless_dense

_TOO_LARGE = "must fit int64, but holds"


def _checked_array(function: str, argument: str, array: np.ndarray) -> np.ndarray:
    """Floats that are whole become int64."""
    if array.dtype == bool and array.size:
        raise TypeError(
            f"{function}: {argument} has dtype bool, but must be integers; np.flatnonzero() gives "
            "the indices that a mask picks"
        )
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        return array
    array = array.astype(np.float64)
    if (wrong := array[(array != np.round(array)) | ~(np.abs(array) < 2**63)]).size:
        raise ValueError(
            f"{function}: {argument} must be integers that fit int64, but holds {wrong[0]}"
        )
    return array.astype(np.int64)


def checked_item(function: str, argument: str, item: Any) -> Any:
    """Goes through a list item by item, since converting it would promote a boolean to an int."""
    if type(item) is int:
        if not -(2**63) <= item < 2**63:
            raise ValueError(f"{function}: {argument} {_TOO_LARGE} {item}")
        return item
    if isinstance(item, list | tuple):
        return [checked_item(function, argument, inner) for inner in item]
    if isinstance(item, np.ndarray | np.generic | bool):
        plain = _checked_array(function, argument, np.asarray(item)).tolist()
        return checked_item(function, argument, plain)
    return item


def _integer_tensor(function: str, argument: str, value: Any) -> tf.Tensor:
    refuse_unless_dense(function, argument, value)
    if tf.is_tensor(value) or not hasattr(value, "__array__") or np.asarray(value).dtype == object:
        value = tf.convert_to_tensor(checked_item(function, argument, value), dtype_hint=tf.int64)
    else:
        value = tf.convert_to_tensor(_checked_array(function, argument, np.asarray(value)))
    if not value.dtype.is_integer and value.shape.num_elements() != 0:
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be integers"
        )
    return value


def integers(function: str, argument: str, value: Any) -> tf.Tensor:
    """In int64, with the values as given."""
    given = _integer_tensor(function, argument, value)
    value, checks = tf.cast(given, tf.int64), Checks(function)
    if given.dtype == tf.uint64:
        known = tf.get_static_value(given)
        checks.require(
            value >= 0 if known is None else known < 2**63, f"{argument} {_TOO_LARGE}", given
        )
    return checks.guard(value)


def integer_array(function: str, argument: str, value: Any) -> np.ndarray:
    """The same in NumPy, for an eager call. Plain integers need no op, which would take longer."""
    if isinstance(value, list | tuple):
        value = checked_item(function, argument, value)
        # NumPy refuses rows of different lengths, and `integers` then names the fault.
        with contextlib.suppress(ValueError):
            if (array := np.asarray(value)).dtype == np.int64:
                return array
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind == "i"
    return np.array(value if is_plain else integers(function, argument, value), np.int64)


def comparable_ids(function: str, argument: str, value: Any) -> tf.Tensor:
    """In int64, for ids that are only compared. A uint64 keeps its bits, and so stays distinct."""
    return tf.cast(_integer_tensor(function, argument, value), tf.int64)
