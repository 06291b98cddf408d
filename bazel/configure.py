"""Writes .bazelrc.configured from what is installed. Run it through ./configure.sh."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUPPORTED_TENSORFLOW = runpy.run_path(str(ROOT / "tf_normops/_version.py"))["SUPPORTED_TENSORFLOW"]
RELEASE_ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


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


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr


def cuda_architectures(nvcc: str) -> list[str]:
    """Machine code for each card, and PTX for the newest, which later cards compile on loading."""
    known = [int(number) for number in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))]
    choice = os.environ.get("TF_NORMOPS_CUDA_ARCHS", "")
    if choice == "release":
        numbers = [number for number in RELEASE_ARCHITECTURES if number in known]
    elif choice:
        if not set(choice.split(",")) <= set(map(str, known)):
            sys.exit(f"configure: TF_NORMOPS_CUDA_ARCHS is '{choice}', but nvcc knows only {known}")
        numbers = [int(number) for number in choice.split(",")]
    else:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        cards = (
            re.findall(r"^(\d+)\.(\d)$", output_of(*query), re.M) if shutil.which(query[0]) else []
        )
        numbers = [n for card in cards if (n := int("".join(card))) in known]
    numbers = sorted(set(numbers)) or RELEASE_ARCHITECTURES[:1]
    return [f"sm_{number}" for number in numbers] + [f"compute_{numbers[-1]}"]


def cuda_settings() -> dict[str, str]:
    switch = os.environ.get("TF_NORMOPS_CUDA", "")
    if switch not in ("", "0", "1"):
        sys.exit(f"configure: TF_NORMOPS_CUDA is '{switch}', but must be 0, 1 or unset")

    def without_cuda(reason: str) -> dict[str, str]:
        if switch == "1":
            sys.exit(f"configure: TF_NORMOPS_CUDA is 1, but {reason}")
        print(f"CUDA: off, because {reason}")
        return {"NORMOPS_NVCC": ""}

    if switch == "0":
        return without_cuda("TF_NORMOPS_CUDA is 0")
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    if not home:
        nvcc = nvcc or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return without_cuda("there is no nvcc in CUDA_HOME, on PATH or in /usr/local/cuda")
    if not re.search(r"release 1[23]\.", output_of(nvcc, "--version")):
        return without_cuda(f"{nvcc} is not version 12 or 13")
    # nvcc knows where its libraries are, however the toolkit was packaged.
    folders = re.findall(r'-L([^"\s]+)', output_of(nvcc, "--dryrun", "unused.cu"))
    candidates = [Path(folder, "libcudart_static.a") for folder in folders]
    runtime = next((path.resolve() for path in candidates if path.exists()), None)
    if runtime is None:
        return without_cuda(f"{nvcc} has no libcudart_static.a")
    architectures = ",".join(cuda_architectures(nvcc))
    print(f"CUDA: {nvcc}, for {architectures}")
    return {
        "NORMOPS_NVCC": nvcc,
        "NORMOPS_CUDART": str(runtime),
        "NORMOPS_CUDA_ARCHITECTURES": architectures,
    }


def main() -> None:
    settings = tensorflow_settings() | cuda_settings()
    lines = [f"common --repo_env={shlex.quote(f'{k}={v}')}\n" for k, v in settings.items()]
    (ROOT / ".bazelrc.configured").write_text("".join(lines))


if __name__ == "__main__":
    main()
