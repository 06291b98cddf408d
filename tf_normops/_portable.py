"""Decides when the functions use their stock-op forms."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator

import tensorflow as tf

from tf_normops._library import build_info

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Inside it, in this thread, everything traces to stock TensorFlow ops.

    Use it around an export for a runtime that lacks this package. A `tf.function` that was traced
    before is traced again, and its earlier trace is used again afterwards.
    """
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def in_portable_scope() -> bool:
    return _portable.get()


def use_stock_ops() -> bool:
    if _portable.get():
        return True
    # Run eagerly, an op without a kernel for its device simply moves to the CPU. A trace may be
    # compiled by XLA, where it cannot, and does not yet know where it will run.
    if tf.executing_eagerly():
        return False
    device = _device_without_kernels()
    if device is not None:
        _say_once(device)
    return device is not None


def _device_without_kernels() -> str | None:
    for device in tf.config.list_logical_devices():
        kind: str = device.device_type
        if kind == "GPU" and build_info()["cuda_architectures"]:
            continue
        if kind != "CPU" and not kind.startswith("XLA_"):
            return kind
    return None


@functools.cache
def _say_once(device: str) -> None:
    remedy = " To get them, reinstall where nvcc 12 or 13 is on PATH." if device == "GPU" else ""
    warnings.warn(
        f"This build of tf_normops has no kernels for the {device}, so traced functions use its "
        f"slower stock-op forms.{remedy}",
        stacklevel=1,
    )
