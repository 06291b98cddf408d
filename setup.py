"""Makes `pip install .` drive the Bazel build. Everything else is in pyproject.toml."""

import functools
import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "bazel"))

from build_kernels import build_kernels
from configure import TensorFlow, UnsupportedTensorFlowError, chosen_tensorflows


@functools.cache
def tensorflows() -> list[TensorFlow]:
    """Those to build kernels for. With none, the package is pure Python."""
    if os.environ.get("TF_NORMOPS_KERNELS") == "0":
        reason = "TF_NORMOPS_KERNELS is 0"
    elif sys.platform != "linux":
        reason = "they are for Linux only"
    elif not shutil.which(compiler := os.environ.get("CC", "g++")):
        reason = f"there is no {compiler} on PATH"
    else:
        try:
            return chosen_tensorflows()
        except UnsupportedTensorFlowError as error:
            if os.environ.get("TF_NORMOPS_TENSORFLOW"):
                raise
            reason = str(error)
    print(f"tf_normops will have no kernels, and run on stock ops: {reason}", file=sys.stderr)
    return []


class Package(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(tensorflows())


class BazelBuild(build_ext):
    def run(self) -> None:
        package = Path(__file__).parent if self.editable_mode else Path(self.build_lib)
        # --batch: an installation leaves no server running.
        build_kernels(package.resolve() / "tf_normops", tensorflows(), "--batch")

    def get_source_files(self) -> list[str]:
        return []  # MANIFEST.in has them


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The libraries are tied to the platform and to TensorFlow, but use nothing of Python's.
        return "py3", "none", super().get_tag()[2]


setup(distclass=Package, cmdclass={"build_ext": BazelBuild, "bdist_wheel": Wheel})
