"""A loss or a layer with its gradients, as each framework runs it."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.common.timing import Runner
from tf_normops._plain_lines import with_gradients

tf.get_logger().setLevel("ERROR")  # every case is a new trace, which TensorFlow would warn of


def tf_step(
    loss: Callable[..., tf.Tensor], *arrays: np.ndarray, jit_compile: bool = False
) -> Runner:
    """Computes the mean loss and its gradient by each float array, and returns the first."""

    step = tf.function(with_gradients(loss), jit_compile=jit_compile, autograph=False)
    run = partial(step, *map(tf.constant, arrays))
    return lambda: run()[0]


def layer_step(
    function: Callable[[tf.Tensor], tf.Tensor],
    x: tf.Tensor,
    dy: tf.Tensor,
    weights: Sequence[tf.Variable] = (),
    jit_compile: bool = False,
) -> Runner:
    """Computes the output and all gradients, and returns that of x. A layer brings its weights."""
    weights = [*weights, *(weight.value for weight in getattr(function, "weights", []))]

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return [*tape.gradient(y, [x, *weights], dy), y]

    return lambda: step(x, dy)[0]


def traced(function: Callable[..., Any], *inputs: Any) -> Callable[..., Any]:
    """Its concrete function for such inputs, traced in the scopes that are open now.

    The wrapper hides optional arguments. TensorFlow would otherwise fail to match them at each
    call, and spend milliseconds on a message that prints the inputs and is then dropped.
    """
    return tf.function(lambda *inputs: function(*inputs)).get_concrete_function(*inputs)


def torch_step(loss: Callable[..., Any], *arrays: np.ndarray) -> Runner:
    import torch  # only the benchmarks that need it pay for the import

    def converted(array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":  # which PyTorch cannot take from NumPy
            return torch.tensor(np.float32(array)).bfloat16().requires_grad_()
        return torch.tensor(array, requires_grad=array.dtype.kind == "f")

    inputs = [converted(array) for array in arrays]
    floats = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*inputs), floats)[0]


# oneDNN's allocator keeps what a first call has freed, so that a second seems to need nothing.
MEMORY_SHOWS = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0"


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_growth(run: Runner) -> tuple[int, Any]:
    """The bytes that a second call adds to the process at its peak, and its result."""
    if not MEMORY_SHOWS:
        raise RuntimeError("to measure memory, set TF_ENABLE_ONEDNN_OPTS=0")
    run()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    result = run()
    return resident_bytes("VmHWM") - before, result
