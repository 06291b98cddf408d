"""The CPU kernels under AddressSanitizer and UBSan."""

from pathlib import Path

import pytest
from harness import ROOT
from sanitized import pass_sanitized, run_sanitized
from sanitized_targets import chosen_targets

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
    for suite in ("sanitized_suite.py", "sanitized_cpu_suite.py"):
        pass_sanitized(library, Path(__file__).with_name(suite))
