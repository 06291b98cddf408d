"""The layer that holds keys and searches them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.nearest_neighbors import Keys, search
from tf_normops._retrieval import index_file
from tf_normops._retrieval.key_store import KeyStore, Rows, pieces
from tf_normops._runtime.private_api import HasOptionalVariables, unconverted
from tf_normops._runtime.scopes import current_scope
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._tensors import least, size
from tf_normops.layers._base import Layer, Shape, register


@register
class NearestNeighbors(HasOptionalVariables, Layer):
    """An index for exact search. See `tf_normops.nearest_neighbors`.

    Called on queries, it returns the distances and the ids of each one's `k` best keys. A place
    that cannot be filled has id -1. The keys are saved and exported with the model, and a traced
    model sees later changes. They are not among its `weights`.

    Every change runs eagerly, and happens wholly or not at all. An eager search in another thread
    sees the old contents or the new. A traced one must not run during a change.

    Call args:
        queries: Of shape `(N, D)`.
        exclude: The ids that a query must not be given: `(N, E)` or ragged, or `(E,)` for all.
        where: `(N, A)`, or `(A,)` for all queries. A key is eligible if its attributes equal this
            in every column that is not negative.

    >>> index = tf_normops.layers.NearestNeighbors(k=2)
    >>> index.add([[0.0], [5.0], [3.0]], ids=[70, 80, 90])
    >>> distances, ids = index(np.array([[2.0]]), exclude=np.array([[70]]))
    >>> print(distances.numpy(), ids.numpy())
    [[1. 3.]] [[90 80]]
    >>> index.remove([90]), index.size
    (1, 2)
    """

    _function = "nearest_neighbors"
    _has_state = True

    def __init__(self, k: int = 10, metric: str = "euclidean", **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.k = arguments.integer(type(self).__name__, "k", k)
        if self.k < 1:
            raise ValueError(f"{type(self).__name__}: k is {k}, but must be 1 or more")
        self._metric = arguments.choice(type(self).__name__, "metric", metric, SEARCH_METRICS)
        # Keras would convert a list number by number, and round ids as it went.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True

    @property
    def metric(self) -> str:
        """It cannot be changed, since the keys are encoded for it."""
        return self._metric

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 2 or input_shape[1] is None:
            raise ValueError(
                f"{type(self).__name__}: got shape {input_shape}, but needs (rows, features) with "
                "a known number of features"
            )
        # Keras's own weights cannot grow, so the store has TensorFlow's variables. Checkpoints and
        # exports find those as attributes of the layer.
        with tf.init_scope():
            self._store = KeyStore(input_shape[1], tf.as_dtype(self.dtype), self.metric)
        for name, variable in self._store.variables._asdict().items():
            setattr(self, f"_{name}", variable)

    def _needless_variables(self) -> list[str]:
        return [f"_{name}" for name in self._store.needless_columns()] if self.built else []

    @property
    def size(self) -> int:
        """The number of keys."""
        return self._store.size if self.built else 0

    def contents(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The keys, their ids and their attributes, in the order of adding."""
        self._require_eager("contents")
        if not self.built:
            return tf.zeros([0, 0], self.dtype), tf.zeros([0], tf.int64), tf.zeros([0, 0], tf.int64)
        rows, _ = self._store.contents()
        keys = tf.concat([tf.zeros([0, self._store.length], self.dtype), *rows.keys], 0)
        return keys, tf.constant(rows.ids), tf.constant(rows.attributes)

    def add(self, keys: Any, ids: Any = None, attributes: Any = None) -> None:
        """Adds keys.

        Args:
            keys: Of shape `(M, D)`.
            ids: Integers from 0. By default they go on from the number of keys ever added.
            attributes: `(M, A)` integers from 0, for `where`. The first call fixes A, until
                `reset`.
        """
        self._put(self._require_eager("add"), keys, ids, attributes, replaces=False)

    def update(self, keys: Any, ids: Any, attributes: Any = None) -> None:
        """Removes every key that has one of these ids, and adds these keys."""
        name = self._require_eager("update")
        if ids is None:
            raise ValueError(f"{name}: ids is None, but must say which keys to replace")
        self._put(name, keys, ids, attributes, replaces=True)

    def remove(self, ids: Any) -> int:
        """Removes every key that has one of these ids, and returns how many there were."""
        ids = arguments.integer_array(self._require_eager("remove"), "ids", ids).ravel()
        return self._store.change(None, ids) if self.built else 0

    def reset(self) -> None:
        """Removes all keys, and starts the default ids and the attributes anew."""
        self._require_eager("reset")
        if self.built:
            self._store.replace()

    def _require_eager(self, method: str) -> str:
        """Returns the method's name, for its errors."""
        name = f"{type(self).__name__}.{method}"
        if not tf.executing_eagerly():
            raise RuntimeError(f"{name}: it must be called eagerly, and not inside a tf.function")
        return name

    def _put(self, name: str, keys: Any, ids: Any, attributes: Any, replaces: bool) -> None:
        # An array is converted piece by piece, since it may be very large.
        is_array = isinstance(keys, np.ndarray) and keys.dtype.kind in "fiu"
        keys = keys if is_array else arguments.tensor(name, "keys", keys, self.dtype)
        if len(keys.shape) != 2:
            raise ValueError(f"{name}: keys has shape {keys.shape}, but must be (rows, features)")
        count, length = keys.shape
        if ids is not None:
            ids = _counting_numbers(name, "ids", ids, [(count,), (count, 1)]).ravel()
        if attributes is not None:
            attributes = _counting_numbers(name, "attributes", attributes, [(count, None)])
        self._build_for(name, "keys", keys.shape)

        with self._store.changing:
            given = 0 if attributes is None else attributes.shape[1]
            fixed = self._store.attribute_count
            if fixed not in (None, given):
                raise ValueError(
                    f"{name}: each key of this index has {fixed} attributes, but these have {given}"
                )
            rows = Rows(
                (tf.cast(keys[piece], self.dtype) for piece in pieces(count, length)),
                self._store.ever_added + np.arange(count) if ids is None else ids,
                np.zeros((count, 0), np.int64) if attributes is None else attributes,
            )
            self._store.change(rows, ids if replaces else None)

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = type(self).__name__
        given = dict(zip(("queries", "exclude", "where")[: len(args)], args, strict=True), **kwargs)
        queries = given.pop("queries")
        if isinstance(queries, np.ndarray | list | tuple):  # Keras builds only on a tensor
            queries = arguments.tensor(name, "queries", queries, self.dtype)
        if tf.is_tensor(queries) and "exclude" in given:  # Keras would walk a long list many times
            given["exclude"] = arguments.rows_as_tensor(name, given["exclude"])
        return super().__call__(queries, **given)

    def call(
        self, queries: tf.Tensor, exclude: Any = None, where: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        name = type(self).__name__
        queries = tf.cast(arguments.tensor(name, "queries", queries, self.dtype), self.dtype)
        self._build_for(name, "queries", queries.shape)
        exclude = None if exclude is None else arguments.exclusions(name, exclude, queries)
        if current_scope().portable and not tf.executing_eagerly():
            with tf.init_scope():  # an export should carry no spare rows, and no removed keys
                self._store.trim()

        keys = self._store.for_search()
        if where is not None:
            where, checks = arguments.where(name, where, queries), arguments.Checks(name)
            keys = keys._replace(attributes=_checked_attributes(checks, keys, size(where, 1)))
            queries = checks.guard(queries)
        distances, indices = search(queries, keys, self.k, self.metric, exclude, where)
        ids = tf.gather(tf.convert_to_tensor(keys.ids), tf.maximum(indices, 0))
        return tf.cast(distances, self.dtype), tf.where(indices < 0, indices, ids)

    def compute_output_shape(self, queries_shape: Shape) -> tuple[Shape, Shape]:
        return (queries_shape[0], self.k), (queries_shape[0], self.k)

    def compute_output_spec(
        self, queries: keras.KerasTensor, exclude: Any = None, where: Any = None
    ) -> tuple[Any, Any]:
        shape = (queries.shape[0], self.k)
        return keras.KerasTensor(shape, self.dtype), keras.KerasTensor(shape, "int64")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "metric": self.metric}

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            index_file.write(store, *self._store.contents(), self._store.length)

    def load_own_variables(self, store: Any) -> None:
        # An index that had never been used has left no entries.
        if not list(store.keys()) and self.size == 0:
            return
        name = type(self).__name__
        rows, ever_added, length = index_file.read(name, store, tf.as_dtype(self.dtype))
        self._build_for(name, "the file's keys", (len(rows.ids), length))
        self._store.replace(rows, ever_added)

    def _build_for(self, function: str, argument: str, shape: Any) -> None:
        if not self.built:
            self.build((None, *shape[1:]))
        if not tf.TensorShape(shape).is_compatible_with([None, self._store.length]):
            raise ValueError(
                f"{function}: {argument} has shape {shape}, but this index takes (rows, "
                f"{self._store.length})"
            )


def _counting_numbers(function: str, argument: str, value: Any, shapes: list[Shape]) -> np.ndarray:
    """Integers from 0, in one of these shapes."""
    array = arguments.integer_array(function, argument, value)
    if not any(map(tf.TensorShape(array.shape).is_compatible_with, shapes)):
        raise ValueError(
            f"{function}: {argument} has shape {array.shape}, but must have shape {shapes[0]}, "
            "with a row for each key"
        )
    if array.min(initial=0) < 0:
        raise ValueError(f"{function}: {argument} holds {array.min()}, but must not be negative")
    return array


def _checked_attributes(checks: arguments.Checks, keys: Keys, where_columns: Any) -> tf.Tensor:
    """An index that is still new takes any `where`, and its attributes are padded to match."""
    attributes = tf.convert_to_tensor(keys.attributes)
    columns = size(attributes, 1)
    is_new = tf.equal(keys.count, 0) & tf.equal(columns, 0)
    rule = "where must have a column for each attribute of the keys, whose number is"
    checks.require(tf.equal(where_columns, columns) | is_new, rule, columns)
    missing = where_columns * (1 - least(columns, 1))
    return (
        tf.pad(attributes, [[0, 0], [0, missing]])
        if tf.is_tensor(missing) or missing
        else attributes
    )
