"""Fetches what the build needs into the user's cache, once. Bazel itself downloads nothing."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tf_normops"
HIGHWAY = "1.4.0"


def _cached(name: str, install: Callable[[Path], None]) -> Path:
    folder = CACHE / name
    installed = folder / ".installed"  # Written last, so an interrupted install is done again.
    if not installed.exists():
        print(f"Fetching {name} into {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        installed.touch()
    return folder


def from_conda_forge(name: str, *packages: str) -> Path:
    async def install(prefix: Path) -> None:
        import rattler

        records = await rattler.solve(
            ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, CACHE / "packages", show_progress=False)

    return _cached(name, lambda prefix: asyncio.run(install(prefix)))


def highway() -> Path:
    """A folder with its headers, in `include`, and its LICENSE."""
    prefix = from_conda_forge(f"highway-{HIGHWAY}", f"libhwy=={HIGHWAY}")
    if not (prefix / "LICENSE").exists():  # which stays behind in the unpacked package
        licence = next(CACHE.glob(f"packages/libhwy-{HIGHWAY}-*/info/licenses/LICENSE"))
        shutil.copy(licence, prefix)
    return prefix


def tensorflow(version: str) -> Path:
    """The package folder of that release, to compile and link against. It cannot be imported."""

    def install(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, f"tensorflow=={version}"], check=True)

    return _cached(f"tensorflow-{version}", install) / "tensorflow"
