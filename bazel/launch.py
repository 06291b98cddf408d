"""Runs the Bazel pinned in .bazelversion: `python bazel/launch.py build //...`.

Uses Bazelisk when it is on PATH, and otherwise installs that Bazel from conda-forge into the
user's cache.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def install_from_conda_forge(package: str, prefix: Path | str) -> None:
    import rattler

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [package],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, show_progress=False)

    print(f"Fetching {package} from conda-forge into {prefix}", file=sys.stderr)
    asyncio.run(install())


def main(arguments: list[str]) -> None:
    os.chdir(ROOT)
    if bazelisk := shutil.which("bazelisk"):
        os.execv(bazelisk, [bazelisk, *arguments])

    version = (ROOT / ".bazelversion").read_text().strip()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "tf_normops" / f"bazel-{version}"
    installed = prefix / ".installed"  # Written last, so an interrupted install is resumed.
    if not installed.exists():
        install_from_conda_forge(f"bazel=={version}", prefix)
        installed.touch()
    bazel = prefix / "bin" / "bazel"
    os.execve(bazel, [bazel, *arguments], os.environ | {"JAVA_HOME": str(prefix / "lib" / "jvm")})


if __name__ == "__main__":
    main(sys.argv[1:])
