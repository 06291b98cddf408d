"""A fixture that runs a test on each SIMD target that this machine has."""

import ctypes
import re

import pytest
import tensorflow as tf
from processor import supported_targets

import tf_normops
from tf_normops._runtime import library

# Highway's bits. Only the screen of a search has code for AVX3_DL, and only a softmax for
# AVX3_ZEN4, so those allow AVX3 too.
TARGETS = {
    "SSE2": 1 << 14,
    "SSE4": 1 << 11,
    "AVX2": 1 << 9,
    "AVX3": 1 << 8,
    "AVX3_DL": 1 << 8 | 1 << 7,
    "AVX3_ZEN4": 1 << 8 | 1 << 6,
    "NEON_WITHOUT_AES": 1 << 29,
}


def _on(name):
    library.functions.tf_normops_allow_simd_targets(ctypes.c_int64(TARGETS[name]))
    try:
        assert tf_normops.build_info()["simd_target"] == re.sub("AVX3_.*", "AVX3", name)
        with tf.device("CPU"):
            yield name
    finally:
        library.functions.tf_normops_allow_simd_targets(ctypes.c_int64(-1))


def _marked(*left_out):
    names = (name for name in supported_targets() if name not in left_out)
    # SSE4 has the vector width of SSE2, and so reaches the same branches of our code.
    slow = {"SSE4": [pytest.mark.slow]}
    return [pytest.param(name, marks=[pytest.mark.kernels, *slow.get(name, [])]) for name in names]


@pytest.fixture(params=_marked("AVX3_DL", "AVX3_ZEN4"))
def target(request):
    yield from _on(request.param)


@pytest.fixture(params=_marked("AVX3_ZEN4"))
def screen_target(request):
    yield from _on(request.param)


@pytest.fixture(params=_marked("AVX3_DL"))
def softmax_target(request):
    yield from _on(request.param)
