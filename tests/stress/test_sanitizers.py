"""The CPU kernels under AddressSanitizer and UBSan."""

import re
import subprocess
from pathlib import Path

import pytest
from processes import ROOT
from sanitized import pass_sanitized, run_sanitized
from sanitized_targets import chosen_targets

pytestmark = pytest.mark.full

READ_ONE_TOO_MANY = """
import ctypes, numpy as np
from backend_checks import LIBRARY
from binding import normalization_fields

target = ctypes.CFUNCTYPE(ctypes.c_char_p)(("tf_normops_simd_target", LIBRARY._library))
print(target().decode(), flush=True)
x, y = (LIBRARY.upload(np.ones(size), "float32") for size in (99, 100))
LIBRARY.run("normalize", **normalization_fields("float32", (1, 100, 1), 0, "max_norm"), x=x, y=y)
"""
BREAK_A_PRECONDITION = """
from backend_checks import LIBRARY
from binding import point_fields

LIBRARY.run("neighbors", **point_fields("float32", "cosine", (1, 0, 1), (1, 2, 1)), k=3)
"""


@pytest.mark.parametrize("target", chosen_targets())
def test_random_shapes_on_buffers_of_exact_size(target):
    library = ROOT / f"bazel-bin/tests/stress/libsanitized_{target}.so"
    status, output = run_sanitized(library, "-c", READ_ONE_TOO_MANY)
    assert status != 0
    assert output.startswith(target) and "AddressSanitizer" in output, output
    status, output = run_sanitized(library, "-c", BREAK_A_PRECONDITION)
    assert status != 0 and "Assertion" in output, output
    suites = "sanitized_suite.py", "sanitized_cpu_suite.py", "sanitized_threads_suite.py"
    output = "".join(pass_sanitized(library, Path(__file__).with_name(suite)) for suite in suites)
    assert set(re.findall(r"Running (\w+Args)", output)) == entry_points()


def entry_points():
    """The argument structs that the shipped CPU back end runs. Each registered op binds one."""
    command = ["nm", "--dynamic", "--demangle", ROOT / "tf_normops/libtf_normops_backends.so"]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"normops::cpu::Run<normops::(\w+)>", symbols))
