"""The keys of an index, in variables that can grow."""

import numpy as np
import tensorflow as tf

from tf_normops._ops.nearest_neighbors import Keys, encode_keys
from tf_normops._stock.search import RUN_LENGTH
from tf_normops._stock.similarity import key_squares
from tf_normops._tensors import COMPUTE_DTYPES, Tensors, ceil_div


class KeyStore:
    """A table with a row for each key, whose columns are variables.

    The columns are the keys, their ids, and what the searches need of them beforehand. Rows beyond
    the first `count` are spare. There is always one row, so that a search has something to gather.
    """

    def __init__(self, length: int, dtype: tf.DType, metric: str) -> None:
        self.length, self._dtype, self._metric = length, dtype, metric
        self.count = tf.Variable(tf.zeros([], tf.int64), False, name="count")
        self.centre = tf.Variable(tf.zeros([length], COMPUTE_DTYPES[dtype]), False, name="centre")
        names = "keys", "ids", "codes", "squares"
        self._columns = [
            tf.Variable(rows, False, name=name, shape=[None, *rows.shape[1:]])
            for name, rows in zip(names, self._rows(*self._one_spare_row()), strict=True)
        ]
        self.keys, self.ids, self.codes, self.squares = self._columns

    def variables(self) -> dict[str, tf.Variable]:
        """By the names that they have in a checkpoint."""
        names = "count", "centre", "keys", "ids", "codes", "squares"
        return {f"_{name}": getattr(self, name) for name in names}

    def for_search(self) -> Keys:
        return Keys(self.keys, self.count, self.ids, self.codes, self.centre, self.squares)

    @property
    def size(self) -> int:
        return int(self.count.numpy())

    def contents(self) -> Tensors:
        """The keys and their ids."""
        return [column.value()[: self.size] for column in (self.keys, self.ids)]

    def append(self, keys: tf.Tensor, ids: tf.Tensor) -> None:
        count, total = self.size, self.size + len(keys)
        if total == count:
            return
        if count == 0 or total > len(self.ids.value()):
            # Growing by a share keeps the copying, and the encoding, in proportion to the total.
            old_keys, old_ids = self.contents()
            keys, ids = tf.concat([old_keys, keys], 0), tf.concat([old_ids, ids], 0)
            self._replace(keys, ids, spare=total // 2 if count else 0)
        else:
            # A scatter would make TensorFlow copy the whole variable at every read from then on.
            places = tf.range(count, total)
            for column, rows in zip(self._columns, self._rows(keys, ids), strict=True):
                column.assign(tf.raw_ops.InplaceUpdate(x=column.value(), i=places, v=rows))
        self.count.assign(total)

    def clear(self) -> None:
        self.count.assign(0)
        self._replace(*self._one_spare_row())

    def trim(self) -> None:
        """Keeps as few spare rows as there can be."""
        capacity = _whole_runs(max(self.size, 1))
        for column in self._columns:
            column.assign(column.value()[:capacity])

    def _one_spare_row(self) -> Tensors:
        return tf.zeros([1, self.length], self._dtype), tf.zeros([1], tf.int64)

    def _rows(self, keys: tf.Tensor, ids: tf.Tensor) -> Tensors:
        """What the columns hold for these keys."""
        codes = encode_keys(keys, self.centre, self._metric)
        return [keys, ids, codes, key_squares(keys, self._metric)]

    def _replace(self, keys: tf.Tensor, ids: tf.Tensor, spare: int = 0) -> None:
        sample = keys[:: len(keys) // 256 + 1].numpy().astype(np.float64)
        mean = np.nan_to_num(sample, posinf=0, neginf=0).mean(0)
        self.centre.assign(tf.constant(mean, self.centre.dtype))
        spare = _whole_runs(len(keys) + spare) - len(keys)
        for column, rows in zip(self._columns, self._rows(keys, ids), strict=True):
            column.assign(tf.concat([rows, tf.zeros([spare, *rows.shape[1:]], rows.dtype)], 0))


def _whole_runs(rows: int) -> int:
    """With any other number of rows, the stock search would pad a copy of the keys."""
    return int(ceil_div(rows, RUN_LENGTH) * RUN_LENGTH)
