"""Finds the rows that have some ids, without reading the ids of all rows."""

from collections.abc import Iterable

import numpy as np

from tf_normops._retrieval.key_batch import KeyBatch

# Rows that were added after the sorting are scanned, until they are more than this share of all.
_MAX_UNSORTED_SHARE = 1 / 16


class IdLookup:
    """The ids of one table, on the host. A row that is in use must not be written again."""

    def __init__(self, rows: int) -> None:
        self.column = np.zeros(rows, np.int64)
        self._order = np.zeros(0, np.intp)  # of the column's first rows, by their ids

    def write(self, first: int, batches: Iterable[KeyBatch]) -> int:
        """Fills the rows from `first` on, and returns where they end."""
        for batch in batches:
            ids = batch.ids if batch.valid is None else batch.ids[batch.valid]
            self.column[first : first + len(ids)] = ids
            first += len(ids)
        return first

    def rows(self, ids: np.ndarray, used: int) -> np.ndarray:
        """Among the first `used`. Each row comes once, in no particular order."""
        order = self._order  # which another thread may have made for more rows, or be replacing
        if used - len(order) > _MAX_UNSORTED_SHARE * used:
            order = self._order = np.argsort(self.column[:used], kind="stable")
        ids = np.unique(ids)
        ordered = self.column[: len(order)]
        later = self.column[len(order) : used]
        begins = np.searchsorted(ordered, ids, "left", order)
        counts = np.searchsorted(ordered, ids, "right", order) - begins
        # The places of each id run from its begin, and those of all ids are listed end to end.
        places = np.repeat(begins - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        later_rows = len(order) + np.flatnonzero(np.isin(later, ids, kind="sort"))
        rows: np.ndarray = np.concatenate([order[places], later_rows])
        return rows[rows < used]
