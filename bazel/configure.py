"""Writes .bazelrc.configured from what is installed. Run it through ./configure.sh."""

import importlib.util
import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

SUPPORTED_TENSORFLOW = runpy.run_path("tf_normops/_version.py")["SUPPORTED_TENSORFLOW"]


def tensorflow_settings() -> dict[str, str]:
    remedy = f"run: {sys.executable} -m pip install 'tensorflow=={SUPPORTED_TENSORFLOW}.*'"
    if importlib.util.find_spec("tensorflow") is None:
        sys.exit(f"configure: TensorFlow is not installed for this Python; {remedy}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    if not tf.__version__.startswith(SUPPORTED_TENSORFLOW + "."):
        sys.exit(
            f"configure: found TensorFlow {tf.__version__}, but only {SUPPORTED_TENSORFLOW} "
            f"is supported; {remedy}"
        )
    print(f"TensorFlow {tf.__version__}: {tf.sysconfig.get_lib()}")
    defines = [flag[2:] for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")]
    return {
        "NORMOPS_TF_ROOT": tf.sysconfig.get_lib(),
        "NORMOPS_TF_VERSION": tf.__version__,
        "NORMOPS_TF_DEFINES": ",".join(defines),
    }


def cuda_settings() -> dict[str, str]:
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    print(f"CUDA toolkit: {nvcc or 'none'}")
    return {"NORMOPS_NVCC": nvcc or ""}


def main() -> None:
    settings = tensorflow_settings() | cuda_settings()
    lines = [f"common --repo_env={shlex.quote(f'{k}={v}')}\n" for k, v in settings.items()]
    Path(".bazelrc.configured").write_text("".join(lines))


if __name__ == "__main__":
    main()
