"""Whether an op's kernel can run where the caller's tensors are."""

import functools
import warnings

import tensorflow as tf

from tf_normops._runtime import library
from tf_normops._runtime.portable import in_portable_scope
from tf_normops._runtime.private_api import eager_scope_is_cpu


def kernel_can_run(devices: tuple[str, ...]) -> bool:
    """For an op that has a kernel on these kinds of device."""
    if in_portable_scope():
        return False
    # Eagerly, an op whose GPU kernel was not built moves to the CPU. One that has none by design
    # must not, since its stock form is faster there. A trace may be compiled by XLA, where no op
    # can move, and does not yet know where it will run.
    if tf.executing_eagerly() and ("GPU" in devices or eager_scope_is_cpu()):
        return True
    return _every_accelerator_has_kernel(devices)


@functools.cache
def _every_accelerator_has_kernel(devices: tuple[str, ...]) -> bool:
    kinds = {device.device_type for device in tf.config.list_logical_devices()}
    for kind in sorted(kind for kind in kinds - {"CPU"} if not kind.startswith("XLA_")):
        if kind in devices and library.build_info()["cuda_architectures"]:
            continue
        if "GPU" in devices:
            remedy = " To get them, reinstall where nvcc 12 or 13 is on PATH." * (kind == "GPU")
            warnings.warn(
                f"This build of tf_normops has no kernels for the {kind}, so traced functions use "
                f"its slower stock-op forms.{remedy}",
                stacklevel=1,
            )
        return False
    return True
