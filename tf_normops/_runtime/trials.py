"""Tries a CUDA kernel and its gradient on a small input, against the stock form on the CPU.

An old driver and a card that the build lacks both show at the first launch. That spoils nothing of
TensorFlow's, since the library has its own CUDA runtime.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_normops._runtime.private_api import eager_mode

Form = Callable[..., Sequence[tf.Tensor]]


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    shapes: Sequence[tuple[int, ...]]  # of the inputs, which are float32
    kernel: Form
    stock: Form

    def failure_on(self, device: str) -> str | None:
        # A new thread is outside the caller's trace, tapes and strategy.
        with ThreadPoolExecutor(1) as thread:
            expected = thread.submit(self._results, self.stock, "CPU").result()
            try:
                found = thread.submit(self._results, self.kernel, device).result()
            except tf.errors.OpError as error:
                return f"failed ({error.message})"
        error_size = np.abs(found - expected).max()
        if error_size < 1e-3:
            return None
        return f"was off by {error_size:.1e}"

    def _results(self, form: Form, device: str) -> np.ndarray:
        """The first output and its gradients, in one array."""
        random = np.random.default_rng(0)
        with eager_mode(), tf.device(device):
            inputs = [tf.constant(random.random(shape, np.float32)) for shape in self.shapes]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                output = form(*inputs)[0]
            upstream = random.random(tuple(output.shape), np.float32)
            gradients = tape.gradient(output, inputs, tf.constant(upstream))
            return np.concatenate([np.ravel(result) for result in (output, *gradients)])
