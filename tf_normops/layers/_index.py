"""The layer that holds keys and searches them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.nearest_neighbors import search
from tf_normops._retrieval.key_store import KeyStore
from tf_normops._runtime.scopes import current_scope
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops.layers._base import Layer, Shape, register


@register
class NearestNeighbors(Layer):
    """An index for exact search. See `tf_normops.nearest_neighbors`.

    Called on queries, it returns the distances and the ids of each one's `k` best keys. `exclude`
    holds ids. A place that cannot be filled has id -1. The keys are saved and exported with the
    model, and a traced model finds those that are added later. They are not among its `weights`.

    >>> index = tf_normops.layers.NearestNeighbors(k=2)
    >>> index.add([[0.0], [5.0], [3.0]], ids=[70, 80, 90])
    >>> distances, ids = index(np.array([[2.0]]), exclude=np.array([[70]]))
    >>> print(distances.numpy(), ids.numpy())
    [[1. 3.]] [[90 80]]
    """

    _function = "nearest_neighbors"
    _has_state = True

    def __init__(self, k: int = 10, metric: str = "euclidean", **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.k = arguments.integer(type(self).__name__, "k", k)
        if self.k < 1:
            raise ValueError(f"{type(self).__name__}: k is {k}, but must be 1 or more")
        self._metric = arguments.choice(type(self).__name__, "metric", metric, SEARCH_METRICS)
        # `exclude` may be a list of lists, which Keras would convert number by number.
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
        for name, variable in self._store.variables().items():
            setattr(self, name, variable)

    def add(self, keys: Any, ids: Any = None) -> None:
        """Adds `(M, D)` keys. Their `ids` are integers from 0, by default in order of adding."""
        name = f"{type(self).__name__}.add"
        if not tf.executing_eagerly():
            raise RuntimeError(f"{name}: it must be called eagerly, and not inside a tf.function")
        keys = tf.cast(arguments.tensor(name, "keys", keys, self.dtype), self.dtype)
        if not self.built:
            self.build((None, *keys.shape[1:]))
        self._check_length(name, "keys", keys)
        ids = self._store.size + np.arange(len(keys)) if ids is None else ids
        ids = arguments.one_for_each(name, "ids", arguments.integers(name, "ids", ids), keys)
        if np.any(ids.numpy() < 0):
            raise ValueError(f"{name}: ids holds {ids.numpy().min()}, but must not be negative")
        self._store.append(keys, ids)

    def reset(self) -> None:
        """Removes all keys."""
        if self.built:
            self._store.clear()

    def call(self, queries: tf.Tensor, exclude: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        name = type(self).__name__
        queries = tf.cast(arguments.tensor(name, "queries", queries, self.dtype), self.dtype)
        self._check_length(name, "queries", queries)
        exclude = arguments.exclusions(name, exclude, queries)
        if current_scope().portable and not tf.executing_eagerly():
            with tf.init_scope():  # an export should not carry the spare rows
                self._store.trim()

        distances, indices = search(queries, self._store.for_search(), self.k, self.metric, exclude)
        ids = tf.gather(self._store.ids.value(), tf.maximum(indices, 0))
        return tf.cast(distances, self.dtype), tf.where(indices < 0, indices, ids)

    def compute_output_shape(self, queries_shape: Shape) -> tuple[Shape, Shape]:
        return (queries_shape[0], self.k), (queries_shape[0], self.k)

    def compute_output_spec(
        self, queries: keras.KerasTensor, exclude: Any = None
    ) -> tuple[Any, Any]:
        shape = (queries.shape[0], self.k)
        return keras.KerasTensor(shape, self.dtype), keras.KerasTensor(shape, "int64")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "k": self.k, "metric": self.metric}

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            store["keys"], store["ids"] = (tensor.numpy() for tensor in self._store.contents())

    def load_own_variables(self, store: Any) -> None:
        self.reset()
        if "keys" in store.keys():  # noqa: SIM118, since the store is no dict
            self.add(store["keys"][...], store["ids"][...])

    def _check_length(self, function: str, argument: str, points: tf.Tensor) -> None:
        if not points.shape.is_compatible_with([None, self._store.length]):
            raise ValueError(
                f"{function}: {argument} has shape {points.shape}, but this index takes (rows, "
                f"{self._store.length})"
            )
