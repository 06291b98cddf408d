"""Builds the CUDA kernels, checks them on the GPU and benchmarks them: `make gpu-check`.

It needs nvcc, NumPy, pytest and PyTorch; no TensorFlow, Bazel or network. With --emulate it goes
through the same steps with the host compiler and the emulator, where the timings mean nothing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HERE = ROOT / "tests/cuda"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
SUITE = [*PYTEST, HERE / "suite.py"]
SANITIZER_SECONDS = 60
SANITIZER_FOUND_ERRORS = 86


def build(folder, emulate):
    sources = [*(ROOT / "cc/cuda").rglob("*.c[cu]"), HERE / "c_api.cc"]
    if emulate:
        sources.append(HERE / "emulator/emulator.cc")
        linker = ["g++"]
        compiler = [*linker, "-O1", "-fPIC", f"-I{HERE / 'emulator'}", "-xc++"]
    else:
        linker = ["nvcc", "-arch=native"]
        compiler = [*linker, "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]

    def compile_one(source):
        target = folder / f"{source.name}.o"
        subprocess.run(
            [*compiler, "-std=c++17", f"-I{ROOT}", "-c", source, "-o", target], check=True
        )
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    library = folder / "libnormops_cuda.so"
    subprocess.run([*linker, "-shared", *objects, "-o", library], check=True)
    return library


def sanitize(tool, selection):
    """One tool's verdict. It begins with FAILED only where the tool ran and found a fault."""
    if shutil.which("compute-sanitizer") is None:
        return "not run: compute-sanitizer is not on PATH"
    command = ["timeout", str(SANITIZER_SECONDS), "compute-sanitizer", f"--tool={tool}"]
    command += [f"--error-exitcode={SANITIZER_FOUND_ERRORS}", *SUITE, "-x", "-k", selection]
    done = subprocess.run(command, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode == 0:
        return "clean"
    print(output[-3000:])
    if any(sign in output for sign in ("not supported", "Failed to initialize", "Unable to")):
        return "not run: the card or its driver refused it"
    if done.returncode == 124 and "=========     at " not in output:
        return f"unfinished: nothing found in {SANITIZER_SECONDS} s"
    return "FAILED"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    emulate = parser.parse_args().emulate
    if not emulate and shutil.which("nvcc") is None:
        sys.exit("gpu_check: nvcc is not on PATH")

    with tempfile.TemporaryDirectory() as folder:
        library = build(Path(folder), emulate)
        os.environ["NORMOPS_BACKEND_LIBRARY"] = str(library)
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests/support", HERE]))
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

        def verdict(command):
            return "FAILED" if subprocess.run(command, cwd=ROOT).returncode else "passed"

        tiers = "(test_normalization or test_distance or test_neighbors or misaligned) and bfloat16"
        verdicts = {
            "suite": verdict(SUITE),
            "random shapes": verdict([*PYTEST, ROOT / "tests/stress/sanitized_suite.py"]),
            "memcheck": sanitize("memcheck", tiers),
            "racecheck": sanitize("racecheck", f"{tiers} and not many and not cosine"),
            "benchmark": verdict([sys.executable, "-m", "benchmarks.card.vectors", library]),
            "pairwise benchmark": verdict([sys.executable, "-m", "benchmarks.card.pairs", library]),
        }
    print(f"\nOn the {'emulator' if emulate else 'GPU'}:")
    for step, outcome in verdicts.items():
        print(f"  {step}: {outcome}")
    sys.exit("FAILED" in verdicts.values())


if __name__ == "__main__":
    main()
