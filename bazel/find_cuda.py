"""Finds the CUDA toolkit, and the architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Machine code also runs on the later cards of its generation: 70 on 75, and 86 on 89.
RELEASE_ARCHITECTURES = [70, 80, 86, 90, 100, 120]
OLDEST_ARCHITECTURE = 70  # the first with __grid_constant__


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr


def installed_cards() -> dict[str, int]:
    """The architecture of each, by its name."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    listing = output_of(*query) if shutil.which(query[0]) else ""
    rows = re.findall(r"^(.+), (\d+)\.(\d)$", listing, re.M)
    return {name: int(major + minor) for name, major, minor in rows}


def cuda_architectures(nvcc: str) -> list[str]:
    """Machine code for each card, and PTX for the newest, which later cards compile on loading."""
    listed = map(int, re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code")))
    known = sorted({number for number in listed if number >= OLDEST_ARCHITECTURE})
    choice = os.environ.get("TF_NORMOPS_CUDA_ARCHS", "")
    if choice == "release":
        numbers = [known[0], *(number for number in RELEASE_ARCHITECTURES if number in known)]
    elif choice:
        if not set(choice.split(",")) <= set(map(str, known)):
            sys.exit(
                f"configure: TF_NORMOPS_CUDA_ARCHS is '{choice}', but this nvcc can build the "
                f"kernels only for {known}"
            )
        numbers = [int(number) for number in choice.split(",")]
    else:
        numbers = []
        for name, card in installed_cards().items():
            if card < known[0]:
                print(
                    f"CUDA: leaving out the {name}, which will use stock ops: it is sm_{card}, and "
                    f"with this nvcc the kernels start at sm_{known[0]}"
                )
            else:
                numbers.append(max(number for number in known if number <= card))
    numbers = sorted(set(numbers)) or known[:1]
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
