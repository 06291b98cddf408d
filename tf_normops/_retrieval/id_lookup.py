"""Finds the rows that have some ids, without reading the ids of all rows."""

from collections.abc import Iterable

import numpy as np

from tf_normops._ops.nearest_neighbors import Columns

# Rows that were added after the sorting are scanned, until they are more than this share of all.
_MOST_UNSORTED_SHARE = 1 / 16


class IdLookup:
    """The ids of one table, on the host. A row that is in use must not be written again."""

    def __init__(self, rows: int) -> None:
        self.column = np.zeros(rows, np.int64)
        self._order = np.zeros(0, np.intp)  # of the column's first rows, by their ids

    def write(self, first: int, parts: Iterable[Columns]) -> int:
        """Fills the rows from `first` on, and returns where they end."""
        for part in parts:
            ids = part.ids if part.valid is None else part.ids[part.valid]
            self.column[first : first + len(ids)] = ids
            first += len(ids)
        return first

    def rows(self, ids: np.ndarray, used: int) -> np.ndarray:
        """Among the first `used`. Each row comes once, in no particular order."""
        column = self.column[:used]
        if used - len(self._order) > _MOST_UNSORTED_SHARE * used:
            self._order = np.argsort(column, kind="stable")
        order, ids = self._order, np.unique(ids)
        ordered, later = np.split(column, [len(order)])
        begins = np.searchsorted(ordered, ids, "left", order)
        counts = np.searchsorted(ordered, ids, "right", order) - begins
        # The places of each id run from its begin, and those of all ids are listed end to end.
        places = np.repeat(begins - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        later_rows = len(order) + np.flatnonzero(np.isin(later, ids, kind="sort"))
        return np.concatenate([order[places], later_rows])
