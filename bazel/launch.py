"""Runs the Bazel pinned in .bazelversion: `python bazel/launch.py build //...`.

Uses Bazelisk when it is on PATH, and otherwise fetches that Bazel from conda-forge.
"""

import os
import shutil
import sys
from pathlib import Path

from fetch import from_conda_forge

ROOT = Path(__file__).resolve().parent.parent


def main(arguments: list[str]) -> None:
    os.chdir(ROOT)
    if bazelisk := shutil.which("bazelisk"):
        os.execv(bazelisk, [bazelisk, *arguments])

    version = (ROOT / ".bazelversion").read_text().strip()
    prefix = from_conda_forge(f"bazel-{version}", f"bazel=={version}")
    bazel = prefix / "bin" / "bazel"
    os.execve(bazel, [bazel, *arguments], os.environ | {"JAVA_HOME": str(prefix / "lib" / "jvm")})


if __name__ == "__main__":
    main(sys.argv[1:])
