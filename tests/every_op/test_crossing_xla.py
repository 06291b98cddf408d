"""Traces that cross into XLA, or out of it. tests/layers/test_index_threads.py has the index's."""

import numpy as np
import pytest
import tensorflow as tf
from gpu_route import gpu_route
from op_table import OPS, long_sweep
from processes import run_forked

pytestmark = pytest.mark.full

some_ops = long_sweep(OPS, lambda op: "crossing XLA" in op.sampled_by)


def for_any_batch(op, **options):
    """The op as a tf.function of its inputs and its extras."""

    def spec(key, value):
        value = tf.constant(value)
        shape = [None, *value.shape[1:]] if key in op.batched else value.shape
        return tf.TensorSpec(shape, value.dtype)

    inputs = [spec(*item) for item in enumerate(op.inputs())]
    extras = {name: spec(name, value) for name, value in op.extras.items()}
    call = lambda inputs, extras: op.call(*inputs, **extras)  # noqa: E731
    return tf.function(call, [inputs, extras], autograph=False, **options)


def step_of(op, function):
    """The value and the gradients, on a batch from which a mask has dropped one more row."""

    def step(inputs, dropped):
        def masked(key, value):
            value = tf.convert_to_tensor(value)
            if key not in op.batched:
                return value
            longer = tf.concat([value, value[:1] + 1], 0)
            return tf.boolean_mask(longer, tf.range(longer.shape[0]) < longer.shape[0] - dropped)

        with tf.GradientTape() as tape:
            tape.watch(inputs)
            extras = {name: masked(name, value) for name, value in op.extras.items()}
            output = function([masked(*item) for item in enumerate(inputs)], extras)
            loss = tf.reduce_sum(tf.sin(output))
        return [output, *map(tf.convert_to_tensor, tape.gradient(loss, inputs))]

    return step


def check_step(op, function, jit_compile):
    arguments = op.inputs(), tf.constant(1)
    expected = step_of(op, lambda inputs, extras: op.call(*inputs, **extras))(*arguments)
    step = tf.function(step_of(op, function), jit_compile=jit_compile, autograph=False)
    for found, wanted in zip(step(*arguments), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-12)


@some_ops
def test_a_function_that_was_traced_plainly_is_compiled(op):
    with gpu_route():
        function = for_any_batch(op)
        function.get_concrete_function()
        check_step(op, function, jit_compile=True)


@some_ops
def test_a_compiled_function_gets_its_gradient_outside_xla(op):
    with gpu_route():
        check_step(op, for_any_batch(op, jit_compile=True), jit_compile=False)


def test_both_orders_from_the_first_call_of_a_process():
    run_forked(
        """
        import numpy as np, tensorflow as tf, tf_normops

        x = tf.random.normal((2, 9, 4), dtype=tf.float64)
        normalize = lambda x: tf_normops.group_norm(x, 2)
        masked = lambda x: tf.boolean_mask(x, x[0, :, 0] > -0.5, axis=1)
        for order in ([True, False], [False, True]):
            inner = tf.function(normalize, [tf.TensorSpec([2, None, 4], x.dtype)])
            steps = [tf.function(lambda x: inner(masked(x)), jit_compile=xla) for xla in order]
            for result in [step(x) for step in steps]:
                np.testing.assert_allclose(result, normalize(masked(x)), 1e-9)
            assert inner.experimental_get_tracing_count() == 2
        """
    )
