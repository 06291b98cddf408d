"""The layer that holds keys and searches them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import COMPUTE_DTYPES
from tf_normops._ops.metrics import SEARCH_METRICS, check_metric
from tf_normops._ops.nearest_neighbors import ENCODE_KEYS, SEARCH, Keys, exclusions, search
from tf_normops._ops.shortlist import key_squares
from tf_normops._runtime import library
from tf_normops._runtime.devices import kernel_can_run
from tf_normops._runtime.portable import in_portable_scope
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
        self._metric = check_metric(type(self).__name__, metric, SEARCH_METRICS)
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
        self._length = input_shape[1]

        # Keras's own weights cannot grow. These have spare rows, beyond the first `_count`.
        def variable(name: str, rows: tf.Tensor) -> tf.Variable:
            return tf.Variable(rows, False, name=name, shape=[None, *rows.shape[1:]])

        with tf.init_scope():
            self._count = tf.Variable(tf.zeros([], tf.int64), False, name="count")
            self._centre = tf.Variable(self._centre_of(self._no_keys()[0]), False, name="centre")
            columns = self._columns(*self._no_keys())
            self._keys, self._ids, self._codes, self._squares = map(
                variable, ("keys", "ids", "codes", "squares"), columns
            )

    def add(self, keys: Any, ids: Any = None) -> None:
        """Adds `(M, D)` keys. Their `ids` are integers from 0, by default in order of adding."""
        name = f"{type(self).__name__}.add"
        if not tf.executing_eagerly():
            raise RuntimeError(f"{name}: it must be called eagerly, and not inside a tf.function")
        keys = tf.cast(arguments.tensor(name, "keys", keys, self.dtype), self.dtype)
        if not self.built:
            self.build((None, *keys.shape[1:]))
        self._check_length(name, "keys", keys)
        count = int(self._count)
        ids = np.arange(count, count + len(keys)) if ids is None else ids
        ids = arguments.one_for_each(name, "ids", arguments.integers(name, "ids", ids), keys)
        if np.any(ids.numpy() < 0):
            raise ValueError(f"{name}: ids holds {ids.numpy().min()}, but must not be negative")
        total = count + len(keys)
        if total == count:
            return
        if count == 0 or total > len(self._ids.value()):
            # Growing by a share keeps the copying, and the encoding, in proportion to the total.
            keys, ids = (
                tf.concat([old, new], 0)
                for old, new in zip(self._contents(), (keys, ids), strict=True)
            )
            self._replace(keys, ids, spare=total // 2 if count else 0)
        else:
            # A scatter would make TensorFlow copy the whole variable at every read from then on.
            for variable, rows in zip(
                self._variables_by_key(), self._columns(keys, ids), strict=True
            ):
                variable.assign(
                    tf.raw_ops.InplaceUpdate(x=variable.value(), i=tf.range(count, total), v=rows)
                )
        self._count.assign(total)

    def reset(self) -> None:
        """Removes all keys."""
        if self.built:
            self._count.assign(0)
            self._replace(*self._no_keys())

    def call(self, queries: tf.Tensor, exclude: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        name = type(self).__name__
        queries = tf.cast(arguments.tensor(name, "queries", queries, self.dtype), self.dtype)
        self._check_length(name, "queries", queries)
        if in_portable_scope() and not tf.executing_eagerly():
            with tf.init_scope():  # an export should not carry the spare rows
                self._trim()
        # Only what this form reads, so that an export holds nothing else.
        keys = Keys(self._keys.value(), self._count.value(), self._ids.value())
        if kernel_can_run(SEARCH.devices):
            keys = keys._replace(codes=self._codes.value(), centre=self._centre.value())
        else:
            keys = keys._replace(squares=self._squares.value())
        distances, indices = search(
            queries, keys, self.k, self.metric, exclusions(name, exclude, queries)
        )
        ids = tf.gather(keys.ids, tf.maximum(indices, 0))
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
            store["keys"], store["ids"] = (tensor.numpy() for tensor in self._contents())

    def load_own_variables(self, store: Any) -> None:
        self.reset()
        if "keys" in store.keys():  # noqa: SIM118, since the store is no dict
            self.add(store["keys"][...], store["ids"][...])

    def _check_length(self, function: str, argument: str, points: tf.Tensor) -> None:
        if not points.shape.is_compatible_with([None, self._length]):
            raise ValueError(
                f"{function}: {argument} has shape {points.shape}, but this index takes (rows, "
                f"{self._length})"
            )

    def _no_keys(self) -> tuple[tf.Tensor, tf.Tensor]:
        """One spare row, so that there is always something to gather."""
        return tf.zeros([1, self._length], self.dtype), tf.zeros([1], tf.int64)

    def _contents(self) -> list[tf.Tensor]:
        return [variable.value()[: int(self._count)] for variable in (self._keys, self._ids)]

    def _variables_by_key(self) -> list[tf.Variable]:
        return [self._keys, self._ids, self._codes, self._squares]

    def _columns(self, keys: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
        """What those variables hold for these keys."""
        if library.ops is None:  # then nothing reads them
            codes = tf.zeros([len(keys), 0], tf.uint8)
        else:
            with tf.device("CPU"):
                codes = ENCODE_KEYS.raw(keys, self._centre, self.metric)
        return [keys, ids, codes, key_squares(keys, self.metric)]

    def _centre_of(self, keys: tf.Tensor) -> tf.Tensor:
        sample = keys[:: len(keys) // 256 + 1].numpy().astype(np.float64)
        mean = np.nan_to_num(sample, posinf=0, neginf=0).mean(0)
        return tf.constant(mean, COMPUTE_DTYPES[keys.dtype])

    def _replace(self, keys: tf.Tensor, ids: tf.Tensor, spare: int = 0) -> None:
        self._centre.assign(self._centre_of(keys))
        for variable, rows in zip(self._variables_by_key(), self._columns(keys, ids), strict=True):
            variable.assign(tf.concat([rows, tf.zeros([spare, *rows.shape[1:]], rows.dtype)], 0))

    def _trim(self) -> None:
        rows = max(int(self._count), 1)
        for variable in self._variables_by_key():
            variable.assign(variable.value()[:rows])
