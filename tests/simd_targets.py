"""A fixture that runs a test on each SIMD target that this machine has."""

import ctypes
from pathlib import Path

import pytest
import tensorflow as tf

import tf_normops

# Highway's bit for each target that the library is built with, and the flags that it needs.
TARGETS = {
    "SSE2": (1 << 14, {"sse2"}),
    "SSE4": (1 << 11, {"sse4_2", "aes", "pclmulqdq"}),
    "AVX2": (1 << 9, {"avx2", "fma", "f16c", "bmi2"}),
    "AVX3": (1 << 8, {"avx512f", "avx512vl", "avx512dq", "avx512bw"}),
}


@pytest.fixture(params=TARGETS)
def target(request):
    bit, flags = TARGETS[request.param]
    if not flags <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor has no {request.param}")
    framework = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    choose = framework._ZN3hwy26SetSupportedTargetsForTestEl
    choose(ctypes.c_int64(bit))
    try:
        assert tf_normops.build_info()["simd_target"] == request.param
        with tf.device("CPU"):
            yield
    finally:
        choose(ctypes.c_int64(0))
