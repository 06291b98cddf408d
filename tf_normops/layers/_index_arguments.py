"""Converts and checks what the methods of the index are given."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._retrieval.key_batch import KeyBatch
from tf_normops._runtime.call_stack import Caller, called_from
from tf_normops._runtime.tracing import unconverted
from tf_normops._tensors import with_shape
from tf_normops._types import IdLists, Shape, Size, TensorLike

Predicate = Callable[[tf.Tensor], tf.Tensor]
# The stock search counts the places of a shortlist, many times k, in 32 bits.
_MAX_K = 2**24


def added_keys(
    function: str,
    keys: TensorLike,
    ids: TensorLike | None,
    attributes: TensorLike | None,
    dtype: tf.DType,
) -> KeyBatch:
    """As a part for a table. Its ids are None if they are to be the default ones."""
    arguments.refuse_unless_ordered(function, "keys", keys)
    keys = arguments.unpacked(keys)
    # An array is converted piece by piece later, since it may be very large.
    if not (isinstance(keys, np.ndarray) and keys.dtype.kind in "fiu"):
        keys = arguments.real_tensor(function, "keys", keys, dtype)
    if keys.shape == (0,):
        keys = tf.zeros([0, 0], dtype)
    if len(keys.shape) != 2:
        raise ValueError(f"{function}: keys has shape {keys.shape}, but must be (rows, features)")
    count = len(keys)
    if ids is not None:
        ids = _counting_numbers(function, "ids", ids, [(count,), (count, 1)]).ravel()
    if attributes is None:
        attributes = np.zeros((count, 0), np.int64)
    else:
        attributes = _counting_numbers(function, "attributes", attributes, [(count, None)])
    return KeyBatch(keys=keys, ids=ids, attributes=attributes)


def _counting_numbers(
    function: str, argument: str, value: TensorLike, shapes: list[Shape]
) -> np.ndarray:
    """Integers from 0, in one of these shapes."""
    arguments.refuse_unless_ordered(function, argument, value)
    array = arguments.integer_array(
        function, argument, value, are_attributes=argument == "attributes"
    )
    if array.shape == (0,):
        array = array.reshape([0] * len(shapes[0]))
    if not any(map(tf.TensorShape(array.shape).is_compatible_with, shapes)):
        raise ValueError(
            f"{function}: {argument} has shape {array.shape}, but must have shape {shapes[0]}, "
            "with a row for each key"
        )
    if array.min(initial=0) < 0:
        raise ValueError(f"{function}: {argument} holds {array.min()}, but must not be negative")
    return array


def constant_k(function: str, k: object) -> int:
    value = arguments.integer(function, "k", k)
    if not 1 <= value <= _MAX_K:
        raise ValueError(f"{function}: k is {value}, but must be from 1 to {_MAX_K}")
    return value


def k_for_keras(function: str, k: Size) -> Size:
    """A constant becomes an int, which a model's config can hold."""
    if _is_symbolic(k) or arguments.is_variable(k):
        return k
    return constant_k(function, k)


def k_or_tensor(checks: arguments.Checks, k: Size) -> Size:
    function = checks.function
    if not arguments.is_variable(k):
        return constant_k(function, k)
    k = arguments.scalar(function, "k", arguments.integers(function, "k", k), tf.int64)
    is_valid = (k >= 1) & (k <= _MAX_K)
    checks.require(is_valid, f"k must be from 1 to {_MAX_K}, but is", k)
    return tf.cast(tf.where(is_valid, k, tf.ones_like(k)), tf.int32)


def predicate_result(function: str, predicate: Predicate, attributes: tf.Tensor) -> tf.Tensor:
    passes = arguments.tensor(function, "the result of where", predicate(attributes))
    if passes.dtype != tf.bool or not passes.shape.is_compatible_with(attributes.shape[:1]):
        raise ValueError(
            f"{function}: where has returned {passes.dtype.name} of shape {passes.shape}, but must "
            f"return one boolean for each row of the attributes, whose shape is {attributes.shape}"
        )
    return with_shape(passes, [None])


@unconverted
def for_keras(
    function: str,
    queries: TensorLike,
    exclude: IdLists | None,
    where: TensorLike | Predicate | None,
    dtype: tf.DType,
) -> tuple[Any, dict[str, Any]]:
    """The queries, and the filters that are given, as Keras's `__call__` should see them.

    Keras builds only on a tensor, walks a list many times, and stores a model's constants.
    """
    filters = {"exclude": exclude, "where": where}
    filters = {name: value for name, value in filters.items() if value is not None}
    if isinstance(queries, keras.KerasTensor):
        return queries, {
            name: _in_a_model(function, name, value, queries) for name, value in filters.items()
        }
    if not tf.is_tensor(queries):
        queries = arguments.real_tensor(function, "queries", queries, dtype)
    if exclude is not None and not _is_symbolic(exclude):
        filters["exclude"] = arguments.id_lists(function, exclude)
    if where is not None and not (_is_symbolic(where) or callable(where)):
        filters["where"] = arguments.where_tensor(function, where)
    return queries, filters


def _is_symbolic(value: object) -> bool:
    return isinstance(value, keras.KerasTensor)


def _in_a_model(function: str, argument: str, value: Any, queries: keras.KerasTensor) -> Any:
    """A filter of a functional model. One that is being loaded from a file is never refused."""
    if callable(value):
        raise TypeError(
            f"{function}: {argument} is a function, which Keras could not save with a model of "
            "keras.Input; pass it inside the call of a layer of your own, or in a tf.function"
        )
    is_loading = called_from(Caller.LOADING_A_MODEL)
    if _is_symbolic(value):
        has_a_batch_axis = len(value.shape) == 1 and value.shape[0] in (None, queries.shape[0])
        if has_a_batch_axis and not is_loading:
            raise ValueError(
                f"{function}: {argument} is an input of shape {value.shape}, which would be one "
                "row for the whole batch; for one value a query, use keras.Input((1,))"
            )
        return value
    changing = keras.KerasTensor | keras.Variable | tf.Variable
    if any(isinstance(item, changing) for item in keras.tree.flatten(value)):
        return value
    if argument == "exclude":
        is_dense = isinstance(value, np.ndarray) and value.dtype != object
        if is_dense:
            return value
        return arguments.checked_item(function, argument, value)
    values = arguments.where_tensor(function, value).numpy()
    if is_loading:  # before 0.4.0, every negative value matched all keys
        values = np.where(values < 0, arguments.ANY, values)
    arguments.require_known_where(function, values)
    return values.tolist()
