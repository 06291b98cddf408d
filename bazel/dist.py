"""Makes a release in dist/: the sdist, and from it the pure wheel and the manylinux wheel."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from configure import KERNEL_SERIES, ROOT
from fetch import from_conda_forge

DIST, WORK = ROOT / "dist", ROOT / "build/dist"
MACHINE = platform.machine()
GLIBC = "2.28"


def run(*command: object, **environment: object) -> None:
    settings = {name: str(value) for name, value in environment.items()}
    subprocess.run([str(word) for word in command], env=os.environ | settings, check=True)


def python(*arguments: object, **environment: object) -> None:
    run(sys.executable, "-m", *arguments, **environment)


def release_tools() -> Path:
    """A compiler for that glibc, and nvcc 12, whose code runs on all of TensorFlow's drivers."""
    target = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
    compilers = [f"gxx_impl_{target}=12", f"sysroot_{target}={GLIBC}", "cuda-nvcc-impl=12.9"]
    return from_conda_forge("release-tools-1", *compilers, "patchelf")


def manylinux_wheel(source: Path) -> None:
    tools = release_tools()
    # Such systems have GCC 7's C++ library. Only what that lacks is linked in from the compiler's.
    old_library = from_conda_forge("libstdcxx-7", "libstdcxx-ng=7") / "lib/libstdc++.so.6"
    python(
        *("build", "--wheel", "--outdir", WORK, source),
        CC=tools / f"bin/{MACHINE}-conda-linux-gnu-gcc",
        BAZEL_LINKLIBS=f"{old_library}:-l%:libstdc++.a:-lm",
        CUDA_HOME=tools,
        TF_NORMOPS_KERNELS=1,
        TF_NORMOPS_CUDA=1,
        TF_NORMOPS_CUDA_ARCHS="release",
        TF_NORMOPS_TENSORFLOW=",".join(KERNEL_SERIES),
    )
    (wheel,) = WORK.glob("*.whl")
    policy = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
    python(
        *("auditwheel", "repair", "--plat", policy, "--only-plat", "--strip"),
        *("--exclude", "libtensorflow_*", "--wheel-dir", DIST, wheel),
        PATH=f"{os.environ['PATH']}{os.pathsep}{tools / 'bin'}",
    )


def main() -> None:
    for folder in (DIST, WORK):
        shutil.rmtree(folder, ignore_errors=True)
    python("build", "--outdir", DIST, ROOT, TF_NORMOPS_KERNELS=0)
    (sdist,) = DIST.glob("*.tar.gz")
    shutil.unpack_archive(sdist, WORK)
    manylinux_wheel(WORK / sdist.name.removesuffix(".tar.gz"))


if __name__ == "__main__":
    main()
