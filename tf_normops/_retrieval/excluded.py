"""The `exclude` of retrieval_scores."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops import _arguments as arguments


class Excluded:
    """The keys that count for nothing: some for all queries, and others for each.

    Attributes:
        kept: The indices of the keys that are not excluded for all queries. Only those are
            searched, and so the methods number the keys by their places in this.
    """

    def __init__(
        self, function: str, exclude: Any, queries: tf.Tensor, keys: int, own: bool
    ) -> None:
        count = len(queries)
        values, spans = (
            (tf.zeros([1, 0], tf.int64), None)
            if exclude is None
            else arguments.exclusions(arguments.Checks(function), exclude, queries)
        )
        lengths = np.diff(spans, axis=1).ravel() if spans is not None else values.shape[1]
        is_shared, values = spans is None and len(values) == 1, values.numpy().ravel()
        if values.max(initial=-1) >= keys:
            raise ValueError(
                f"{function}: exclude must hold indices below the number of keys, but holds "
                f"{values.max()}"
            )
        self.kept = np.setdiff1d(np.arange(keys), values if is_shared else [])
        rows = np.zeros(0, np.int64) if is_shared else np.repeat(np.arange(count), lengths)
        columns = rows if is_shared else values
        if own:
            rows, columns = (np.concatenate([part, np.arange(count)]) for part in (rows, columns))
        counts = np.isin(columns, self.kept)
        places = np.searchsorted(self.kept, columns[counts])
        # Each pair once, in the order of the queries.
        self._rows, self._columns = np.divmod(np.unique(rows[counts] * keys + places), max(keys, 1))
        self._by_query = tf.RaggedTensor.from_value_rowids(self._columns, self._rows, count)

    def relevant(self, query_labels: np.ndarray, key_labels: np.ndarray) -> Any:
        """Each query's R. The labels are numbers from 0."""
        sizes = np.bincount(key_labels, minlength=query_labels.max(initial=0) + 1)
        is_right = query_labels[self._rows] == key_labels[self._columns]
        return sizes[query_labels] - np.bincount(self._rows[is_right], minlength=len(query_labels))

    def of(self, rows: np.ndarray) -> tf.RaggedTensor | None:
        """As `exclude` for these queries."""
        return tf.gather(self._by_query, rows) if len(self._rows) else None
