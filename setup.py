"""Makes `pip install .` drive the Bazel build. Everything else is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

LIBRARY = "libtf_normops.so"


class BazelBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        subprocess.run(
            ["sh", "configure.sh"], env=os.environ | {"PYTHON": sys.executable}, check=True
        )
        flags = shlex.split(os.environ.get("BAZEL_FLAGS", ""))
        # --batch: an installation leaves no server running.
        bazel = [sys.executable, "bazel/launch.py", "--batch"]
        subprocess.run([*bazel, "build", *flags, f"//:{LIBRARY}"], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copyfile(Path("bazel-bin", LIBRARY), target)


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The library is tied to the platform and to TensorFlow, but uses nothing of Python's.
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("tf_normops." + LIBRARY.removesuffix(".so"), sources=[])],
    cmdclass={"build_ext": BazelBuild, "bdist_wheel": PlatformWheel},
)
