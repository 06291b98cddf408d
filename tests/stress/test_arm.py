"""The CPU back end, compiled for aarch64 and run under qemu-user."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from effort import FULL
from processes import ROOT
from remote_library import RemoteLibrary

pytestmark = pytest.mark.full

TARGET = "aarch64-linux-gnu"


def cross_compile(target):
    """In a Bazel output of its own, so that the usual one stays as it is."""
    output = ROOT / "build/aarch64"
    bazel = [sys.executable, ROOT / "bazel/launch.py", "--batch", f"--output_base={output}"]
    # Bazel prefers the linker in the compiler's folder, and that of /usr/bin is this machine's.
    compiler = ROOT / f"build/aarch64-compiler/{TARGET}-gcc"
    compiler.parent.mkdir(parents=True, exist_ok=True)
    compiler.unlink(missing_ok=True)
    compiler.symlink_to(shutil.which(compiler.name))
    flags = [f"--repo_env=CC={compiler}", "--repo_env=NORMOPS_NVCC=", "--config=ci"]
    subprocess.run([*bazel, "build", *flags, f"--symlink_prefix={output}-", target], check=True)
    return Path(f"{output}-bin", target[2:].replace(":", "/"))


@pytest.mark.skipif(not FULL, reason="make stress runs it")
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests run on Arm here")
def test_random_shapes_on_neon():
    assert shutil.which(f"{TARGET}-g++") and shutil.which("qemu-aarch64"), (
        f"run: apt-get install g++-{TARGET} qemu-user"
    )
    server = cross_compile("//tests/stress:backend_server")
    command = ["qemu-aarch64", "-L", f"/usr/{TARGET}", str(server)]
    assert RemoteLibrary(command).simd_target.startswith("NEON")
    suites = [Path(__file__).with_name(f"sanitized_{name}.py") for name in ("suite", "cpu_suite")]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", *suites],
        env=os.environ | {"NORMOPS_BACKEND_SERVER": shlex.join(command)},
        check=True,
    )
