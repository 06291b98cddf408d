"""An index in a Keras file.

The entries are "ids", "attributes", "ever_added", and the keys in pieces: "keys", "keys_1", and so
on. Keras copies each entry as it writes it, which is why the keys are not one. Version 0.2.0 wrote
only "ids" and "keys".
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_normops._retrieval.key_store import Rows, pieces


def _key_entries() -> Iterator[str]:
    return itertools.chain(["keys"], (f"keys_{i}" for i in itertools.count(1)))


def write(file: Any, rows: Rows, ever_added: int, length: int) -> None:
    file["ids"], file["attributes"] = rows.ids, rows.attributes
    file["ever_added"] = np.array(ever_added, np.int64)
    keys = rows.keys if len(rows.ids) else [np.zeros((0, length), np.float32)]
    for name, piece in zip(_key_entries(), keys, strict=False):
        file[name] = piece


def read(function: str, file: Any, dtype: tf.DType) -> tuple[Rows, int, int]:
    """The rows, the number of keys ever added, and the keys' length."""
    names = set(file.keys())
    if missing := {"keys", "ids"} - names:
        raise ValueError(
            f"{function}: the file has no {' and no '.join(sorted(missing))} for this index"
        )
    parts = list(itertools.takewhile(names.__contains__, _key_entries()))
    shapes, ids = [file[name].shape for name in parts], np.asarray(file["ids"][...])
    has_attributes = "attributes" in names
    attributes = (
        np.asarray(file["attributes"][...]) if has_attributes else np.zeros((ids.size, 0), int)
    )
    is_whole = all(len(shape) == 2 and shape[1:] == shapes[0][1:] for shape in shapes) and (
        ids.shape == (sum(shape[0] for shape in shapes),) == attributes.shape[:-1]
    )
    if not is_whole or any(c.dtype.kind != "i" or (c < 0).any() for c in (ids, attributes)):
        raise ValueError(
            f"{function}: the file is damaged. It has keys of shapes {shapes}, {ids.dtype} ids of "
            f"shape {ids.shape} and attributes of shape {attributes.shape}, but needs an id and a "
            "row of attributes for each key, all integers from 0"
        )

    def keys() -> Iterator[tf.Tensor]:
        for name in parts:
            part = file[name]
            yield from (tf.cast(part[piece], dtype) for piece in pieces(*part.shape))

    ever_added = int(file["ever_added"][...]) if "ever_added" in names else len(ids)
    return Rows(keys(), ids, attributes), ever_added, shapes[0][1]
