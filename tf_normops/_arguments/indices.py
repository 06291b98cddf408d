"""Indices, ids and attributes, which TensorFlow's conversion would round or wrap without a word.

Attributes differ from ids in two ways. Booleans count as 0 and 1, where among ids they are probably
a mask. And they come in an order, so no set can hold them.
"""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._arguments.checks import Checks
from tf_normops._arguments.containers import is_data_frame, unpacked
from tf_normops._arguments.tensors import refuse_unless_dense, refuse_unless_ordered, tensor
from tf_normops._tensors import EXACT_INTEGERS
from tf_normops._types import IdLists

# TensorFlow converts these, and the dtype that it gives them is then checked.
_CONVERTIBLE = (int, float, str, bytes)
_TOO_LARGE = "must fit int64, but holds"


def _whole_floats(function: str, argument: str, array: np.ndarray) -> np.ndarray:
    """As int64."""
    dtype = array.dtype.name
    array = array.astype(np.float64)
    wrong = array[(array != np.round(array)) | ~(np.abs(array) < 2**63)]
    if wrong.size:
        raise ValueError(
            f"{function}: {argument} must be integers that fit int64, but holds {wrong[0]}"
        )
    rounded = array[np.abs(array) >= EXACT_INTEGERS[dtype]]
    if rounded.size:
        raise ValueError(
            f"{function}: {argument} holds {rounded[0]:.0f} as a {dtype}, which cannot tell that "
            "from its neighbours; keep it as an integer from the start"
        )
    return array.astype(np.int64)


def _checked_array(
    function: str, argument: str, array: np.ndarray, are_attributes: bool
) -> np.ndarray:
    if array.dtype.name in EXACT_INTEGERS:
        return _whole_floats(function, argument, array)
    if array.dtype != bool:
        return array
    if array.size and not are_attributes:
        raise TypeError(
            f"{function}: {argument} has dtype bool, but must be integers; np.flatnonzero() gives "
            "the indices that a mask picks"
        )
    return array.astype(np.int64)


def checked_item(function: str, argument: str, item: Any, are_attributes: bool = False) -> Any:
    """Goes through a container item by item, since converting it whole would mix their types."""
    if type(item) is int:
        if not -(2**63) <= item < 2**63:
            raise ValueError(f"{function}: {argument} {_TOO_LARGE} {item}")
        return item
    if are_attributes:
        refuse_unless_ordered(function, argument, item)
    item = unpacked(item)
    if isinstance(item, list | tuple):
        return [checked_item(function, argument, inner, are_attributes) for inner in item]
    if isinstance(item, np.ndarray | np.generic | bool):
        plain = _checked_array(function, argument, np.asarray(item), are_attributes).tolist()
        return checked_item(function, argument, plain)
    if not (hasattr(item, "__array__") or tf.is_tensor(item) or isinstance(item, _CONVERTIBLE)):
        raise TypeError(f"{function}: {argument} must be integers, but holds {item!r}")
    return item


def _integer_tensor(
    function: str, argument: str, value: Any, are_attributes: bool = False
) -> tf.Tensor:
    refuse_unless_dense(function, argument, value)
    if is_data_frame(value) and value.size:
        # Taken whole, a uint64 column beside an int64 one would go through floats.
        columns = [
            integers(function, argument, column, are_attributes) for _, column in value.items()
        ]
        return tf.stack(columns, 1)
    if (
        hasattr(value, "__array__")
        and not tf.is_tensor(value)
        and np.asarray(value).dtype != object
    ):
        array = _checked_array(function, argument, np.asarray(value), are_attributes)
        value = tensor(function, argument, array)
    else:
        value = tensor(
            function, argument, checked_item(function, argument, value, are_attributes), tf.int64
        )
    is_whole = value.dtype.is_integer or (are_attributes and value.dtype.is_bool)
    if not is_whole and value.shape.num_elements() != 0:
        raise TypeError(
            f"{function}: {argument} has dtype {value.dtype.name}, but must be integers"
        )
    return value


def integers(
    function: str, argument: str, value: IdLists, are_attributes: bool = False
) -> tf.Tensor:
    """In int64, with the values as given."""
    given = _integer_tensor(function, argument, value, are_attributes)
    value = tf.cast(given, tf.int64)
    checks = Checks(function)
    if given.dtype == tf.uint64:
        known = tf.get_static_value(given)
        fits = value >= 0 if known is None else known < 2**63
        checks.require(fits, f"{argument} {_TOO_LARGE}", given)
    return checks.guard(value)


def integer_array(
    function: str, argument: str, value: IdLists, are_attributes: bool = False
) -> np.ndarray:
    """The same in NumPy, for an eager call. Plain integers need no op, which would take longer."""
    if isinstance(value, list | tuple):
        value = checked_item(function, argument, value, are_attributes)
        # NumPy refuses rows of different lengths, and `integers` then names the fault.
        with contextlib.suppress(ValueError):
            if (array := np.asarray(value)).dtype == np.int64:
                return array
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind == "i"
    if not is_plain:
        value = integers(function, argument, value, are_attributes)
    return np.array(value, np.int64)


def comparable_ids(function: str, argument: str, value: IdLists) -> tf.Tensor:
    """In int64, for ids that are only compared. A uint64 keeps its bits, and so stays distinct."""
    return tf.cast(_integer_tensor(function, argument, value), tf.int64)
