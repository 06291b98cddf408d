"""The keys of an index, in variables that can change.

A row, once it is in use, is never written again. New keys go into spare rows, and a key is removed
by a new copy of the small mask `valid`. So a change first prepares all that it needs where no
search looks, and then takes effect in one step. When there are too few spare rows, or too many
removed ones, it prepares a whole new table.
"""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_normops._ops.nearest_neighbors import Keys, encode_keys
from tf_normops._retrieval import buffers
from tf_normops._retrieval.id_lookup import IdLookup
from tf_normops._runtime.private_api import RestoredByOwner, array_view
from tf_normops._stock.search import RUN_LENGTH
from tf_normops._stock.similarity import key_squares
from tf_normops._tensors import COMPUTE_DTYPES, ceil_div

# Keys are moved in pieces of about so many coordinates, so that no step needs a copy of them all.
_PIECE_COORDINATES = 2**20
# With fewer valid rows than this, the table is made anew without the others.
_LEAST_VALID_SHARE = 0.75
# The stock search pays for spare rows too, so an index that has not had to grow gets few.
_KEYS_FOR_A_SPARE_ROW = 64
_MOST_ROWS = 2**31 - 2 * RUN_LENGTH


class Rows(NamedTuple):
    """Keys on their way into a store, or out of one."""

    keys: Iterable[tf.Tensor | np.ndarray]  # in pieces, which are made as they are needed
    ids: np.ndarray
    attributes: np.ndarray  # (rows, A)


NO_ROWS = Rows((), np.zeros(0, np.int64), np.zeros((0, 0), np.int64))


class Table(NamedTuple):
    """Tensors, or the variables that hold them. A checkpoint has these names, after a `_`."""

    count: Any  # the rows in use; the valid ones among those; the keys ever added; and A
    keys: Any
    ids: Any
    attributes: Any
    valid: Any
    # The searches' own, which are made from the keys and never read from a checkpoint.
    centre: Any
    codes: Any  # they may have no rows, which only makes the search slower
    squares: Any


def pieces(count: int, length: int) -> Iterator[slice]:
    step = max(_PIECE_COORDINATES // max(length, 1), 1)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


class KeyStore:
    """There is always one row at least, so that a search has something to gather."""

    def __init__(self, length: int, dtype: tf.DType, metric: str) -> None:
        self.length, self._dtype, self._metric = length, dtype, metric
        # Whoever changes the store holds the first throughout. The second is held only briefly.
        self.changing, self._switching = threading.RLock(), threading.Lock()
        # The restoration under way, and what it has brought; None once that has been used.
        self._restored: tuple[int, dict[str, tf.Tensor] | None] = -1, None
        self._lookup = IdLookup()
        default = tf.zeros([1]).device
        # Only a CPU's kernel reads the codes.
        self._devices = Table(*[default] * 8)._replace(centre="CPU", codes="CPU")
        table = self._built(NO_ROWS, 0, 0)
        self.variables = Table(*map(self._variable, Table._fields, table, self._devices))

    def _variable(self, name: str, value: tf.Tensor, device: str) -> tf.Variable:
        shape = value.shape if name in ("count", "centre") else [None, *value.shape[1:]]
        shape = [None, None] if name == "attributes" else shape
        with tf.device(device):
            return RestoredByOwner(
                value, functools.partial(self._restore, name), name=name, shape=shape
            )

    def _table(self) -> Table:
        with self._switching:
            return Table(*map(buffers.read, self.variables))

    def _switch(self, **values: tf.Tensor) -> None:
        variables = [getattr(self.variables, name) for name in values]
        if "ids" in values:
            self._lookup = IdLookup()
        with self._switching:
            buffers.assign_together(variables, list(values.values()))

    def for_search(self) -> Keys:
        """Eagerly, that of this moment, which no later change touches."""
        table = self._table() if tf.executing_eagerly() else self.variables
        count = tf.convert_to_tensor(table.count)[0]
        return Keys(
            table.keys,
            count,
            table.ids,
            table.codes,
            table.centre,
            table.squares,
            table.valid,
            table.attributes,
        )

    def _count(self) -> list[int]:
        return list(array_view(buffers.read(self.variables.count)).tolist())

    @property
    def size(self) -> int:
        return self._count()[1]

    @property
    def ever_added(self) -> int:
        return self._count()[2]

    @property
    def attribute_count(self) -> int | None:
        """None until the first change has fixed it."""
        _, _, ever_added, count = self._count()
        return int(count) if count or ever_added else None

    def contents(self) -> tuple[Rows, int]:
        """Of this moment, and the number of keys that had ever been added by then."""
        table = self._table()
        return self._valid_rows(table, array_view(table.valid)), int(array_view(table.count)[2])

    def change(self, added: Rows | None, removed_ids: np.ndarray | None) -> int:
        """Removes the keys of some ids, and then adds others. Returns how many it has removed."""
        with self.changing:
            table = self._table()
            used, size, ever_added, attribute_count = array_view(table.count).tolist()
            valid = buffers.copy_of(array_view(table.valid))
            removed = self._rows_of(removed_ids, table, used)
            valid[removed] = False
            count = 0 if added is None else len(added.ids)
            is_first = added is not None and ever_added == 0  # which fixes the centre and A
            end, size, ever_added = used + count, size - len(removed) + count, ever_added + count

            fits = end <= len(valid) == len(table.codes) and size >= _LEAST_VALID_SHARE * end
            # A key that is not finite slows the stock search even after it has been removed.
            if fits and not is_first and np.isfinite(array_view(table.squares)[removed]).all():
                if added is not None:
                    self._fill_spare_rows(table, used, added)
                valid[used:end] = True
                counts = np.array([end, size, ever_added, attribute_count], np.int64)
                self._switch(
                    count=buffers.as_tensor(buffers.copy_of(counts), self._devices.count),
                    valid=buffers.as_tensor(valid, self._devices.valid),
                )
                return len(removed)

            rows = added if added and is_first else _joined(self._valid_rows(table, valid), added)
            if table.codes.shape.num_elements() > _PIECE_COORDINATES:
                # Two whole tables would take more than 2.5 times the keys' memory.
                self._switch(codes=tf.zeros([0, table.codes.shape[1]], tf.uint8))
            del table
            # Growing by a share keeps the copying in proportion to the total.
            spare = size // 2 if added and not is_first else size // _KEYS_FOR_A_SPARE_ROW
            self._switch(**self._built(rows, spare, ever_added)._asdict())
            return len(removed)

    def replace(self, rows: Rows = NO_ROWS, ever_added: int = 0) -> None:
        with self.changing:
            table = self._built(rows, len(rows.ids) // _KEYS_FOR_A_SPARE_ROW, ever_added)
            self._switch(**table._asdict())

    def trim(self) -> None:
        """Keeps no removed rows, and as few spare ones as there can be."""
        with self.changing:
            table = self._table()
            used, size, ever_added, _ = array_view(table.count).tolist()
            if size < used:
                table = self._built(self.contents()[0], 0, ever_added)
            columns = "keys", "ids", "attributes", "valid", "codes", "squares"
            trimmed = {name: getattr(table, name)[: _capacity(size)] for name in columns}
            self._switch(**table._asdict() | trimmed)

    def _rows_of(self, ids: np.ndarray | None, table: Table, used: int) -> np.ndarray:
        """The valid rows that have one of these ids."""
        if ids is None:
            return np.zeros(0, np.int64)
        rows = self._lookup.rows(array_view(table.ids)[:used], ids)
        return np.compress(array_view(table.valid)[rows], rows)

    def _valid_rows(self, table: Table, valid: np.ndarray) -> Rows:
        # NumPy gathers them, since glibc often fails to reuse TensorFlow's aligned blocks. Saving
        # would then leave a whole copy of the keys behind in the heap.
        rows, keys = np.flatnonzero(valid), array_view(table.keys)
        in_pieces = (keys[rows[piece]] for piece in pieces(len(rows), self.length))
        return Rows(in_pieces, array_view(table.ids)[rows], array_view(table.attributes)[rows])

    def _fill_spare_rows(self, table: Table, first: int, rows: Rows) -> None:
        buffers.write_rows(table.ids, first, rows.ids)
        buffers.write_rows(table.attributes, first, rows.attributes)
        for keys in rows.keys:
            # The squares come first, so that even after a failure they show a key that is NaN.
            buffers.write_rows(table.squares, first, key_squares(keys, self._metric))
            buffers.write_rows(table.keys, first, keys)
            buffers.write_rows(table.codes, first, encode_keys(keys, table.centre, self._metric))
            first += len(keys)

    def _built(self, rows: Rows, spare: int, ever_added: int) -> Table:
        """A new table, which shares nothing with the one in use."""
        size, wide = len(rows.ids), COMPUTE_DTYPES[self._dtype]
        if size > _MOST_ROWS:
            raise ValueError(f"NearestNeighbors: an index holds at most {_MOST_ROWS} keys")
        capacity = _capacity(min(size + spare, _MOST_ROWS))
        keys = buffers.zeros([capacity, self.length], self._dtype)
        squares = buffers.zeros([capacity], wide)
        first = 0
        for piece in map(tf.convert_to_tensor, rows.keys):
            keys[first : first + len(piece)] = array_view(piece)
            squares[first : first + len(piece)] = array_view(key_squares(piece, self._metric))
            first += len(piece)

        sample = keys[: max(size, 1) : size // 256 + 1].astype(np.float64)
        centre = buffers.zeros([self.length], wide)
        centre[:] = (np.nan_to_num(sample, posinf=0, neginf=0) / len(sample)).sum(0)
        codes = buffers.zeros(
            [capacity, encode_keys(keys[:0], centre, self._metric).shape[1]], tf.uint8
        )
        for piece in pieces(size, self.length):
            codes[piece] = array_view(encode_keys(keys[piece], centre, self._metric))

        ids, valid = buffers.zeros([capacity], tf.int64), buffers.zeros([capacity], tf.bool)
        attributes = buffers.zeros([capacity, rows.attributes.shape[1]], tf.int64)
        ids[:size], attributes[:size], valid[:size] = rows.ids, rows.attributes, True
        count = buffers.copy_of(np.array([size, size, ever_added, attributes.shape[1]], np.int64))
        arrays = count, keys, ids, attributes, valid, centre, codes, squares
        return Table(*map(buffers.as_tensor, arrays, self._devices))

    def needless_columns(self) -> set[str]:
        """Those that a checkpoint can do without just now."""
        return _needless_columns(self.variables.count.numpy())

    def _restore(self, name: str, value: tf.Tensor, restoration: int) -> None:
        """Takes a checkpoint's tensors one by one, and changes nothing until it has them all."""
        if self._restored[0] != restoration:
            self._restored = restoration, {}
        parts = self._restored[1]
        if parts is None or name in ("centre", "codes", "squares"):
            return
        parts[name] = value
        if "count" not in parts:
            return
        count = parts["count"].numpy()
        if count.ndim == 0:  # version 0.2.0 had only the number of keys here
            count = np.array([count, count, count, 0])
        if not parts.keys() >= {"keys", "ids", "valid", "attributes"} - _needless_columns(count):
            return
        self._restored = restoration, None
        if parts["keys"].shape[1:] != [self.length]:
            raise ValueError(
                f"NearestNeighbors: the checkpoint has keys of shape {parts['keys'].shape}, but "
                f"this index takes (rows, {self.length})"
            )
        rows = len(parts["ids"])
        parts.setdefault("valid", tf.range(rows, dtype=tf.int64) < count[0])
        parts.setdefault("attributes", tf.zeros([rows, 0], tf.int64))
        table = Table(**parts, centre=None, codes=None, squares=None)
        self.replace(self._valid_rows(table, array_view(table.valid)), int(count[2]))


def _needless_columns(count: np.ndarray) -> set[str]:
    used, size, _, attribute_count = count
    is_needed = {"valid": size < used, "attributes": attribute_count > 0}
    return {name for name, needed in is_needed.items() if not needed}


def _joined(first: Rows, second: Rows | None) -> Rows:
    if second is None:
        return first
    columns = (np.concatenate(pair) for pair in zip(first[1:], second[1:], strict=True))
    return Rows(itertools.chain(first.keys, second.keys), *columns)


def _capacity(rows: int) -> int:
    """With any other number of rows, the stock search would pad a copy of the keys."""
    return int(ceil_div(max(rows, 1), RUN_LENGTH) * RUN_LENGTH)
