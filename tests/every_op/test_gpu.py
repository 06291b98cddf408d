"""Where TensorFlow has a GPU, every op gives there what it gives on the CPU."""

import numpy as np
import pytest
import tensorflow as tf
from harness import eagerly, with_gradients
from op_table import every_op
from reference import DTYPES

import tf_normops
from tf_normops._runtime.devices import problem_on

pytestmark = pytest.mark.gpu


def test_tensorflow_sees_the_gpu_and_the_kernels_run_on_it():
    """Otherwise the comparisons would pass through the stock forms."""
    gpus = tf.config.list_logical_devices("GPU")
    assert gpus and [problem_on(gpu) for gpu in gpus] == [None] * len(gpus)
    compiled = tf.function(tf_normops.l2_normalize, jit_compile=True)
    program = compiled.experimental_get_compiler_ir(tf.ones(2))("optimized_hlo", gpus[0].name)
    assert "Normops>" in program


@every_op
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [eagerly, tf.function, tf.function(jit_compile=True)])
def test_gpu_agrees_with_cpu(op, dtype, mode):
    tf.config.experimental.enable_tensor_float_32_execution(False)
    inputs = op.inputs(dtype)
    with tf.device("CPU"):
        upstream = [op.function(*inputs) + 1]
        expected = with_gradients(op.function, inputs, upstream)
    with tf.device("GPU"):
        assert "GPU" in op.function(*inputs).backing_device
        results = with_gradients(op.function, inputs, upstream, mode)
    tolerance = 2e-2 if "16" in dtype else 1e-4
    for result, value in zip(results, expected, strict=True):
        result, value = result.astype(float), value.astype(float)
        np.testing.assert_allclose(result, value, tolerance, tolerance * np.abs(value).max())
