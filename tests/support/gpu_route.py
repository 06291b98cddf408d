"""Runs on the CPU what a GPU would run, with its matmuls as coarse as a GPU's."""

import contextlib
import dataclasses

import pytest
import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from tf_normops._runtime import targets
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.scopes import for_target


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


def gpu_route():
    """Small inputs take the forms that are meant for large and wide ones."""
    limits = {"max_mined_differences": -1, "max_width_for_differences": -1, "max_kept_logits": -1}
    return for_target(dataclasses.replace(targets.GPU, **limits))


def with_limits(**changes):
    """The current target, with some of its fields changed."""
    return for_target(dataclasses.replace(current_target(), **changes))
