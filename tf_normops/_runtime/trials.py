"""Tries a CUDA kernel and its gradient on a small input, against the stock form on the CPU.

An old driver and a card that the build lacks both show at the first launch. That spoils nothing of
TensorFlow's, since the library has its own CUDA runtime.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

Result = TypeVar("Result")

Form = Callable[..., Sequence[tf.Tensor]]


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    shapes: Sequence[tuple[int, ...]]  # of the inputs, which are float32
    kernel: Form
    stock: Form

    def failure_on(self, device: str) -> str | None:
        expected = run_apart("CPU", self._results, self.stock)
        try:
            found = run_apart(device, self._results, self.kernel)
        except tf.errors.OpError as error:
            return f"failed ({error.message})"
        error_size = np.abs(found - expected).max()
        if error_size < 1e-3:
            return None
        return f"was off by {error_size:.1e}"

    def _results(self, form: Form) -> np.ndarray:
        """The first output and its gradients, in one array."""
        random = np.random.default_rng(0)
        inputs = [tf.constant(random.random(shape, np.float32)) for shape in self.shapes]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = form(*inputs)[0]
        upstream = random.random(tuple(output.shape), np.float32)
        gradients = tape.gradient(output, inputs, tf.constant(upstream))
        return np.concatenate([np.ravel(result) for result in (output, *gradients)])


def run_apart(device: str, function: Callable[..., Result], *args: Any) -> Result:
    """Eagerly, in a new thread, which is outside the caller's trace, tapes, strategy and scopes."""

    def run() -> Result:
        with context.eager_mode(), tf.device(device):
            return function(*args)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
