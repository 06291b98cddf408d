"""The containers that users have at hand, as lists and arrays that TensorFlow can convert."""

from collections.abc import Iterator, MappingView, Set, ValuesView
from typing import Any

import numpy as np


def is_unordered(value: object) -> bool:
    """A dict's keys count as a set, but keep their order."""
    return isinstance(value, Set) and not isinstance(value, MappingView)


def is_data_frame(value: Any) -> bool:
    """It goes by the attributes, so that pandas need not be installed."""
    return hasattr(value, "iloc") and value.ndim == 2


def unpacked(value: Any) -> Any:
    """Sets, a dict's views, ranges and iterators as lists, and pandas's objects as arrays.

    An array of objects, such as a column of vectors, becomes a list. Only the outermost container
    is unpacked, and anything else stays as it is.
    """
    if isinstance(value, Set | ValuesView | range | Iterator):
        return list(value)
    if hasattr(value, "iloc"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.tolist()
    return value
