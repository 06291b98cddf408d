"""Whether an op's kernel can run where the caller's tensors are."""

import functools
import warnings

import numpy as np
import tensorflow as tf

from tf_normops._runtime import library, remedies
from tf_normops._runtime.portable import in_portable_scope
from tf_normops._runtime.private_api import eager_mode, eager_scope_is_cpu, eager_tensor_facts


def kernel_can_run(devices: tuple[str, ...] = ("CPU", "GPU")) -> bool:
    """For an op that has a kernel on these kinds of device."""
    if library.ops is None or in_portable_scope():
        return False
    # An op that an accelerator cannot run would draw its tensors off that device, and under XLA
    # would fail. A trace does not yet know where it will run.
    return _every_accelerator_has_kernel(devices) or eager_scope_is_cpu()


def eager_floats(value: object) -> tuple[tf.DType, tuple[int, ...]] | None:
    """The dtype and shape of a float tensor that a kernel would run on at once, or else None."""
    facts = eager_tensor_facts(value)
    return facts if facts and kernel_can_run() else None


@functools.cache
def _every_accelerator_has_kernel(devices: tuple[str, ...]) -> bool:
    accelerators = [
        device
        for device in tf.config.list_logical_devices()
        if not device.device_type.startswith(("CPU", "XLA_"))
    ]
    if devices == ("CPU",):
        return not accelerators  # by design, and so without a warning
    for device in accelerators:
        if problem := problem_on(device):
            warnings.warn(
                f"tf_normops runs on its slower stock-op forms on {device.name}, because {problem}",
                stacklevel=1,
            )
            return False
    return True


def problem_on(device: tf.config.LogicalDevice) -> str | None:
    """Why the loaded kernels cannot run on this accelerator, if they cannot."""
    if device.device_type != "GPU":
        return f"it has no kernels for a {device.device_type}."
    remedy = remedies.rebuild("an nvcc 12 that is no newer than the driver")
    if not library.build_info()["cuda_architectures"]:
        return f"it was built without CUDA. {remedy}"
    # An old driver and a card that the build lacks both show at the first launch, and spoil nothing
    # of TensorFlow's, since the library has its own CUDA runtime.
    try:
        with eager_mode(), tf.device(device.name):
            unit = library.ops.normops_l2_normalize([3.0, 4.0], -1, 1, "0", "max_norm", [])[
                0
            ].numpy()
    except tf.errors.OpError as error:
        return f"a trial launch failed ({error.message}). {remedy}"
    if not np.allclose(unit, [0.6, 0.8]):
        return f"a trial launch gave {unit} for [0.6 0.8]. {remedy}"
    return None
