"""The `exclude` of retrieval_scores."""

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._types import IdLists


def _listed(
    function: str, exclude: IdLists | None, queries: tf.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys that all queries exclude; and the query and the key of each other exclusion."""
    nothing = np.zeros(0, np.int64)
    if exclude is None:
        return nothing, nothing, nothing
    values, spans = arguments.exclusions(arguments.Checks(function), exclude, queries)
    if spans is None and len(values) == 1:
        return values.numpy().ravel(), nothing, nothing
    lengths = values.shape[1] if spans is None else np.diff(spans, axis=1).ravel()
    return nothing, np.repeat(np.arange(len(queries)), lengths), values.numpy().ravel()


class Excluded:
    """The keys that count for nothing: some for all queries, and others for each.

    Attributes:
        kept: The indices of the keys that are not excluded for all queries. Only those are
            searched, and so the methods number the keys by their places in this.
    """

    def __init__(
        self, function: str, exclude: IdLists | None, queries: tf.Tensor, keys: int, own: bool
    ) -> None:
        count = len(queries)
        shared, rows, columns = _listed(function, exclude, queries)
        largest = max(shared.max(initial=-1), columns.max(initial=-1))
        if largest >= keys:
            raise ValueError(
                f"{function}: exclude must hold indices below the number of keys, but holds "
                f"{largest}"
            )
        self.kept = np.setdiff1d(np.arange(keys), shared)
        if own:
            rows = np.concatenate([rows, np.arange(count)])
            columns = np.concatenate([columns, np.arange(count)])
        counts = np.isin(columns, self.kept)
        places = np.searchsorted(self.kept, columns[counts])
        # Each pair once, in the order of the queries.
        self._rows, self._columns = np.divmod(np.unique(rows[counts] * keys + places), max(keys, 1))
        self._by_query = tf.RaggedTensor.from_value_rowids(self._columns, self._rows, count)

    def relevant(self, query_labels: np.ndarray, key_labels: np.ndarray) -> np.ndarray:
        """Each query's R. The labels are numbers from 0."""
        sizes = np.bincount(key_labels, minlength=query_labels.max(initial=0) + 1)
        is_right = query_labels[self._rows] == key_labels[self._columns]
        excluded = np.bincount(self._rows[is_right], minlength=len(query_labels))
        return np.asarray(sizes[query_labels] - excluded)

    def of(self, rows: np.ndarray) -> tf.RaggedTensor | None:
        """As `exclude` for these queries."""
        if len(self._rows):
            return tf.gather(self._by_query, rows)
        return None
