"""An index in a Keras file.

The entries are "ids", "attributes", "ever_added", "next_id", and the keys in pieces: "keys",
"keys_1", and so on. Keras copies each entry as it writes it, which is why the keys are not one.
Version 0.3.0 had no "next_id", and 0.2.0 had only "ids" and "keys".
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_normops._retrieval import buffers
from tf_normops._retrieval.key_batch import KeyBatch
from tf_normops._retrieval.key_store import History, Snapshot


def _key_entries() -> Iterator[str]:
    return itertools.chain(["keys"], (f"keys_{i}" for i in itertools.count(1)))


def write(file: Any, snapshot: Snapshot) -> None:
    contents = snapshot.contents()
    # No list of all rows is kept, since it would add to the peak while the keys are written.
    file["ids"] = contents.ids[snapshot.valid]
    file["attributes"] = np.asarray(
        buffers.take_rows(contents.attributes, np.flatnonzero(snapshot.valid))
    )
    file["ever_added"] = np.array(snapshot.history.ever_added, np.int64)
    file["next_id"] = np.array(snapshot.history.next_id, np.int64)
    if not snapshot.size:
        file["keys"] = np.zeros((0, contents.keys.shape[1]), np.float32)
    for name, piece in zip(_key_entries(), contents.pieces(), strict=False):
        file[name] = np.asarray(piece.keys)


@dataclass(frozen=True)
class _Entry:
    """It is looked up only when it is read, since a sharded file keeps one shard open at a time."""

    file: Any
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Any:
        return self.file[self.name][rows]


def read(function: str, file: Any) -> tuple[list[KeyBatch], History]:
    names = set(file.keys())
    if missing := {"keys", "ids"} - names:
        raise ValueError(
            f"{function}: the file has no {' and no '.join(sorted(missing))} for this index"
        )

    def array(name: str, default: Any = None) -> Any:
        if name in names:
            return np.asarray(file[name][...])
        return default

    key_names = itertools.takewhile(names.__contains__, _key_entries())
    keys = [_Entry(file, name, file[name].shape) for name in key_names]
    ids = array("ids")
    attributes = array("attributes", np.zeros((ids.size, 0), np.int64))
    _require_whole(function, [entry.shape for entry in keys], ids, attributes)

    batches = []
    first = 0
    for entry in keys:
        rows = slice(first, first + entry.shape[0])
        batches.append(KeyBatch(keys=entry, ids=ids[rows], attributes=attributes[rows]))
        first = rows.stop
    counters = int(array("ever_added", 0)), int(array("next_id", 0))
    return batches, History.of_file(ids, attributes, *counters)


def _require_whole(
    function: str, shapes: list[tuple[int, ...]], ids: np.ndarray, attributes: np.ndarray
) -> None:
    is_whole = all(len(shape) == 2 and shape[1:] == shapes[0][1:] for shape in shapes) and (
        ids.shape == (sum(shape[0] for shape in shapes),) == attributes.shape[:-1]
    )
    if not is_whole or any(c.dtype.kind != "i" or (c < 0).any() for c in (ids, attributes)):
        raise ValueError(
            f"{function}: the file is damaged. It has keys of shapes {shapes}, {ids.dtype} ids of "
            f"shape {ids.shape} and attributes of shape {attributes.shape}, but needs an id and a "
            "row of attributes for each key, all integers from 0"
        )
