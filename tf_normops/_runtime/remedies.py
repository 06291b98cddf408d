"""Why this installation has no kernels, and the command that gets them."""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path

import tensorflow as tf

from tf_normops._version import KERNEL_SERIES, library_name, series

_PACKAGE = Path(__file__).parents[1]


def _pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _source() -> str | None:
    """The source that pip installed from, if it was not a wheel."""
    found = importlib.metadata.distributions(name="tf_normops", path=[str(_PACKAGE.parent)])
    origin = json.loads(next((item.read_text("direct_url.json") for item in found), None) or "{}")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if origin.get("url", ".whl").endswith(".whl"):
        return None
    return str(origin["url"])


def rebuild(needs: str = "g++") -> str:
    """A sentence that ends in a command."""
    if (_PACKAGE.parent / "configure.sh").exists():
        place = ""
        command = _pip_install("--no-deps", "--editable", str(_PACKAGE.parent))
    else:
        source = _source()
        place = "" if source else " in a clone of tf_normops"
        command = _pip_install("--force-reinstall", "--no-deps", "--no-cache-dir", source or ".")
    # An isolated build cannot see this TensorFlow, and would build for the newest unless told.
    name = series(tf.__version__)
    if name in KERNEL_SERIES:
        command = f"TF_NORMOPS_TENSORFLOW={name} {command}"
    return f"To build the kernels, with {needs} on PATH, run{place}: {command}"


def for_missing_library(tensorflow: str) -> str:
    if sys.platform != "linux":
        return "its kernels are for Linux only. Set TF_NORMOPS_KERNELS=0 to silence this."
    if series(tensorflow) in KERNEL_SERIES:
        return f"it was installed without kernels for TensorFlow {series(tensorflow)}. {rebuild()}"
    built = [
        name
        for name, release in KERNEL_SERIES.items()
        if (_PACKAGE / library_name(release)).exists()
    ]
    change = _pip_install(f"tensorflow=={(built or [*KERNEL_SERIES])[-1]}.*")
    return (
        f"its kernels are for TensorFlow {', '.join(KERNEL_SERIES)}, and this is {tensorflow}. "
        f"To change that, run: {change}" + ("" if built else f"\n{rebuild()}")
    )
