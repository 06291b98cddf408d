"""The keys of an index, which one thread may change while others search them.

A row, once it is in use, is never written again. So a `Snapshot` stays as it was, whatever happens
later. A change prepares the next snapshot where no search looks, and then commits it in one step.
Mostly it *appends*: new keys go into spare rows, and a new copy of the small mask `valid` leaves
the removed ones out. With too few spare rows, or too many removed ones, it *rebuilds* the table.

An eager search takes the snapshot itself. A trace reads variables, which share its tensors.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._ops.neighbors.columns import FORMS, Columns
from tf_normops._ops.neighbors.search import needed_columns
from tf_normops._retrieval import buffers, key_batch, table, versioned
from tf_normops._retrieval.id_lookup import IdLookup
from tf_normops._retrieval.key_batch import KeyBatch, key_count
from tf_normops._retrieval.principal_axes import MIN_SKETCHED_KEYS
from tf_normops._retrieval.table import Layout
from tf_normops._runtime.trackables import Entries, SavedByOwner, SavedValues
from tf_normops._stock.search import RUN_LENGTH

MAX_KEYS = 2**31 - 2 * RUN_LENGTH
_MAX_ID = 2**63 - 1
# With fewer valid rows than this, the table is rebuilt without the others.
_MIN_VALID_SHARE = 0.75
# The stock search pays for spare rows too, so an index that has not had to grow gets few.
_KEYS_FOR_A_SPARE_ROW = 64
# An index that is at its capacity needs spare rows as well, or each update would rebuild it.
_CAPACITY_FOR_A_SPARE_ROW = 16


class History(NamedTuple):
    """What an index remembers of the keys that it has held since it was new or reset."""

    ever_added: int = 0
    next_id: int = 0  # the first default id
    attribute_count: int | None = None  # until the first keys fix it

    def after_adding(self, ids: np.ndarray, attribute_count: int | None) -> "History":
        ever_added = self.ever_added + len(ids)
        past_largest = min(int(ids.max(initial=-1)) + 1, _MAX_ID)
        return History(ever_added, max(self.next_id, ever_added, past_largest), attribute_count)

    @staticmethod
    def of_file(
        ids: np.ndarray, attributes: np.ndarray, ever_added: int, next_id: int
    ) -> "History":
        """Its counters are raised to what its ids show, since they may be wrong or missing."""
        before = History(max(ever_added - len(ids), 0), next_id)
        is_fixed = len(ids) or ever_added or attributes.shape[1]
        return before.after_adding(ids, attributes.shape[1] if is_fixed else None)


class Snapshot(NamedTuple):
    """An index at one moment."""

    columns: Columns
    history: History
    size: int
    used: int
    # The host's own copies of two columns, so that a change downloads nothing from a GPU.
    valid: np.ndarray
    ids: IdLookup
    built_size: int  # of the table when it was built, and its axes were fitted
    version: int = 0

    @property
    def rows(self) -> int:
        return len(self.valid)

    def contents(self) -> KeyBatch:
        """Its keys, for another table."""
        keys = self.columns.keys
        attributes = self.columns.attributes
        return KeyBatch(keys, self.ids.column, attributes, self.valid)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the keys that have one of these ids, in the order of adding."""
        rows = np.sort(self.ids.rows(ids, self.used))
        return np.compress(self.valid[rows], rows)

    def without(self, ids: np.ndarray | None) -> "Snapshot":
        """A draft with a mask of its own, from which the keys of these ids are gone."""
        valid = self.valid.copy()
        if ids is None:
            return self._replace(valid=valid)
        rows = self.rows_of(ids)
        valid[rows] = False
        return self._replace(valid=valid, size=self.size - len(rows))


class KeyStore:
    """A method that changes it takes the name of the public method, to begin its errors with.

    `saved_values` says what TensorFlow's files get in place of the variables' own values.
    """

    def __init__(
        self, layout: Layout, capacity: int | None, saved_values: Callable[..., Entries]
    ) -> None:
        self.layout = layout
        self.saved = SavedValues(functools.partial(saved_values, self))
        self._capacity = capacity
        self._is_read_by_xla = False
        # Whoever changes the store holds the first throughout. The second is held only briefly.
        self._changing = threading.Lock()
        self._committing = threading.RLock()  # a signal's handler may save the index meanwhile
        # The snapshot that is being committed, or that was when Ctrl-C came.
        self._pending: Snapshot | None = None
        if capacity is None:
            spare = 0
        else:
            spare = capacity // _CAPACITY_FOR_A_SPARE_ROW + 1
        rows = table.rows_for(min((capacity or 0) + spare, MAX_KEYS))
        self._current = self._built([], rows, History())

        variable = functools.partial(SavedByOwner, self.saved)
        shapes = [
            [layout.length if axis == "length" else None for axis in form.axes]
            for form in FORMS.values()
        ]
        with tf.device(layout.device):
            # A trace reads it first, and `saved` counts on the first variable being read first.
            self.version = variable("version", tf.zeros([], tf.int64), [])
            self.variables = Columns(*map(variable, Columns._fields, self._current.columns, shapes))

    def snapshot(self) -> Snapshot:
        if self._pending is not None:
            with self._committing:
                self._settle()
        return self._current

    def columns_for_search(self, has_where: bool) -> Columns:
        """The columns of this moment; in a trace, those of the moment at which it runs."""
        if tf.executing_eagerly():
            return self.snapshot().columns
        needed = needed_columns(self.variables, has_where)._asdict()
        names = [name for name, variable in needed.items() if variable is not None]
        values = versioned.read_together(self.version, [needed[name] for name in names])
        return Columns(**dict(zip(names, values, strict=True)))

    def change(self, function: str, added: KeyBatch | None, removed_ids: np.ndarray | None) -> int:
        """Removes the keys of some ids, and then adds others. Returns how many it has removed.

        The `added` keys may lack ids, and then get the default ones.
        """
        with self._changing:
            kept = self.snapshot().without(removed_ids)
            removed = self.snapshot().size - kept.size
            history = kept.history
            batches = []
            if added is not None:
                _require_attributes(function, history, added.attributes.shape[1])
                if added.ids is None:
                    added = added._replace(ids=_default_ids(function, history, len(added.keys)))
                history = history.after_adding(added.ids, added.attributes.shape[1])
                batches = [added]
            size = kept.size + key_count(batches)
            self._require_room(function, size)

            if self._append(kept, batches, history):
                return removed
            # Growing by a share keeps the copying in proportion to the total.
            grows = bool(batches) and kept.used > 0
            spare = size // 2 if grows else size // _KEYS_FOR_A_SPARE_ROW
            batches = [kept.contents(), *batches]
            del kept  # which would keep the old codes in memory
            self._rebuild(batches, spare, history)
            return removed

    def replace(self, function: str, batches: list[KeyBatch], history: History) -> None:
        """Holds only these keys from now on."""
        with self._changing:
            size = key_count(batches)
            self._require_room(function, size)
            if self._keeps_shapes:
                old = self.snapshot().history
                if history.attribute_count is None:
                    history = history._replace(attribute_count=old.attribute_count)
                else:
                    _require_attributes(function, old, history.attribute_count)
            self._rebuild(batches, size // _KEYS_FOR_A_SPARE_ROW, history)

    def prepare_for_xla(self, where_columns: int | None) -> None:
        """From now on no variable changes its shape.

        XLA reads the shapes, compiles without a lock, and then takes it that they still hold. So a
        `where` fixes the number of attributes here, if no keys have done so yet.
        """
        with self._changing:
            now = self.snapshot()
            history = now.history
            if history.attribute_count is None:
                history = history._replace(attribute_count=where_columns)
            if history != now.history or len(now.columns.codes) < now.rows:
                self._rebuild([now.contents()], now.rows - now.size, history)
            self._is_read_by_xla = True

    @property
    def _keeps_shapes(self) -> bool:
        return self._capacity is not None or self._is_read_by_xla

    def _require_room(self, function: str, size: int) -> None:
        problem = f"{function}: the index would hold {size} keys"
        if self._capacity is not None and size > self._capacity:
            raise ValueError(f"{problem}, but its capacity is {self._capacity}")
        if self._is_read_by_xla and size > (rows := self.snapshot().rows):
            raise ValueError(
                f"{problem}, but has room for {rows}, and cannot grow since it has been traced "
                "under XLA; give NearestNeighbors a capacity, the most keys that it will hold"
            )
        if size > MAX_KEYS:
            raise ValueError(f"{problem}, but no index can hold more than {MAX_KEYS}")

    def _append(self, kept: Snapshot, batches: Sequence[KeyBatch], history: History) -> bool:
        """Returns False, with nothing changed, if the table must be rebuilt instead."""
        added = key_count(batches)
        size = kept.size + added
        end = kept.used + added
        if batches and kept.used == 0:  # the first keys give the codes their centre
            return False
        if len(kept.columns.codes) < kept.rows:  # a rebuilding has failed after it dropped them
            return False
        has_codes = kept.columns.codes.shape[1] > 0
        if has_codes and size >= max(2 * kept.built_size, MIN_SKETCHED_KEYS):
            return False  # their centre, and the sketches' axes, are fitted again
        if end > kept.rows or size < _MIN_VALID_SHARE * end:
            return False
        # A stock search that is under way multiplies the spare rows too, and takes them as finite.
        if not self.layout.write(kept.columns, kept.used, batches, only_finite=True):
            return False
        kept.ids.write(kept.used, batches)
        kept.valid[kept.used : end] = True
        columns = self.layout.with_valid_rows(kept.columns, end, kept.valid)
        self._commit(kept._replace(columns=columns, history=history, size=size, used=end))
        return True

    def _rebuild(self, batches: list[KeyBatch], spare: int, history: History) -> None:
        if self._keeps_shapes:
            rows = self.snapshot().rows
        else:
            rows = table.rows_for(min(key_count(batches) + spare, MAX_KEYS))
            self._drop_codes()
        self._commit(self._built(batches, rows, history))

    def _drop_codes(self) -> None:
        """Two whole tables would take more than 2.5 times the keys' memory. Searches get slower."""
        now = self.snapshot()
        if now.columns.codes.shape.num_elements() > key_batch.PIECE_COORDINATES:
            no_codes = buffers.zeros([0, 0], tf.uint8, self.layout.device)
            no_sketches = buffers.zeros([0], tf.uint8, self.layout.device)
            columns = now.columns._replace(codes=no_codes, sketches=no_sketches)
            self._commit(now._replace(columns=columns))

    def _built(self, batches: list[KeyBatch], rows: int, history: History) -> Snapshot:
        columns = self.layout.table(batches, rows, history.attribute_count)
        ids = IdLookup(rows)
        size = ids.write(0, batches)
        valid = np.arange(rows) < size
        columns = self.layout.with_codes(columns, self._fixed_axes())
        return Snapshot(columns, history, size, size, valid, ids, built_size=size)

    def _fixed_axes(self) -> int | None:
        """The number of axes that the sketches have room for, where their shapes must stay."""
        if self._capacity is not None:
            if self._capacity >= MIN_SKETCHED_KEYS:
                return self.layout.max_sketch_width()
            return 0
        if self._is_read_by_xla:
            return int(self.snapshot().columns.axes.shape[1])
        return None

    def _commit(self, new: Snapshot) -> None:
        old = self.snapshot()
        new = new._replace(version=old.version + 2)
        # `valid` is the last column. Until it is assigned, XLA sees no appended row, and no key of
        # an index that was empty. Only a table in place of another must come in a single step.
        changed = [i for i, column in enumerate(new.columns) if column is not old.columns[i]]
        variables = [self.variables[i] for i in changed]
        values = [new.columns[i] for i in changed]
        compiled = (
            self._is_read_by_xla and old.size > 0 and new.columns.keys is not old.columns.keys
        )
        with self._committing:
            self._pending = new
            versioned.assign_together(self.version, new.version, variables, values, compiled)
            self._settle()

    def _settle(self) -> None:
        """Makes the pending snapshot the current one, if the variables have taken it."""
        pending = self._pending
        if pending is None or int(_read(self.version)) != pending.version:
            return
        if self._is_read_by_xla:
            # A compiled commit has copied the columns, and appending must reach the copies.
            pending = pending._replace(columns=Columns(*map(_read, self.variables)))
        self._current = pending
        self._pending = None


def _read(variable: tf.Variable) -> tf.Tensor:
    """Without a copy. `variable.value()` does the same in several times as long."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _require_attributes(function: str, history: History, count: int) -> None:
    if history.attribute_count not in (None, count):
        raise ValueError(
            f"{function}: each key of this index has {history.attribute_count} attributes, but "
            f"these have {count}"
        )


def _default_ids(function: str, history: History, count: int) -> np.ndarray:
    if history.next_id + count > _MAX_ID:
        raise ValueError(
            f"{function}: ids is None, but the default ids would go on from {history.next_id}, "
            "and pass the largest int64"
        )
    return history.next_id + np.arange(count)
