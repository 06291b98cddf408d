"""A fixture that runs a test on each SIMD target that this machine has."""

import ctypes
from pathlib import Path

import pytest
import tensorflow as tf
from processor import supported_targets

import tf_normops

# Highway's bit for each target that the library is built with.
TARGETS = {"SSE2": 1 << 14, "SSE4": 1 << 11, "AVX2": 1 << 9, "AVX3": 1 << 8}


@pytest.fixture(params=TARGETS)
def target(request):
    if request.param not in supported_targets():
        pytest.skip(f"this processor has no {request.param}")
    framework = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
    choose = framework._ZN3hwy26SetSupportedTargetsForTestEl
    choose(ctypes.c_int64(TARGETS[request.param]))
    try:
        assert tf_normops.build_info()["simd_target"] == request.param
        with tf.device("CPU"):
            yield request.param
    finally:
        choose(ctypes.c_int64(0))
