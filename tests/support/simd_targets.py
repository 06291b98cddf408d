"""A fixture that runs a test on each SIMD target that this machine has."""

import ctypes

import pytest
import tensorflow as tf
from processor import supported_targets

import tf_normops
from tf_normops._runtime import library

# Highway's bits. Only the screen of a search has code for AVX3_DL, so that allows AVX3 too.
TARGETS = {
    "SSE2": 1 << 14,
    "SSE4": 1 << 11,
    "AVX2": 1 << 9,
    "AVX3": 1 << 8,
    "AVX3_DL": 1 << 8 | 1 << 7,
    "NEON_WITHOUT_AES": 1 << 29,
}


def _on(name):
    library.functions.tf_normops_allow_simd_targets(ctypes.c_int64(TARGETS[name]))
    try:
        assert tf_normops.build_info()["simd_target"] == name.removesuffix("_DL")
        with tf.device("CPU"):
            yield name
    finally:
        library.functions.tf_normops_allow_simd_targets(ctypes.c_int64(-1))


def _marked(names):
    return [pytest.param(name, marks=pytest.mark.kernels) for name in names]


@pytest.fixture(params=_marked(name for name in supported_targets() if name != "AVX3_DL"))
def target(request):
    yield from _on(request.param)


@pytest.fixture(params=_marked(supported_targets()))
def screen_target(request):
    yield from _on(request.param)
