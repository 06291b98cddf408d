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
        # Its headers and libraries are the same for every Python, and the oldest release has no
        # wheel for the newest Pythons.
        pip += ["--python-version", "3.12", "--only-binary", ":all:"]
        subprocess.run([*pip, "--target", folder, f"tensorflow=={version}"], check=True)

    return _cached(f"tensorflow-{version}", install) / "tensorflow"


def xla_gpu_compiler() -> Path:
    """A Python that has JAX's CUDA plugin, whose compiler needs no card. It is for a benchmark."""
    python = from_conda_forge("jax-python", "python=3.12", "pip") / "bin/python"
    packages = ["jax", "jaxlib", "jax-cuda13-pjrt", "jax-cuda13-plugin"]
    pip = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, *(f"{name}==0.12.1" for name in packages)], check=True, stdout=sys.stderr)
    return python
