"""Which kind of device a call is for, and whether an op's kernel can run there."""

import dataclasses
import functools
import warnings

import tensorflow as tf
from tensorflow.python.eager import context

from tf_normops._runtime import library, remedies
from tf_normops._runtime.scopes import current_scope
from tf_normops._runtime.targets import CPU, GPU, Target
from tf_normops._runtime.tracing import tracing_for_xla
from tf_normops._runtime.trials import Trial


@functools.cache
def accelerators() -> list[tf.config.LogicalDevice]:
    devices = tf.config.list_logical_devices()
    return [device for device in devices if not device.device_type.startswith(("CPU", "XLA_"))]


def _placed_target() -> Target:
    """That of the device on which TensorFlow would place an op here."""
    device_type = _device_scope_type()
    if device_type:
        return CPU if device_type == "CPU" else GPU
    return GPU if accelerators() else CPU


def current_target() -> Target:
    """That of `for_device`; or else of a `tf.device` scope; or else of this machine."""
    scope = current_scope()
    target = scope.target or _placed_target()
    if tf.executing_eagerly():
        return target
    return dataclasses.replace(target, under_xla=tracing_for_xla(), is_export=scope.portable)


def kernel_can_run(trial: Trial | None) -> bool:
    """`trial` tries the op's CUDA kernel, and is None for an op that has only a CPU kernel."""
    scope = current_scope()
    if library.ops is None or scope.portable:
        return False
    is_for_cpu = (scope.target or _placed_target()).kind == "CPU"
    if trial is None:
        # On an accelerator the op would draw its tensors to the host, and under XLA it would fail.
        return is_for_cpu
    if is_for_cpu and scope.target and tf.executing_eagerly():
        # for_device places nothing, so an eager call that suits a CPU may yet run on a GPU.
        is_for_cpu = _placed_target() is CPU
    return is_for_cpu or cuda_kernels.are_trusted(trial)


class CudaKernels:
    """Each family of kernels is tried before its first use. Once one has failed, none is used."""

    def __init__(self) -> None:
        self._passed: set[Trial] = set()
        self._failed = False

    def are_trusted(self, trial: Trial) -> bool:
        if trial in self._passed or self._failed:
            return not self._failed
        for device in accelerators():
            if problem := problem_on(device, trial):
                self._failed = True
                message = f"tf_normops runs on its slower stock-op forms on {device.name}, because "
                warnings.warn(message + problem, stacklevel=1)
                return False
        self._passed.add(trial)
        return True


cuda_kernels = CudaKernels()


def problem_on(device: tf.config.LogicalDevice, trial: Trial) -> str | None:
    """Why the kernels of this trial cannot run on this accelerator, if they cannot."""
    if device.device_type != "GPU":
        return f"it has no kernels for a {device.device_type}."
    remedy = remedies.rebuild("an nvcc 12 that is no newer than the driver")
    if not library.build_info()["cuda_architectures"]:
        return f"it was built without CUDA. {remedy}"
    if not _is_local(device.name):  # each worker tries its own
        return None
    failure = trial.failure_on(device.name)
    return failure and f"a trial of {trial.name} {failure}. {remedy}"


def _is_local(device: str) -> bool:
    """Whether it belongs to this process, and not to another worker of a cluster."""
    spec = tf.DeviceSpec.from_string(device)
    own = tf.DeviceSpec.from_string(context.context().host_address_space())
    return spec.job is None or (spec.job, spec.task) == (own.job, own.task)


def _device_scope_type() -> str | None:
    """The type of device, such as "CPU", of the innermost tf.device scope that names one.

    A function that is being traced for tf.data counts as a scope of the CPU.
    """
    if tf.executing_eagerly():
        graph = None
    else:
        graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        for scope in graph._device_function_stack.peek_objs():
            spec = scope.raw_string  # which holds a DeviceSpec, if the scope was given one
            if isinstance(spec, str):
                spec = tf.DeviceSpec.from_string(spec)
            if spec is not None and spec.device_type:
                return str(spec.device_type)
        if getattr(graph, "name", "").startswith("Dataset_"):
            return "CPU"
        graph = getattr(graph, "outer_graph", None)
    eager_type: str | None = context.context().device_spec.device_type
    return eager_type
