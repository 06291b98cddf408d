"""Runs on the CPU what a GPU would run, with its matmuls as coarse as a GPU's."""

import contextlib

import pytest
import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

import tf_normops


def to_tf32(x, rounding=0x1000):
    """Keeps 11 significant bits. A `rounding` of 0 cuts the rest off."""
    x = tf.convert_to_tensor(x)
    if x.dtype != tf.float32:
        return x
    bits = tf.bitwise.bitwise_and(tf.bitcast(tf.stop_gradient(x), tf.int32) + rounding, ~0x1FFF)
    change = tf.where(tf.math.is_finite(x), tf.bitcast(bits, tf.float32) - x, 0)
    return x + tf.stop_gradient(change)


@contextlib.contextmanager
def simulated_tf32(rounding=0x1000):
    """Every matmul that is run or traced inside, a gradient's too, rounds its operands."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("mat_mul", "batch_mat_mul_v2"):

            def rounded(a, b, *args, matmul=getattr(gen_math_ops, name), **kwargs):  # noqa: B008
                return matmul(to_tf32(a, rounding), to_tf32(b, rounding), *args, **kwargs)

            patch.setattr(gen_math_ops, name, rounded)
        yield


@contextlib.contextmanager
def gpu_route():
    """Small inputs take the forms that are meant for large and wide ones."""
    with pytest.MonkeyPatch.context() as patch, tf_normops.for_device("GPU"):
        patch.setattr("tf_normops._ops.mining.has_few_differences", lambda *_: False)
        patch.setattr("tf_normops._ops.pairwise_distance._WIDEST_FOR_DIFFERENCES", -1)
        patch.setattr("tf_normops._stock.logsumexp._FEW_LOGITS", -1)
        yield
