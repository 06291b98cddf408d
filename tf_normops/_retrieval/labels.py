"""Class labels of any kind, as NumPy arrays."""

from typing import Any

import numpy as np


def label_array(function: str, argument: str, labels: Any) -> np.ndarray:
    array = np.asarray(labels)
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{function}: {argument} has shape {array.shape}, but must be (samples,) or (samples, "
            "1)"
        )
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{function}: {argument} holds NaN, but each sample must have a class")
    if array.dtype.kind in "OSU":  # a string tensor holds bytes, which no str would equal
        array = np.array([x.encode() if isinstance(x, str) else x for x in array.ravel().tolist()])
    return array.ravel()
