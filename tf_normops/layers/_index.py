"""The layer that holds keys and searches them."""

import threading
from typing import Any

import keras
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.neighbors.columns import Columns
from tf_normops._ops.neighbors.search import search, unfilled_distance
from tf_normops._retrieval import index_checkpoint, index_file
from tf_normops._retrieval.key_batch import KeyBatch, key_count
from tf_normops._retrieval.key_store import MAX_KEYS, History, KeyStore
from tf_normops._retrieval.table import Layout
from tf_normops._runtime.call_stack import Caller, called_from
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.scopes import current_scope
from tf_normops._runtime.tracing import tracing_for_xla, unconverted
from tf_normops._runtime.trackables import Entries, HasOwnEntries
from tf_normops._stock.metrics import SEARCH_METRICS
from tf_normops._tensors import size, with_shape
from tf_normops._types import Config, IdLists, Shape, Size, TensorLike, Tensors
from tf_normops.layers import _index_arguments as index_arguments
from tf_normops.layers._base import Layer, register
from tf_normops.layers._index_arguments import Predicate

# Several threads may each make the first use of an index, and only one store must come of that.
_building = threading.Lock()


@register
class NearestNeighbors(HasOwnEntries, Layer):
    """An index for exact search. See `tf_normops.nearest_neighbors`.

    Called on queries, it returns the distances and the ids of each one's `k` best keys. A place
    that cannot be filled has id -1. The keys are saved and exported with the model, and a traced
    model sees later changes. They are not among its `weights`.

    Every change runs eagerly, and happens wholly or not at all. A search or a save in another
    thread sees the old contents or the new.

    Args:
        k: How many keys each query gets.
        metric: As in `tf_normops.nearest_neighbors`.
        capacity: The most keys that it will hold, which lets it grow under XLA.
        distinct_ids: Whether an id comes once in a query's results, for the best of its keys.

    Call args:
        queries: Of shape `(N, D)`.
        exclude: The ids that a query must not be given: `(N, E)` or ragged, or `(E,)` for all.
        where: `(N, A)`, or `(A,)` for all queries. A key is eligible if its attributes equal this
            in every column that is not `tf_normops.ANY`. Or a function from the `(M, A)` attributes
            to `(M,)` booleans, which say for all queries which keys are eligible.
        k: In place of the layer's, for this call. It may be a scalar tensor.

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
    _entry_of_every_format = index_checkpoint.COUNT

    def __init__(
        self,
        k: int = 10,
        metric: str = "euclidean",
        *,
        capacity: int | None = None,
        distinct_ids: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        name = type(self).__name__
        self.k = index_arguments.constant_k(name, k)
        self.distinct_ids = bool(distinct_ids)
        self._metric = arguments.choice(name, "metric", metric, SEARCH_METRICS)
        if capacity is not None:
            capacity = arguments.integer(name, "capacity", capacity)
            if not 1 <= capacity <= MAX_KEYS:
                raise ValueError(
                    f"{name}: capacity is {capacity}, but must be from 1 to {MAX_KEYS}"
                )
        self._capacity = capacity
        # Without a capacity, XLA would keep the index from growing, so Keras must not turn it on.
        self.supports_jit = capacity is not None
        # Keras would convert a list number by number, and round ids as it went.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True

    @property
    def metric(self) -> str:
        """It cannot be changed, since the keys are encoded for it."""
        return self._metric

    @property
    def capacity(self) -> int | None:
        """It cannot be changed, since programs are compiled for it."""
        return self._capacity

    @property
    def size(self) -> int:
        """The number of keys."""
        if self.built:
            return self._store.snapshot().size
        return 0

    def build(self, input_shape: Shape) -> None:
        name = type(self).__name__
        if len(input_shape) != 2 or input_shape[1] is None:
            raise ValueError(
                f"{name}: got shape {input_shape}, but needs (rows, features) with a known number "
                "of features"
            )
        with _building, tf.init_scope():
            if not hasattr(self, "_store"):
                device = tf.zeros([1]).device
                layout = Layout(input_shape[1], tf.as_dtype(self.dtype), self.metric, device)
                # Keras's own weights cannot grow, so the store has TensorFlow's variables.
                store = KeyStore(layout, self.capacity, index_checkpoint.saved_values)
                self._entries = index_checkpoint.SavedEntries(store)
                self._store = store
        self._require_length(name, "the input", input_shape)

    def _build_for(self, function: str, argument: str, shape: Shape) -> None:
        if not self.built:
            self.build((None, *shape[1:]))
        self._require_length(function, argument, shape)

    def _require_length(self, function: str, argument: str, shape: Shape) -> None:
        length = self._store.layout.length
        if not tf.TensorShape(shape).is_compatible_with([None, length]):
            raise ValueError(
                f"{function}: {argument} has shape {shape}, but this index takes (rows, {length})"
            )

    def contents(self, ids: TensorLike | None = None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The keys, their ids and their attributes, in the order of adding.

        Args:
            ids: If given, only the keys that have one of these. Unknown ids are skipped.
        """
        name = self._require_eager("contents")
        if ids is not None:
            ids = arguments.integer_array(name, "ids", ids).ravel()
        if not self.built:
            return tf.zeros([0, 0], self.dtype), tf.zeros([0], tf.int64), tf.zeros([0, 0], tf.int64)
        snapshot = self._store.snapshot()
        held = snapshot.contents()
        rows = None if ids is None else snapshot.rows_of(ids)
        found = list(held.pieces(rows)) or [held.rows(slice(0))]
        keys = tf.concat([piece.keys for piece in found], 0)
        ids = tf.concat([piece.ids for piece in found], 0)
        return keys, ids, tf.concat([piece.attributes for piece in found], 0)

    def add(
        self, keys: TensorLike, ids: TensorLike | None = None, attributes: TensorLike | None = None
    ) -> None:
        """Adds keys.

        Args:
            keys: Of shape `(M, D)`.
            ids: Integers from 0. By default they go on from the number of keys ever added, or from
                one past the largest id ever held if that is more.
            attributes: `(M, A)` integers from 0, for `where`. The first call fixes A.
        """
        self._put(self._require_eager("add"), keys, ids, attributes, replaces=False)

    def update(
        self, keys: TensorLike, ids: TensorLike, attributes: TensorLike | None = None
    ) -> None:
        """Removes every key that has one of these ids, and adds these keys."""
        name = self._require_eager("update")
        if ids is None:
            raise ValueError(f"{name}: ids is None, but must say which keys to replace")
        self._put(name, keys, ids, attributes, replaces=True)

    def remove(self, ids: TensorLike) -> int:
        """Removes every key that has one of these ids, and returns how many there were."""
        name = self._require_eager("remove")
        ids = arguments.integer_array(name, "ids", ids).ravel()
        if self.built:
            return self._store.change(name, None, ids)
        return 0

    def reset(self) -> None:
        """Removes all keys, and starts the default ids anew.

        The number of attributes is free again too, unless the index has a capacity or has been
        traced under XLA.
        """
        name = self._require_eager("reset")
        if self.built:
            self._store.replace(name, [], History())

    def _require_eager(self, method: str) -> str:
        """Returns the method's name, for its errors."""
        name = f"{type(self).__name__}.{method}"
        if not tf.executing_eagerly():
            raise RuntimeError(f"{name}: it must be called eagerly, and not inside a tf.function")
        return name

    def _put(
        self, name: str, keys: TensorLike, ids: TensorLike, attributes: TensorLike, replaces: bool
    ) -> None:
        added = index_arguments.added_keys(name, keys, ids, attributes, tf.as_dtype(self.dtype))
        if added.keys.shape == (0, 0):  # as from an unused index, which knows no length
            return
        self._build_for(name, "keys", added.keys.shape)
        if len(added.keys) or added.attributes.shape[1]:
            removed_ids = added.ids if replaces else None
            self._store.change(name, added, removed_ids)

    @unconverted
    def __call__(
        self,
        queries: TensorLike,
        exclude: IdLists | None = None,
        where: TensorLike | Predicate | None = None,
        k: Size | None = None,
        **kwargs: Any,
    ) -> Tensors:
        queries, filters = index_arguments.for_keras(
            type(self).__name__, queries, exclude, where, tf.as_dtype(self.dtype)
        )
        if k is not None:
            kwargs["k"] = index_arguments.k_for_keras(type(self).__name__, k)
        results: Tensors = super().__call__(queries, **filters, **kwargs)
        return results

    def call(
        self,
        queries: tf.Tensor,
        exclude: IdLists | None = None,
        where: TensorLike | Predicate | None = None,
        k: Size | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        name = type(self).__name__
        checks = arguments.Checks(name)
        queries = arguments.real_tensor(name, "queries", queries, tf.as_dtype(self.dtype))
        self._build_for(name, "queries", queries.shape)
        if current_scope().exporter.rounds_weights:
            raise ValueError(
                f"{name}: an exact search cannot run in int8 or on float16 weights, to which the "
                "converter's optimizations would round the keys. Quantise the embedder alone, and "
                "export the index as a model of its own, with no optimizations"
            )
        if exclude is not None:
            exclude = arguments.exclusions(checks, exclude, queries)
        k = self.k if k is None else index_arguments.k_or_tensor(checks, k)
        predicate = where if callable(where) else None
        wanted = is_valid = None
        if where is not None and predicate is None:
            wanted, is_valid = arguments.where(checks, where, queries)

        if tracing_for_xla():
            where_columns = None if wanted is None else wanted.shape[1]
            with tf.init_scope():
                self._store.prepare_for_xla(where_columns)
        columns = self._store.columns_for_search(has_where=where is not None)
        if wanted is not None:
            wanted = _for_attributes(checks, wanted, columns)
        if predicate is not None:
            columns = columns._replace(valid=self._passing(name, predicate, columns))
        queries = checks.guard(queries)
        distances, indices = search(
            queries, columns, k, self.metric, exclude, wanted, distinct_ids=self.distinct_ids
        )

        indices = checks.guard_indices(indices)
        if is_valid is not None:
            indices = tf.where(is_valid, indices, tf.constant(-1, tf.int64))
            distances = tf.where(is_valid, distances, unfilled_distance(self.metric))
        ids = tf.gather(columns.ids, tf.maximum(indices, 0))
        return tf.cast(distances, self.dtype), tf.where(indices < 0, indices, ids)

    def _passing(self, name: str, predicate: Predicate, columns: Columns) -> tf.Tensor:
        """The valid rows that pass. A new index has no attributes for the predicate to read."""

        def apply(attribute_count: int | None) -> tf.Tensor:
            attributes = with_shape(columns.attributes, [None, attribute_count])
            return columns.valid & index_arguments.predicate_result(name, predicate, attributes)

        def is_new() -> tf.Tensor:
            return tf.equal(size(columns.attributes, 1), 0) & tf.equal(columns.used, 0)

        if tf.executing_eagerly():
            if not columns.attributes.shape[1] and is_new():
                return columns.valid
            return apply(None)
        target = current_target()
        if not target.under_xla and not target.is_export:  # `reset` may yet free their number
            return tf.cond(is_new(), lambda: columns.valid, lambda: apply(None))
        with tf.init_scope():
            attribute_count = self._store.snapshot().history.attribute_count
        if attribute_count is None:
            raise ValueError(
                f"{name}: where is a function, but the index has no attributes yet; add keys "
                "before you compile or export the search"
            )
        return apply(attribute_count)

    def compute_output_shape(self, queries_shape: Shape) -> tuple[Shape, Shape]:
        return (queries_shape[0], self.k), (queries_shape[0], self.k)

    def compute_output_spec(
        self,
        queries: keras.KerasTensor,
        exclude: IdLists | None = None,
        where: TensorLike | Predicate | None = None,
        k: Size | None = None,
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        if k is None:
            k = self.k
        shape = (queries.shape[0], k if isinstance(k, int) else None)
        return keras.KerasTensor(shape, self.dtype), keras.KerasTensor(shape, "int64")

    def get_config(self) -> Config:
        options = {
            "k": self.k,
            "metric": self.metric,
            "capacity": self.capacity,
            "distinct_ids": self.distinct_ids,
        }
        return {**super().get_config(), **options}

    @property
    def weights(self) -> Any:
        # The legacy format saves a layer's weights alone, and has no hook for anything else.
        if called_from(Caller.SAVING_H5):
            raise ValueError(
                f"{type(self).__name__}: the legacy .h5 format cannot hold the keys of an index; "
                "save the model as a .keras file"
            )
        return super().weights

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            index_file.write(store, self._store.snapshot())

    def load_own_variables(self, store: Any) -> None:
        # An index that had never been used has left no entries.
        if list(store.keys()) or self.size:
            self._load(*index_file.read(type(self).__name__, store))

    def _saved_entries(self, is_checkpoint: bool) -> dict[str, tf.Variable]:
        if not self.built:
            return {}
        if is_checkpoint:
            return self._entries.of_checkpoint
        return self._entries.of_saved_model

    def _is_entry(self, name: str) -> bool:
        return index_checkpoint.is_entry(name)

    def _restore_entries(self, entries: Entries) -> None:
        batch, history = index_checkpoint.read(entries)
        self._load([batch], history)

    def _load(self, batches: list[KeyBatch], history: History) -> None:
        name = type(self).__name__
        shape = key_count(batches), batches[0].keys.shape[1]
        self._build_for(name, "the file's keys", shape)
        self._store.replace(name, batches, history)


def _for_attributes(checks: arguments.Checks, where: tf.Tensor, columns: Columns) -> tf.Tensor:
    """An index that is still new takes any `where`, which is then cut to no columns."""
    have = size(columns.attributes, 1)
    wanted = size(where, 1)
    if isinstance(have, int) and isinstance(wanted, int) and have == wanted:
        return where
    is_new = tf.equal(columns.used, 0) & tf.equal(have, 0)
    rule = "where must have a column for each attribute of the keys, whose number is"
    checks.require(tf.equal(wanted, have) | is_new, rule, have)
    return where[:, :have]
