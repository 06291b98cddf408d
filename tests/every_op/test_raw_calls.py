"""Every registered op is reached from the table, and checks the shapes of its own inputs."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from op_table import OPS
from tensorflow.python.framework import kernels

from tf_normops._runtime.op import OPS as RECORDS

REGISTERED = sorted(
    {k.op for k in kernels.get_all_registered_kernels().kernel if k.op.startswith("Normops>")}
)


@functools.cache
def raw_calls():
    """For each type of op, a node and its inputs' values, from the table's forward and backward."""
    nodes = {}

    @tf.function(autograph=False)
    def run_all():
        for op in OPS.values():
            inputs = op.inputs()
            tf.gradients(op.function(*inputs), inputs)
        # The table has no place for a ragged result, nor for the ops that others have replaced.
        x, limit = OPS["nearest_neighbors"].inputs()[1], tf.constant(99, tf.int64)
        RECORDS["Normops>NeighborsWithin"].raw(
            x, x, x[0, 0] ** 2 + 1, limit, tf.zeros([30, 0], tf.int32), True, "euclidean"
        )
        graph = tf.compat.v1.get_default_graph()
        for node in graph.get_operations():
            if node.type == "Normops>MiningLossV2":
                RECORDS["Normops>MiningLoss"].raw(*node.inputs, "hard", "euclidean")
            if node.type == "Normops>SearchV2" and node.inputs[4].shape[1]:
                RECORDS["Normops>Search"].raw(*node.inputs[:9], False, "dot")
        for node in graph.get_operations():
            # What was measured holds only for the x that it came from.
            is_measured = "num_measured" in node.node_def.attr and node.get_attr("num_measured")
            if node.type.startswith("Normops>") and not is_measured:
                nodes.setdefault(node.type, node)
        return {name: list(node.inputs) for name, node in nodes.items()}

    return {name: (nodes[name], inputs) for name, inputs in run_all().items()}


def test_every_registered_op_has_a_record_and_is_in_the_table():
    assert REGISTERED == sorted(RECORDS) == sorted(raw_calls())


def reshaped(tensor):
    """With an axis more, with none, and with each axis shorter, empty and longer."""
    yield tensor[None]
    if tensor.shape.rank:
        yield tf.zeros([], tensor.dtype)
    for axis, size in enumerate(tensor.shape):
        for count in {max(size - 1, 0), 0, size + 1} - {size}:
            shape = [count if i == axis else other for i, other in enumerate(tensor.shape)]
            yield tf.constant(np.resize(tensor.numpy(), shape), tensor.dtype)


@pytest.mark.parametrize("name", REGISTERED)
def test_a_reshaped_input_is_refused_or_gives_what_the_stock_form_gives(name):
    node, valid = raw_calls()[name]

    @tf.function(input_signature=[[tf.TensorSpec(None, t.dtype) for t in valid]], autograph=False)
    def kernel(inputs):
        dtypes, attrs = [output.dtype for output in node.outputs], dict(node.node_def.attr)
        return list(
            tf.compat.v1.get_default_graph().create_op(name, inputs, dtypes, attrs=attrs).outputs
        )

    kernel(valid)
    refusals = 0
    for i, tensor in enumerate(valid):
        for changed in reshaped(tensor):
            inputs = [*valid[:i], changed, *valid[i + 1 :]]
            try:
                results = kernel(inputs)
            except tf.errors.InvalidArgumentError as error:
                assert "but" in error.message
                refusals += 1
                continue
            expected = RECORDS[name].stock_form_of(node)(*inputs)
            for result, value in zip(results, expected, strict=False):
                np.testing.assert_allclose(result, value, 1e-9, 1e-12, err_msg=f"{i}: {changed}")
    assert refusals
