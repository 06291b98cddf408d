"""Keys on their way into a table, or out of one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tf_normops._retrieval import buffers
from tf_normops._types import Column

# Keys are moved in pieces of about so many coordinates, so that no step needs a copy of them all.
PIECE_COORDINATES = 2**20


def piece_slices(count: int, length: int) -> Iterator[slice]:
    step = max(PIECE_COORDINATES // max(length, 1), 1)
    for first in range(0, count, step):
        yield slice(first, min(first + step, count))


class KeyBatch(NamedTuple):
    """Each column is a tensor, an array, or an entry of a file."""

    keys: Column
    ids: Column
    attributes: Column
    valid: np.ndarray | None = None  # the rows that count, if not all do

    @property
    def size(self) -> int:
        if self.valid is None:
            return len(self.ids)
        return int(np.count_nonzero(self.valid))

    def rows(self, rows: slice | np.ndarray) -> "KeyBatch":
        return KeyBatch(*(buffers.take_rows(column, rows) for column in self[:3]))

    def pieces(self, chosen: np.ndarray | None = None) -> Iterator["KeyBatch"]:
        """The chosen rows, or else the valid ones, in batches that are made only when needed."""
        count = len(self.ids) if chosen is None else len(chosen)
        for places in piece_slices(count, self.keys.shape[1]):
            if chosen is not None:
                yield self.rows(chosen[places])
            elif self.valid is None or self.valid[places].all():
                yield self.rows(places)
            elif self.valid[places].any():
                yield self.rows(places.start + np.flatnonzero(self.valid[places]))


def key_count(batches: Iterable[KeyBatch]) -> int:
    return sum(batch.size for batch in batches)
