"""Runs test code in processes of its own. This module must import nothing of the package."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from effort import FULL

ROOT = Path(__file__).resolve().parents[2]
_PATHS = [str(path) for path in (ROOT, ROOT / "tests", *(ROOT / "tests").glob("*/"))]
_TIMEOUT = 3600 if FULL else 600

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tensorflow", "keras"])


def run_python(code, *arguments, **environment):
    """Runs `code` in a new interpreter, and returns what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(_PATHS)} | environment,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_forked(code, *arguments, **environment):
    """The same in a process that has imported TensorFlow and Keras, and has done nothing else.

    That saves seconds. But a setting that is read as Python starts, or as TensorFlow is imported,
    needs `run_python`.
    """
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        job = textwrap.dedent(code), arguments, os.environ | environment, out.name, errors.name
        process = _FORK_SERVER.Process(target=_run_in_child, args=job)
        process.start()
        process.join(_TIMEOUT)
        process.kill()
        printed = out.read()
        assert process.exitcode == 0, printed + errors.read()
    return printed


def _run_in_child(code, arguments, environment, out, errors):
    os.dup2(os.open(out, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c", *map(str, arguments)]
    sys.path[:0] = _PATHS
    gc.set_threshold(100_000)  # as in conftest.py
    exec(code, {"__name__": "__main__"})
