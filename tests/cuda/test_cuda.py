"""The CUDA kernels on the emulator, and their presence in a library built with CUDA."""

import re
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from harness import check_cross_channel, check_distance, check_l2
from processes import ROOT
from reference import DTYPES, normal, with_outliers
from sanitized import pass_sanitized, run_sanitized
from tensorflow.python.framework import kernels

import tf_normops
from tf_normops._runtime.op import OPS
from tf_normops._version import library_name

pytestmark = pytest.mark.full

EMULATED = ROOT / "bazel-bin/tests/cuda/libemulated.so"


@pytest.mark.parametrize(
    "part", ["test_normalization", "test_distance", "not test_normalization and not test_distance"]
)
def test_suite_on_the_emulator(part):
    pass_sanitized(EMULATED, ROOT / "tests/cuda/suite.py", "-k", part)


MIRROR = """
import ctypes, os, sys
import numpy as np
from binding import Library

library = Library(os.environ["NORMOPS_BACKEND_LIBRARY"])
results = []
for library.emulator.reversed in (0, 1):
    source, out = (library.upload_bytes(np.arange(64, dtype=np.int32)) for _ in range(2))
    library.call("faulty_mirror", ctypes.c_void_p(source), ctypes.c_void_p(out), int(sys.argv[1]))
    results.append(library.download(out, 64, "int32"))
assert (results[0] == results[1]).all(), "the result depends on the order"
assert (results[0] == np.arange(64)[::-1]).all()
"""


@pytest.mark.parametrize(
    ("fault", "report"),
    [(1, "depends on the order"), (2, "heap-buffer-overflow"), (3, "diverged at a barrier")],
    ids=["missing barrier", "read past the end", "divergent barrier"],
)
def test_the_emulator_catches(fault, report):
    assert run_sanitized(EMULATED, "-c", MIRROR, "0")[0] == 0
    status, output = run_sanitized(EMULATED, "-c", MIRROR, str(fault))
    assert status != 0
    assert report in output.replace('"the result depends on the order"', "")


def test_gpu_kernels_are_registered_exactly_when_built():
    built = "NORMOPS_NVCC=/" in (ROOT / ".bazelrc.configured").read_text()
    assert bool(tf_normops.build_info()["cuda_architectures"]) == built
    on_gpu = {
        kernel.op: {tf.as_dtype(n).name for n in kernel.constraint[0].allowed_values.list.type}
        for kernel in kernels.get_all_registered_kernels().kernel
        if kernel.op.startswith("Normops>") and kernel.device_type == "GPU"
    }
    # A trial runs an op's gradient too, which for the distance matrix is the pull.
    tried = {name for name, op in OPS.items() if op.trial}
    tried |= {f"{name}Grad" for name in tried} & set(OPS) | {"Normops>PairwisePull"}
    assert on_gpu == {name: set(DTYPES) for name in tried if built}


@pytest.mark.parametrize("name", ["libtf_normops_backends.so", library_name(tf.__version__)])
def test_the_libraries_export_and_borrow_no_symbol_of_cuda_or_highway(name):
    """TensorFlow exports its Highway and stubs of the CUDA runtime, to which ours must not bind."""
    library = ROOT / "tf_normops" / name
    symbols = subprocess.run(["nm", "-D", library], capture_output=True, text=True, check=True)
    rows = [line.split()[-2:] for line in symbols.stdout.splitlines()]
    assert not [name for _, name in rows if name.lstrip("_").startswith(("cuda", "ZN3hwy"))]
    exported = [name for kind, name in rows if kind not in "Uwv"]
    assert exported
    assert all(re.match(r"tf_normops_|_ZN7normops(3cpu|4cuda)3Run", name) for name in exported)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 64, 1), (2, 50_001, 1), (2, 512, 36), (9, 300, 3)])
def test_gpu_agrees_with_cpu(dtype, shape):
    def on_both(step):
        def run(*arguments):
            with tf.device("CPU"):
                on_cpu = step(*arguments)
            with tf.device("GPU"):
                on_gpu = step(*arguments)
            assert "GPU" in on_gpu[0].backing_device
            for cpu, gpu in zip(on_cpu, on_gpu, strict=True):
                cpu, gpu = cpu.numpy().astype(float), gpu.numpy().astype(float)
                tolerance = 1e-2 if "16" in dtype else 1e-4
                np.testing.assert_allclose(gpu, cpu, tolerance, tolerance * np.abs(cpu).max())
            return on_gpu

        return run

    x = normal(shape, dtype)
    check_l2(x, dtype, 1, norm=True, run=on_both)
    check_cross_channel(with_outliers(x, dtype), dtype, 1, run=on_both)
    check_distance(x / 8, x[:1] / 4, dtype, difference=True, run=on_both)
