"""Where TensorFlow has a GPU, every op gives there what it gives on the CPU."""

import numpy as np
import pytest
import tensorflow as tf
from harness import eagerly, with_gradients
from op_table import OPS
from reference import DTYPES

import tf_normops
from tf_normops._runtime.devices import problem_on
from tf_normops._runtime.op import OPS as RECORDS

pytestmark = [pytest.mark.full, pytest.mark.gpu]


def test_tensorflow_sees_the_gpu_and_the_kernels_run_on_it():
    """Otherwise the comparisons would pass through the stock forms."""
    gpus = tf.config.list_logical_devices("GPU")
    trials = [record.trial for record in RECORDS.values() if record.trial]
    assert gpus and not any(problem_on(gpu, trial) for gpu in gpus for trial in trials)
    compiled = tf.function(tf_normops.l2_normalize, jit_compile=True)
    program = compiled.experimental_get_compiler_ir(tf.ones(2))("optimized_hlo", gpus[0].name)
    assert "Normops>" in program


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [eagerly, tf.function, tf.function(jit_compile=True)])
def test_gpu_agrees_with_cpu(name, dtype, mode):
    """TF32 is on, as it is for users."""
    op = OPS[name]
    inputs = op.inputs(dtype)
    with tf.device("CPU"):
        upstream = [op.function(*inputs) + 1]
        expected = with_gradients(op.function, inputs, upstream)
    with tf.device("GPU"):
        assert "GPU" in op.function(*inputs).backing_device
        results = with_gradients(op.function, inputs, upstream, mode)
    tolerance = 2e-2 if "16" in dtype else 1e-4
    if dtype == "float32" and op.coarse_under_tf32:
        tolerance = 5e-3
    for result, value in zip(results, expected, strict=True):
        result, value = result.astype(float), value.astype(float)
        np.testing.assert_allclose(result, value, tolerance, tolerance * np.abs(value).max())


def test_xla_refuses_a_cpu_kernel_and_names_the_remedy():
    search = tf.function(lambda x: tf_normops.nearest_neighbors(x, metric="dot"), jit_compile=True)
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match="for_device")
    with tf_normops.for_device("CPU"), tf.device("GPU"), refusal:
        search(tf.eye(3))
