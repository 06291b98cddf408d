"""The choice of kernel or stock form beside an accelerator, for which the CPU stands in."""

import functools
import re
import warnings

import numpy as np
import pytest
import tensorflow as tf
from op_table import custom_ops, model_of_every_layer
from reference import normal

import tf_normops
from tf_normops._runtime import devices, library


def refuse(*_):
    raise tf.errors.InternalError(None, None, "CUDA driver version is insufficient")


@pytest.mark.parametrize(
    ("kind", "architectures", "launch", "problem"),
    [
        ("GPU", ["sm_90"], None, None),
        ("GPU", [], None, "built without CUDA.*pip install"),
        ("TPU", ["sm_90"], None, "no kernels for a TPU"),
        ("GPU", ["sm_90"], refuse, "driver version is insufficient.*pip install"),
        ("GPU", ["sm_90"], lambda *_: [tf.zeros(2)], r"gave \[0. 0.\]"),
    ],
)
def test_an_accelerator(monkeypatch, kind, architectures, launch, problem):
    model = model_of_every_layer()
    model.compile("sgd", "mse", jit_compile=True)
    listed = [*tf.config.list_logical_devices(), tf.config.LogicalDevice("/device:CPU:0", kind)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: listed)
    monkeypatch.setattr(library, "build_info", lambda: {"cuda_architectures": architectures})
    forgetful = functools.cache(devices._every_accelerator_has_kernel.__wrapped__)
    monkeypatch.setattr(devices, "_every_accelerator_has_kernel", forgetful)
    if launch:
        monkeypatch.setattr(library.ops, "normops_l2_normalize", launch)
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
    with tf.device("CPU"):
        assert devices.kernel_can_run(("CPU",))
