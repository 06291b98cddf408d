"""Loads the compiled library, once it is known to fit the installed TensorFlow."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_normops._runtime import interrupts
from tf_normops._version import SUPPORTED_TENSORFLOW

_PATH = Path(__file__).parents[1] / "libtf_normops.so"

if not tf.__version__.startswith(SUPPORTED_TENSORFLOW + "."):
    raise ImportError(
        f"tf_normops was built for TensorFlow {SUPPORTED_TENSORFLOW}, but TensorFlow "
        f"{tf.__version__} is installed. To fix this, run: "
        f"{sys.executable} -m pip install 'tensorflow=={SUPPORTED_TENSORFLOW}.*'"
    )
if not _PATH.exists():
    raise ImportError(
        f"tf_normops has no compiled library at {_PATH}. This is a source checkout: run "
        "`make build` in it, or `pip install .` and import the package from another directory."
    )

ops = tf.load_op_library(str(_PATH))
interrupts.enable(ctypes.CDLL(str(_PATH)))


def _ask(symbol: str) -> str:
    function = ctypes.CDLL(str(_PATH))[symbol]
    function.restype = ctypes.c_char_p
    return str(function().decode())


def build_info() -> dict[str, Any]:
    """Describes the compiled library.

    Returns:
        A dict with `tensorflow_version` (the one built against), `simd_target` (the instruction set
        in use on this machine) and `cuda_architectures` (a list, empty without CUDA).

    >>> tf_normops.build_info()["tensorflow_version"] == tf.__version__
    True
    """
    return {
        "tensorflow_version": _ask("tf_normops_tensorflow_version"),
        "simd_target": _ask("tf_normops_simd_target"),
        "cuda_architectures": _ask("tf_normops_cuda_architectures").replace(",", " ").split(),
    }
