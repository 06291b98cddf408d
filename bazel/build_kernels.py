"""Builds the kernels, and puts them into a package folder. As a program, into the checkout's."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import fetch
from configure import ROOT, VERSIONS, TensorFlow, chosen_tensorflows, configure

BACKENDS = "libtf_normops_backends.so"


def build_kernels(package: Path, tensorflows: list[TensorFlow], *bazel_options: str) -> None:
    """The back ends are built once, and a thin library for each TensorFlow."""
    # One from an earlier build would not fit the new back ends.
    for stale in package.glob("libtf_normops*.so"):
        stale.unlink()
    bazel = [sys.executable, ROOT / "bazel/launch.py", *bazel_options]
    flags = shlex.split(os.environ.get("BAZEL_FLAGS", ""))
    for tensorflow in tensorflows:
        configure(tensorflow)
        subprocess.run([*bazel, "build", *flags, "//:libtf_normops.so"], check=True)
        name = VERSIONS["library_name"](tensorflow.version)
        shutil.copyfile(ROOT / "bazel-bin/libtf_normops.so", package / name)
    shutil.copyfile(ROOT / "bazel-bin/cc" / BACKENDS, package / BACKENDS)
    shutil.copyfile(fetch.highway() / "LICENSE", package / "HIGHWAY_LICENSE")


if __name__ == "__main__":
    build_kernels(ROOT / "tf_normops", chosen_tensorflows())
