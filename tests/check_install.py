"""Installs the package into clean environments, and runs tests on it there, away from the checkout.

With no argument it checks every file that `make dist` made. Arguments name single checks.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OLDEST = ["tensorflow==2.19.*", "keras==3.10.0"]
NEWEST = ["tensorflow==2.22.*"]
MANYLINUX, PURE, SDIST = "*-manylinux*.whl", "*-any.whl", "*.tar.gz"

SMOKE = ["test_docstrings.py", "test_stored_models.py", "runtime/test_self_check.py"]
QUICK = [*SMOKE, "ops/test_peers.py", "ops/test_within.py"]
# These lean on XLA and on private API, which differ most between versions.
FRAGILE = ["every_op/test_xla.py", "ops/test_cross_entropy.py", "layers/test_live_index.py"]
FRAGILE += ["layers/test_index_files.py", "layers/test_index_capacity.py"]
FRAGILE += ["runtime/test_call_stack.py", "losses/test_classifier.py", "losses/test_replicas.py"]
FRAGILE += ["fusion", "layers/test_keras_normalization.py"]
PUBLIC = [
    *QUICK,
    *FRAGILE[:2],
    "every_op/test_drop_in.py",
    "runtime/test_call_stack.py",
    "layers",
    "losses",
    "retrieval",
]
PUBLIC += ["fusion", "ops/test_errors.py", "ops/test_search.py", "ops/test_stock_pairwise.py"]


class Check(NamedTuple):
    packages: list[str]
    source: str  # a pattern of dist/, or what pip builds from
    tests: list[str]
    kernels: bool = True


RELEASE = {
    "2.19": Check(OLDEST, MANYLINUX, PUBLIC),
    "2.20": Check(["tensorflow==2.20.*"], MANYLINUX, PUBLIC),
    "2.21": Check(["tensorflow==2.21.*"], MANYLINUX, PUBLIC),
    "2.22": Check(NEWEST, MANYLINUX, PUBLIC),
    "tensorflow-cpu": Check(["tensorflow-cpu==2.22.*"], MANYLINUX, PUBLIC),
    "pure": Check(NEWEST, PURE, PUBLIC, kernels=False),
    "sdist": Check(["tensorflow==2.20.*"], SDIST, SMOKE),
}
# These need no `make dist`. The first two share the checkout's build of the back ends.
FROM_SOURCE = {
    "oldest": Check(OLDEST, str(ROOT), [*QUICK, *FRAGILE]),
    "no-compiler": Check(OLDEST, str(ROOT), SMOKE, kernels=False),
    "git": Check(NEWEST, f"git+file://{ROOT}", SMOKE),
}


def run(*command, cwd=ROOT, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), cwd=cwd, env=environment | settings, check=True)


def with_bazelisk(work):
    """Settings that put it on PATH. It is pointed at our Bazel, and need not reach GitHub."""
    run("npm", "install", "--silent", "--prefix", work / "tools", "@bazel/bazelisk")
    launch = ["env", "-u", "PYTHONPATH", f"PATH={os.environ['PATH']}", sys.executable]
    launch.append(str(ROOT / "bazel/launch.py"))
    bazel = work / "bazel"
    mark = shlex.join(["touch", str(work / "bazel.ran")])
    bazel.write_text(f'#!/bin/sh\n{mark}\nexec {shlex.join(launch)} "$@"\n')
    bazel.chmod(0o755)
    path = f"{work / 'tools/node_modules/.bin'}{os.pathsep}{os.environ['PATH']}"
    return {"USE_BAZEL_VERSION": str(bazel), "PATH": path}


def check(name, work, fresh):
    packages, source, tests, kernels = (RELEASE | FROM_SOURCE)[name]
    python = work / "env/bin/python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-compile",
    ]
    if fresh:
        run(sys.executable, "-m", "venv", "--clear", "--without-pip", work / "env")
        run(*install, "--group", "test", *packages)
    if name in RELEASE:
        (source,) = ROOT.glob(f"dist/{source}")
    settings = with_bazelisk(work) if name == "oldest" else {}
    if not kernels or str(source).endswith(".whl"):
        settings = {"PATH": str(python.parent)}  # on which there is no compiler
    run(*install, "--force-reinstall", "--no-deps", "--no-cache-dir", source, **settings)
    assert name != "oldest" or (work / "bazel.ran").exists()
    assert any(work.glob("env/lib/*/site-packages/tf_normops/*.so")) == kernels

    selection = "not dev" if kernels else "not dev and not kernels"
    pytest = [python, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "-m", selection]
    # These are slow. Memory is the same in every installation, and the GPU's route is stock ops.
    pytest += ["-k", "not memory and not GPU"]
    paths = [f"tests/{path}" for path in tests]
    flags = shlex.split(os.environ.get("PYTEST_FLAGS", ""))
    # Nothing has been compiled to bytecode yet, and each new process would do that again.
    settings = {"TF_NORMOPS_KERNELS": "1" if kernels else "", "PYTHONDONTWRITEBYTECODE": ""}
    run(*pytest, *flags, *paths, cwd=work, **settings)


def main(names):
    failed, packages = [], None
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        shutil.copytree(ROOT / "tests", work / "tests")
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, work)
        for name in names:
            print(f"\n== {name}", flush=True)
            before, packages = packages, (RELEASE | FROM_SOURCE)[name].packages
            try:
                check(name, work, fresh=packages != before)
            except subprocess.CalledProcessError as error:
                print(error)
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or RELEASE)
