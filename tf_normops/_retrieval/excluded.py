"""The `exclude` of retrieval_scores."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments


class Excluded:
    """The keys that count for nothing: some for all queries, and others for each."""

    def __init__(
        self, function: str, exclude: Any, queries: tf.Tensor, keys: int, own: bool
    ) -> None:
        count = len(queries)
        values, spans = (
            (tf.zeros([1, 0], tf.int64), None)
            if exclude is None
            else arguments.exclusions(function, exclude, queries)
        )
        lengths = np.diff(spans, axis=1).ravel() if spans is not None else values.shape[1]
        is_shared, values = spans is None and len(values) == 1, values.numpy().ravel()
        if values.max(initial=-1) >= keys:
            raise ValueError(
                f"{function}: exclude must hold indices below the number of keys, but holds "
                f"{values.max()}"
            )
        self._shared = np.unique(values[values >= 0]) if is_shared else np.zeros(0, np.int64)
        rows = np.zeros(0, np.int64) if is_shared else np.repeat(np.arange(count), lengths)
        columns = rows if is_shared else values
        if own:
            rows, columns = (np.concatenate([part, np.arange(count)]) for part in (rows, columns))
        counts = (columns >= 0) & ~np.isin(columns, self._shared)
        # Each pair once, in the order of the queries.
        self._rows, self._columns = np.divmod(
            np.unique(rows[counts] * keys + columns[counts]), max(keys, 1)
        )
        self._by_query = tf.RaggedTensor.from_value_rowids(self._columns, self._rows, count)

    def relevant(self, query_labels: np.ndarray, key_labels: np.ndarray) -> Any:
        """Each query's R. The labels are numbers from 0."""
        sizes = np.bincount(
            np.delete(key_labels, self._shared), minlength=query_labels.max(initial=0) + 1
        )
        is_right = query_labels[self._rows] == key_labels[self._columns]
        return sizes[query_labels] - np.bincount(self._rows[is_right], minlength=len(query_labels))

    def of(self, rows: np.ndarray) -> Any:
        """As `exclude` for these queries."""
        if not len(self._rows):
            return self._shared if len(self._shared) else None
        own = tf.gather(self._by_query, rows)
        return (
            tf.concat([own, np.tile(self._shared, (len(rows), 1))], 1) if len(self._shared) else own
        )
