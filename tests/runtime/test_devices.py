"""The choice of kernel or stock form beside an accelerator, for which the CPU stands in."""

import contextlib
import functools
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from op_table import OPS, custom_ops, model_of_every_layer
from reference import normal
from tensorflow.python.framework import kernels

import tf_normops
from tf_normops import for_device, portable
from tf_normops._runtime import devices, library
from tf_normops._runtime.op import OPS as RECORDS

pytestmark = pytest.mark.full

SEARCH = {"Normops>SearchV2"}


def add_accelerator(monkeypatch, kind="GPU", architectures=("sm_90",)):
    accelerator = tf.config.LogicalDevice("/device:CPU:0", kind)
    monkeypatch.setattr(devices, "accelerators", lambda: [accelerator])
    monkeypatch.setattr(devices, "cuda_kernels", devices.CudaKernels())
    monkeypatch.setattr(library, "build_info", lambda: {"cuda_architectures": architectures})


def refuse(*_, **__):
    raise tf.errors.InternalError(None, None, "CUDA driver version is insufficient")


@pytest.mark.parametrize(
    ("kind", "architectures", "launch", "problem"),
    [
        ("GPU", ["sm_90"], None, None),
        ("GPU", [], None, "built without CUDA.*pip install"),
        ("TPU", ["sm_90"], None, "no kernels for a TPU"),
        ("GPU", ["sm_90"], refuse, "driver version is insufficient.*pip install"),
    ],
)
def test_an_accelerator(monkeypatch, kind, architectures, launch, problem):
    model = model_of_every_layer()
    model.compile("sgd", "mse", jit_compile=True)
    add_accelerator(monkeypatch, kind, architectures)
    if launch:
        monkeypatch.setattr(library.ops, "normops_cross_channel_norm", launch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The trial is launched from inside this trace.
        concrete = tf.function(model).get_concrete_function(tf.TensorSpec((2, 4, 3)))
        history = model.fit(normal((8, 4, 3), "float32"), np.zeros(8), epochs=2, verbose=0).history
        np.testing.assert_allclose(tf_normops.l2_normalize(tf.constant([3.0, 4])), [0.6, 0.8], 1e-6)
    assert history["loss"][1] < history["loss"][0]
    assert bool(custom_ops(concrete)) == (problem is None)
    messages = [str(item.message) for item in caught if "tf_normops runs" in str(item.message)]
    assert [bool(re.search(problem, text)) for text in messages] == [True] * bool(problem)

    # An op that has a CPU kernel alone must not draw the batch off the device.
    mining = tf.function(lambda x: tf_normops.losses.triplet_hard_loss([0, 0, 1], x))
    found = custom_ops(mining.get_concrete_function(tf.TensorSpec((3, 2))))
    assert found == (set() if problem else {"Normops>PairwiseDistance"})


@pytest.mark.parametrize(
    ("faulty", "op"),
    [
        ("L2Normalize", "l2_normalize"),
        ("L2NormalizeGrad", "l2_normalize"),
        ("CrossChannelNormGrad", "cross_channel_norm"),
        ("SquaredL2DistanceGrad", "squared_l2_distance"),
        ("L2Distance", "l2_distance"),
        ("CosineSimilarity", "cosine_similarity"),
        ("PairwiseDistance", "pairwise_distance"),
        ("PairwisePull", "pairwise_distance"),
        ("NearestNeighbors", "nearest_neighbors"),
    ],
)
def test_each_family_of_kernels_is_tried_before_its_first_use(monkeypatch, faulty, op):
    record = RECORDS[f"Normops>{faulty}"]
    raw = record.raw

    def doubled(*arguments, **keywords):
        return tf.nest.map_structure(
            lambda x: x * 2 if x.dtype.is_floating else x, raw(*arguments, **keywords)
        )

    add_accelerator(monkeypatch)
    monkeypatch.setattr(library.ops, record._raw_name, doubled)
    with pytest.warns(UserWarning, match=r"a trial of \w+ was off by"):
        assert not custom_ops(
            tf.function(OPS[op].function).get_concrete_function(*OPS[op].inputs())
        )


def search(x):
    return tf_normops.nearest_neighbors(x, metric="dot")


def traced(function=search, width=64):
    """Each call makes a new trace."""
    fresh = tf.function(lambda x: function(x), autograph=False)
    return custom_ops(fresh.get_concrete_function(tf.TensorSpec([9, width])))


def test_a_device_spec_is_a_device_scope_too():
    def targets_cpu(kind):
        with tf.device(tf.DeviceSpec(device_type=kind, device_index=0)):
            seen.append(devices.current_target().kind == "CPU")

    seen = []
    for kind in ("CPU", "GPU"):
        tf.function(targets_cpu).get_concrete_function(kind)
    assert seen == [True, False]


@pytest.mark.parametrize("gpu_host", [False, True])
def test_the_choice_follows_for_device_then_tf_device_then_the_machine(monkeypatch, gpu_host):
    def under(device, function=search):
        return functools.partial(_inside, device, function)

    if gpu_host:
        add_accelerator(monkeypatch)
    assert traced() == (set() if gpu_host else SEARCH)
    for device, expected in (("cpu", SEARCH), ("Gpu", set())):
        other = "GPU" if device == "cpu" else "CPU"
        assert traced(under(device)) == expected
        assert traced(under(other, under(device))) == expected
        assert traced(under(device, under("/job:localhost", tf.function(search)))) == expected
        with for_device(device):
            assert traced() == traced(under(other)) == expected
    with tf.device("CPU"):
        assert devices.current_target().kind == "CPU" and traced() == SEARCH

    in_pipeline = []
    inner = tf.function(lambda x: in_pipeline.append(devices.current_target().kind == "CPU") or x)
    tf.data.Dataset.range(3).map(lambda x: inner(x))
    assert in_pipeline == [True]


def _inside(device, function, x):
    with tf.device(device):
        return function(x)


def test_traces_are_kept_apart_and_the_scopes_combine_in_either_order():
    function = tf.function(lambda x: search(tf_normops.l2_normalize(x)))

    def trace(*scopes):
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            return function.get_concrete_function(tf.TensorSpec([9, 64]))

    before, for_gpu = trace(), trace(for_device("GPU"))
    assert custom_ops(before) - custom_ops(for_gpu) == SEARCH and custom_ops(for_gpu)
    both = trace(portable(), for_device("GPU"))
    assert not custom_ops(both) and both is trace(for_device("GPU"), portable())
    assert both is not trace(portable()) and trace() is before
    with pytest.raises(ValueError, match="device is 'TPU'"):
        trace(for_device("TPU"))


def test_a_gpu_host_exports_the_screen_for_cpus(monkeypatch, tmp_path):
    add_accelerator(monkeypatch)
    index, queries = tf_normops.layers.NearestNeighbors(2), keras.Input((64,))
    index.add(normal((50, 64), "float32"))
    model = keras.Model(queries, index(queries))
    model.predict(np.ones((1, 64)), verbose=0)
    with for_device("CPU"):
        model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    assert custom_ops(served.signatures["serving_default"]) == SEARCH


@pytest.mark.parametrize(
    "function",
    [
        tf_normops.nearest_neighbors,
        lambda x: tf_normops.losses.triplet_hard_loss(np.arange(9) // 3, x),
        lambda x: tf_normops.losses.lifted_struct_loss(np.arange(9) // 3, x),
    ],
)
def test_a_gpu_takes_differences_only_of_narrow_points(function):
    with for_device("GPU"):
        assert traced(function, 32) and not traced(function, 33)


@pytest.mark.parametrize("name", ["Search", "MiningLoss", "PairwiseLogSumExpGrad"])
def test_xla_on_a_gpu_has_a_refusal_for_a_cpu_kernel(name):
    """It takes a card to raise it, as tests/every_op/test_gpu.py does."""
    registered = kernels.get_registered_kernels_for_op(f"Normops>{name}").kernel
    assert {kernel.device_type for kernel in registered} == {"CPU", "XLA_CPU_JIT", "XLA_GPU_JIT"}
