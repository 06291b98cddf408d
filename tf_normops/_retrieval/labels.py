"""Class labels of any kind, as NumPy arrays."""

from typing import Any

import numpy as np

from tf_normops._types import TensorLike


def label_array(function: str, argument: str, labels: TensorLike) -> np.ndarray:
    """One label for each sample: all numbers, or all bytes."""
    array = np.asarray(labels)
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{function}: {argument} has shape {array.shape}, but must be (samples,) or (samples, "
            "1)"
        )
    if isinstance(labels, list | tuple) and array.dtype.kind in "fSU":
        # NumPy would round a large int beside a float, and turn any number beside a string to text.
        array = np.array(labels, object)
    if array.dtype.kind in "OSU":
        array = np.array([_plain(label) for label in array.ravel()], object)
        if len({isinstance(label, bytes) for label in array}) > 1:
            raise TypeError(
                f"{function}: {argument} mixes strings with labels that are not strings"
            )
    if np.any(array != array):
        raise ValueError(f"{function}: {argument} holds NaN, but each sample must have a class")
    return array.ravel()


def _plain(label: Any) -> Any:
    """A string tensor holds bytes, which no str would equal, so all text becomes bytes."""
    if hasattr(label, "__array__"):
        label = np.asarray(label).item()
    if isinstance(label, str):
        return label.encode()
    return label


def class_numbers(function: str, **labels: np.ndarray) -> list[np.ndarray]:
    """For these results of `label_array`, numbers from 0 that are equal where the labels are.

    They are compared as Python's own values, since NumPy compares int64 with uint64 through floats.
    """
    is_text = {name: isinstance(array[0], bytes) for name, array in labels.items() if len(array)}
    if len(set(is_text.values())) > 1:
        numeric, text = sorted(is_text, key=is_text.__getitem__)
        raise TypeError(
            f"{function}: {text} holds strings and {numeric} numbers, which never match"
        )
    numbers: dict[Any, int] = {}
    return [
        np.array([numbers.setdefault(label, len(numbers)) for label in array.tolist()], np.int64)
        for array in labels.values()
    ]
