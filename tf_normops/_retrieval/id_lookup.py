"""Finds the rows that have some ids, without reading the ids of all rows."""

import numpy as np

# Rows that were added after the sorting are scanned, until they are more than this share of all.
_MOST_UNSORTED_SHARE = 1 / 16


class IdLookup:
    """For one column of ids, which may grow between calls but must not otherwise change."""

    def __init__(self) -> None:
        self._order = np.zeros(0, np.intp)  # of the column's first rows, by their ids

    def rows(self, column: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each row once, in no particular order."""
        if len(column) - len(self._order) > _MOST_UNSORTED_SHARE * len(column):
            self._order = np.argsort(column, kind="stable")
        order, ids = self._order, np.unique(ids)
        ordered, later = np.split(column, [len(order)])
        begins = np.searchsorted(ordered, ids, "left", order)
        counts = np.searchsorted(ordered, ids, "right", order) - begins
        # The places of each id run from its begin, and those of all ids are listed end to end.
        places = np.repeat(begins - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        later_rows = len(order) + np.flatnonzero(np.isin(later, ids, kind="sort"))
        return np.concatenate([order[places], later_rows])
