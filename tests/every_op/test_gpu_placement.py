"""Without XLA, a GPU's graph must not send a large tensor through the host.

TensorFlow's registry says which ops lack a GPU kernel, and which kernels keep a tensor in the
host's memory, as most do for int32. That needs no card.
"""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_normops
from tf_normops import losses

LARGE_BYTES, BATCH, KEYS = 2**19, 4096, 2**18
# The runtime rewrites these, or they move no data.
FREE = {"Placeholder", "Const", "Identity", "IdentityN", "StopGradient", "Assert", "EnsureShape"}
FREE |= {"Reshape", "ExpandDims", "Squeeze", "Shape", "ShapeN", "Size", "Rank"}


@functools.cache
def gpu_kernels(op_type):
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]


def tensors_on_the_host(op):
    def fits(constraint):
        values, allowed = tf.nest.flatten(op.get_attr(constraint.name)), constraint.allowed_values
        return all(v in (list(allowed.list.s) or map(tf.DType, allowed.list.type)) for v in values)

    usable = [kernel for kernel in gpu_kernels(op.type) if all(map(fits, kernel.constraint))]
    if not usable:
        return [*op.inputs, *op.outputs]
    kernel = min(usable, key=lambda kernel: (kernel.device_type != "GPU", -kernel.priority))
    found = []
    for arguments, tensors in [
        (op.op_def.input_arg, op.inputs),
        (op.op_def.output_arg, op.outputs),
    ]:
        rest = iter(tensors)
        for argument in arguments:
            count = op.get_attr(argument.number_attr) if argument.number_attr else 1
            count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
            own = [next(rest) for _ in range(count)]
            found += own if argument.name in kernel.host_memory_arg else []
    return found


def is_large(tensor):
    sizes = [size or 1 for size in tensor.shape] if tensor.shape.rank else []
    return math.prod(sizes) * tensor.dtype.size >= LARGE_BYTES


def host_transfers(graph):
    for op in graph.get_operations():
        functions = [f.name for a in op.node_def.attr.values() for f in (a.func, *a.list.func)]
        if any(functions):
            for name in filter(None, functions):
                owner = graph
                while not owner._is_function(name):
                    owner = owner.outer_graph
                yield from host_transfers(owner._get_function(name).graph)
        elif op.type not in FREE and any(map(is_large, tensors_on_the_host(op))):
            yield f"{op.type} {op.name}"


def transfers_of(function, *specs):
    def step(x, *others):
        return tf.gradients(tf.nest.flatten(function(x, *others))[0], x)

    if not gpu_kernels("MatMul"):
        pytest.skip("this TensorFlow has no GPU kernels")
    with tf_normops.for_device("GPU"):
        traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    return list(host_transfers(traced.graph))


POINTS, LABELS = tf.TensorSpec([BATCH, 128]), tf.TensorSpec([BATCH], tf.int32)


def test_the_check_finds_a_sum_of_int32():
    def count(x):
        return x * tf.cast(tf.reduce_sum(tf.cast(x > 0, tf.int32)), x.dtype)

    assert [name.split()[0] for name in transfers_of(count, POINTS)] == ["Sum"]


@pytest.mark.parametrize(
    "loss",
    [
        losses.triplet_hard_loss,
        losses.triplet_semihard_loss,
        losses.lifted_struct_loss,
        losses.supcon_loss,
    ],
)
def test_losses(loss):
    assert transfers_of(lambda x, labels: loss(labels, x), POINTS, LABELS) == []


def test_the_search_among_the_queries():
    assert transfers_of(lambda x: tf_normops.nearest_neighbors(x, None, 10, "dot"), POINTS) == []


@pytest.mark.parametrize("exclude", [tf.TensorSpec, tf.RaggedTensorSpec])
def test_a_filtered_index(exclude, monkeypatch):
    index = tf_normops.layers.NearestNeighbors()
    index.add(np.ones((9, 128)), attributes=np.zeros((9, 1), int))
    read = index._store.columns_for_search

    def with_known_rows(has_where):
        """The variables hide their sizes from a trace."""
        columns = read(has_where)
        for column in columns:
            if column is not None and column.shape.rank:
                column.set_shape([KEYS, *column.shape[1:]])
        return columns

    monkeypatch.setattr(index._store, "columns_for_search", with_known_rows)
    filters = (
        exclude([BATCH, 100 if exclude is tf.TensorSpec else None], tf.int64),
        tf.TensorSpec([BATCH, 1], tf.int64),
    )
    assert transfers_of(index, POINTS, *filters) == []
