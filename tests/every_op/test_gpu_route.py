"""Every op by the forms that a GPU takes, against the CPU's."""

import numpy as np
import pytest
import tensorflow as tf
from gpu_route import gpu_route, simulated_tf32
from harness import eagerly, with_gradients
from op_table import OPS, REROUTED, custom_ops, every_op, long_sweep
from test_derivatives import gradient_of

from tf_normops._runtime.op import OPS as RECORDS

pytestmark = pytest.mark.full


def traced(op):
    inputs = op.inputs("float32")
    return tf.function(gradient_of(op.function), autograph=False).get_concrete_function(*inputs)


@pytest.mark.kernels
@every_op
def test_no_cpu_kernel_is_traced(op):
    on_cpu = custom_ops(traced(op))
    with gpu_route():
        on_gpu = custom_ops(traced(op))
    # An op that has a CUDA kernel has a trial of it, unless it serves only for a gradient.
    assert all(RECORDS[name].gpu_trial for name in on_gpu if not name.endswith(("Grad", "Pull")))
    assert (on_cpu != on_gpu) == op.rerouted


@pytest.mark.parametrize("name", REROUTED)
@pytest.mark.parametrize("mode", [eagerly, tf.function], ids=["eager", "graph"])
def test_values_and_gradients_under_tf32(name, mode):
    op = OPS[name]
    inputs = op.inputs("float32")
    upstream = [op.function(*inputs) + 1]
    expected = with_gradients(op.function, inputs, upstream)
    with gpu_route(), simulated_tf32():
        results = with_gradients(op.function, inputs, upstream, mode)
    coarse = op.coarse_under_tf32
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(
            result, value, 0, (5e-3 if coarse else 1e-5) * np.abs(value).max()
        )


@long_sweep(REROUTED)
def test_second_order_forward_mode_and_batching(op):
    inputs, tangents, batch = op.inputs(), op.inputs(seed=5), op.inputs(batch=(2,))

    def mapped(*inputs):
        # The stock form of `exclude` has one op that TensorFlow batches by a loop.
        may_loop = "exclude" in op.extras
        return tf.vectorized_map(lambda row: op.function(*row), inputs, may_loop)

    def everything():
        with tf.autodiff.ForwardAccumulator(inputs, tangents) as accumulator:
            output = op.function(*inputs)
        second = gradient_of(gradient_of(op.function))(*inputs)
        return accumulator.jvp(output), second, gradient_of(mapped)(*batch)

    expected = everything()
    with gpu_route():
        found = tf.function(everything, autograph=False)()
    for result, value in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, value, 1e-9, 1e-11)
