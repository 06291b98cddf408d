"""Runs Python on a library that was built with AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path


def run_sanitized(library, *arguments):
    """Returns the exit status and the output."""
    assert library.exists(), f"run the tests through make, which builds {library.name}"
    needed = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    paths = {line.split(".")[0].strip(): line.split()[-2] for line in needed.splitlines()}
    environment = {
        "LD_PRELOAD": f"{paths['libasan']} {paths['libstdc++']}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "NORMOPS_BACKEND_LIBRARY": str(library),
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def pass_sanitized(library, suite, *flags):
    flags = ["-q", "--noconftest", "--capture=no", "-p", "no:cacheprovider", *flags]
    status, output = run_sanitized(library, "-m", "pytest", *flags, suite)
    assert status == 0, output
    return output
