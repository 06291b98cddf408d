"""Loads the compiled library, if there is one that fits the installed TensorFlow."""

import ctypes
import os
import warnings
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_normops._runtime import remedies
from tf_normops._version import library_name

_PATH = Path(__file__).parents[1] / library_name(tf.__version__)


def _load() -> Any:
    """The module of raw ops, or None."""
    switch = os.environ.get("TF_NORMOPS_KERNELS", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"TF_NORMOPS_KERNELS is {switch!r}, but must be 0, 1 or unset")
    if switch == "0":
        return None
    if not _PATH.exists():
        problem = remedies.for_missing_library(tf.__version__)
    else:
        try:
            return tf.load_op_library(str(_PATH))
        except tf.errors.NotFoundError as error:
            # The system's loader refuses it before any of its code has run.
            problem = f"{_PATH.name} cannot be loaded ({error.message}). {remedies.rebuild()}"
    if switch == "1":
        raise ImportError(f"TF_NORMOPS_KERNELS is 1, but {problem}")
    warnings.warn(f"tf_normops runs on its slower stock-op forms, because {problem}", stacklevel=1)
    return None


ops = _load()
functions = None if ops is None else ctypes.CDLL(str(_PATH))


def _ask(symbol: str) -> str | None:
    if functions is None:
        return None
    function = functions[symbol]
    function.restype = ctypes.c_char_p
    return str(function().decode())


def survivor_cost() -> float:
    """On this CPU. cc/cpu/search/sketches.cc says in what unit."""
    assert functions is not None
    function = functions["tf_normops_survivor_cost"]
    function.restype = ctypes.c_double
    return float(function())


def build_info() -> dict[str, Any]:
    """Describes the compiled library.

    Returns:
        A dict with `kernels` (whether they are loaded), `tensorflow_version` (the one built
        against), `simd_target` (the instruction set in use on this machine) and
        `cuda_architectures` (a list, empty without CUDA). Without kernels, the second and third are
        None.

    >>> sorted(tf_normops.build_info())
    ['cuda_architectures', 'kernels', 'simd_target', 'tensorflow_version']
    """
    architectures = _ask("tf_normops_cuda_architectures")
    return {
        "kernels": ops is not None,
        "tensorflow_version": _ask("tf_normops_tensorflow_version"),
        "simd_target": _ask("tf_normops_simd_target"),
        "cuda_architectures": architectures.split(",") if architectures else [],
    }
