"""An index in TensorFlow's own files: checkpoints, SavedModels, and the exports made from those.

Each gets a new table of one snapshot's keys, so it is whole and holds nothing of a removed key. Its
entries are "table_" followed by "version", by each of `Columns`, by "ever_added" and by "next_id".
A checkpoint has every entry of a SavedModel, and so can be read into a loaded one.

Versions 0.2.0 and 0.3.0 wrote the live columns, each as "_" and its name, and "_count". The first
has the number of keys there. The second has the rows in use, the keys, the keys ever added and the
number of attributes, and leaves out "_valid" and "_attributes" where they say nothing.
"""

import dataclasses
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from tf_normops._ops.neighbors.columns import Columns
from tf_normops._retrieval.key_batch import KeyBatch
from tf_normops._retrieval.key_store import History, KeyStore
from tf_normops._retrieval.table import rows_for
from tf_normops._runtime.eager import array_view
from tf_normops._runtime.trackables import Entries, SavedByOwner
from tf_normops._tensors import HOST

_PREFIX = "table_"
_OLD_PREFIX = "_"
COUNT = "_count"
# It is empty, and is stored as "_count". A loaded SavedModel then refuses a checkpoint of the other
# format by its shape, and would otherwise take nothing from it without a word.
_FORMAT_MARK = "index_of_tf_normops_0.4_or_later"


def saved_values(store: KeyStore, names: Collection[str]) -> Entries:
    snapshot = store.snapshot()
    history = snapshot.history
    layout = dataclasses.replace(store.layout, device=HOST)
    table = layout.table([snapshot.contents()], rows_for(snapshot.size), history.attribute_count)
    if "codes" in names:
        table = layout.with_codes(table)
    with tf.device(HOST):
        return table._asdict() | {
            "version": tf.zeros([], tf.int64),
            "ever_added": tf.constant(history.ever_added, tf.int64),
            "next_id": tf.constant(history.next_id, tf.int64),
            "no_codes": tf.zeros([0, 0], tf.uint8),
            _FORMAT_MARK: tf.zeros([0], tf.int64),
        }


class SavedEntries:
    """The variables that stand for a store's entries."""

    def __init__(self, store: KeyStore) -> None:
        def stand_in(name: str, shape: list[int], dtype: tf.DType = tf.int64) -> tf.Variable:
            with tf.device(HOST):
                return SavedByOwner(store.saved, name, tf.zeros(shape, dtype), shape)

        variables = {"version": store.version, **store.variables._asdict()}
        variables |= {name: stand_in(name, []) for name in ("ever_added", "next_id")}
        self.of_saved_model = {_PREFIX + name: variable for name, variable in variables.items()}
        self.of_saved_model[COUNT] = stand_in(_FORMAT_MARK, [0])
        store.saved.sign_of_the_owner = _FORMAT_MARK
        # Codes fit only one metric, and an index makes its own on loading.
        no_codes = stand_in("no_codes", [0, 0], tf.uint8)
        self.of_checkpoint = self.of_saved_model | {_PREFIX + "codes": no_codes}


def _column_of(entry: str) -> str | None:
    for prefix in (_PREFIX, _OLD_PREFIX):
        if entry.startswith(prefix):
            return entry.removeprefix(prefix)
    return None


def is_entry(name: str) -> bool:
    """Whether a checkpoint of any version may have it."""
    return _column_of(name) in (*Columns._fields, "count", "version", "ever_added", "next_id")


def read(entries: Entries) -> tuple[KeyBatch, History]:
    arrays = {_column_of(name): array_view(value) for name, value in entries.items()}
    ids = arrays["ids"]
    count = arrays["count"].ravel()
    if count.size:
        used = count[0]
        ever_added = count[2 if count.size > 1 else 0]
    else:
        used = arrays["used"]
        ever_added = arrays["ever_added"]
    batch = KeyBatch(
        keys=arrays["keys"],
        ids=ids,
        attributes=arrays.get("attributes", np.zeros((len(ids), 0), np.int64)),
        valid=(np.arange(len(ids)) < used) & arrays.get("valid", True),
    )
    next_id = arrays.get("next_id", 0)
    return batch, History.of_file(ids[:used], batch.attributes, int(ever_added), int(next_id))
