"""Writes .bazelrc.configured. Run it through ./configure.sh, which lists its settings."""

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import fetch
from find_cuda import cuda_settings

ROOT = Path(__file__).resolve().parent.parent
VERSIONS = runpy.run_path(str(ROOT / "tf_normops/_version.py"))
KERNEL_SERIES = VERSIONS["KERNEL_SERIES"]


class TensorFlow(NamedTuple):
    version: str
    folder: Path


class UnsupportedTensorFlowError(Exception):
    pass


def installed_tensorflow() -> TensorFlow | None:
    code = "import tensorflow as tf; print(tf.__version__); print(tf.sysconfig.get_lib())"
    # While pip builds, it hides the user's packages by these two variables.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    for environment in (os.environ, {k: v for k, v in os.environ.items() if k not in hiding}):
        done = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )
        if done.returncode == 0:
            version, folder = done.stdout.splitlines()[-2:]
            return TensorFlow(version, Path(folder))
    return None


def _release_of(series: str) -> str:
    if series not in KERNEL_SERIES:
        raise UnsupportedTensorFlowError(
            f"the kernels are for TensorFlow {', '.join(KERNEL_SERIES)}, and not for {series}"
        )
    return KERNEL_SERIES[series]


def chosen_tensorflows() -> list[TensorFlow]:
    """Those that TF_NORMOPS_TENSORFLOW names, or the installed one, or else the newest."""
    choice = os.environ.get("TF_NORMOPS_TENSORFLOW")
    if not choice and (installed := installed_tensorflow()):
        _release_of(VERSIONS["series"](installed.version))
        return [installed]
    releases = [_release_of(series) for series in (choice or [*KERNEL_SERIES][-1]).split(",")]
    return [TensorFlow(release, fetch.tensorflow(release)) for release in releases]


def configure(tensorflow: TensorFlow) -> None:
    print(f"TensorFlow {tensorflow.version}: {tensorflow.folder}")
    settings = {
        "NORMOPS_TF_ROOT": tensorflow.folder,
        "NORMOPS_TF_VERSION": tensorflow.version,
        "NORMOPS_HIGHWAY_ROOT": fetch.highway(),
        **cuda_settings(),
    }
    lines = [f"common --repo_env={shlex.quote(f'{k}={v}')}\n" for k, v in settings.items()]
    (ROOT / ".bazelrc.configured").write_text("".join(lines))


if __name__ == "__main__":
    try:
        configure(chosen_tensorflows()[-1])
    except UnsupportedTensorFlowError as error:
        sys.exit(f"configure: {error}")
