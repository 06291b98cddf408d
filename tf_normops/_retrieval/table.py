"""The columns of an index, and how keys get into them.

A *table* is a whole set of `Columns` on one device, with spare rows at its end.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_normops._ops.neighbors.columns import FORMS, Columns
from tf_normops._ops.neighbors.search import encode_keys
from tf_normops._retrieval import buffers, sketches
from tf_normops._retrieval.key_batch import KeyBatch, key_count, piece_slices
from tf_normops._retrieval.principal_axes import fitted_axes
from tf_normops._runtime.eager import array_view
from tf_normops._stock.search import RUN_LENGTH
from tf_normops._stock.similarity import key_squares, min_safe_square
from tf_normops._tensors import ceil_div

_KEYS_FOR_THE_CENTRE = 256
# A key that is so many times as far from their median as the typical one is left out of it.
_OUTLIER_SPREADS = 8


def _squares(keys: tf.Tensor) -> tf.Tensor:
    """The cosine's squares, which serve every metric, so that a checkpoint fits any."""
    # Those take several times as many ops as the plain ones, and differ only for a tiny key.
    if buffers.is_host(keys.device):
        plain = key_squares(keys, "euclidean")
        if not (array_view(plain) < min_safe_square(plain)).any():
            return plain
    return key_squares(keys, "cosine")


def _mean_without_outliers(keys: np.ndarray) -> np.ndarray:
    """One key far from the others would carry the mean off, and make all their codes coarse."""
    if not len(keys):
        return np.zeros(keys.shape[1])
    keys = np.nan_to_num(keys.astype(np.float64), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        spreads = np.abs(keys - np.quantile(keys, 0.5, 0, method="lower")).sum(1)
        limit = _OUTLIER_SPREADS * np.quantile(spreads, 0.5, method="lower")
    usual = keys[spreads <= limit]
    return np.asarray((usual / len(usual)).sum(0))


def rows_for(keys: int) -> int:
    """The rows of a table: one or more whole runs, or the stock search would pad a copy."""
    return int(ceil_div(max(keys, 1), RUN_LENGTH) * RUN_LENGTH)


@dataclass(frozen=True)
class Layout:
    """What all the tables of one index have in common."""

    length: int
    dtype: tf.DType
    metric: str
    device: str

    def table(self, batches: list[KeyBatch], rows: int, attribute_count: int | None) -> Columns:
        """A new table of these keys, which shares nothing with any other. It has no codes yet."""
        size = key_count(batches)
        sizes = {"rows": rows, "length": self.length, "attributes": attribute_count or 0}
        table = Columns(
            *(
                buffers.zeros(
                    [sizes.get(axis, 0) for axis in form.axes],
                    form.dtype_beside(self.dtype),
                    self.device,
                )
                for form in FORMS.values()
            )
        )
        self.write(table, 0, batches)
        return self.with_valid_rows(table, size, np.arange(rows) < size)

    def with_valid_rows(self, table: Columns, used: int, valid: np.ndarray) -> Columns:
        return table._replace(
            used=buffers.copy_of(np.array(used, np.int64), self.device),
            valid=buffers.copy_of(valid, self.device),
        )

    def write(
        self, table: Columns, first: int, batches: Iterable[KeyBatch], only_finite: bool = False
    ) -> bool:
        """Fills the rows from `first` on, and leaves it to the caller to mark them as valid.

        With `only_finite`, it stops before a key whose square is not, and returns False.
        """
        for piece in itertools.chain.from_iterable(map(KeyBatch.pieces, batches)):
            with tf.device(self.device):
                keys = tf.cast(piece.keys, self.dtype)
                squares = _squares(keys)
            if only_finite and not np.isfinite(array_view(squares)).all():
                return False
            buffers.write_rows(table.keys, first, keys)
            buffers.write_rows(table.squares, first, squares)
            buffers.write_rows(table.ids, first, piece.ids)
            buffers.write_rows(table.attributes, first, piece.attributes)
            if table.codes.shape.num_elements():
                buffers.write_rows(table.codes, first, encode_keys(keys, table.centre, self.metric))
                sketches.write(table, first, keys, self.metric)
            first += len(piece.ids)
        return True

    def max_sketch_width(self) -> int:
        if buffers.is_host(self.device):
            return sketches.max_width(self.length, self.dtype)
        return 0

    def with_codes(self, table: Columns, fixed_axes: int | None = None) -> Columns:
        """For a new table. Only the CPU's kernel reads codes, so a GPU's table gets none.

        It gets sketches too where they pay. `fixed_axes` is the room that they must take.
        """
        if not buffers.is_host(self.device):
            return table
        size = int(table.used)
        sample = buffers.take_rows(table.keys, slice(0, size, size // _KEYS_FOR_THE_CENTRE + 1))
        centre = buffers.zeros([self.length], table.centre.dtype, self.device)
        buffers.write_rows(centre, 0, _mean_without_outliers(sample))

        no_keys = buffers.take_rows(table.keys, slice(0))
        width = encode_keys(no_keys, centre, self.metric).shape[1]
        codes = buffers.zeros([len(table.keys), width], tf.uint8, self.device)
        for rows in piece_slices(size, self.length):
            keys = buffers.take_rows(table.keys, rows)
            buffers.write_rows(codes, rows.start, encode_keys(keys, centre, self.metric))
        table = table._replace(codes=codes, centre=centre)

        max_axes = self.max_sketch_width() if fixed_axes is None else fixed_axes
        axes = fitted_axes(table, self.metric, max_axes)
        table = sketches.with_room(table, axes, fixed_axes, self.metric)
        for rows in piece_slices(size, self.length):
            sketches.write(table, rows.start, buffers.take_rows(table.keys, rows), self.metric)
        return table
