"""Describes the installation, holds every op on every device to its stock form, and times a few."""

import contextlib
import functools
import platform
import timeit
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from tf_normops import losses
from tf_normops._ops.normalization.l2_normalize import L2_NORMALIZE
from tf_normops._runtime.call_stack import Caller
from tf_normops._types import Tensors

# Each takes two matrices of one shape.
Check = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_LENGTH = 128


@functools.cache
def _index() -> tf_normops.layers.NearestNeighbors:
    with tf.init_scope():
        index = tf_normops.layers.NearestNeighbors(3, "dot")
        index.add(_points(2048, seed=2))
    return index


def _in_fours(x: tf.Tensor) -> np.ndarray:
    return np.arange(x.shape[0]) // 4


def _distances_within(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf_normops.neighbors_within(x, y, radius=15.0)[0].flat_values


CHECKS: dict[str, Check] = {
    "l2_normalize": lambda x, _: tf_normops.l2_normalize(x),
    "cross_channel_norm": lambda x, y: tf_normops.cross_channel_norm(x, y[0]),
    "layer_norm": lambda x, y: tf_normops.layer_norm(x, y[0], y[1]),
    "rms_norm": lambda x, y: tf_normops.rms_norm(x, y[0]),
    "group_norm": lambda x, y: tf_normops.group_norm(x, 8, y[0], y[1]),
    "batch_norm": lambda x, y: tf_normops.batch_norm(x, y[0], y[1], activation="silu"),
    "squared_l2_distance": tf_normops.squared_l2_distance,
    "l2_distance": tf_normops.l2_distance,
    "cosine_similarity": tf_normops.cosine_similarity,
    "pairwise_distance": tf_normops.pairwise_distance,
    "nearest_neighbors": lambda x, y: tf_normops.nearest_neighbors(x, y, 3)[0],
    "neighbors_within": lambda x, y: x[0, 0] + _distances_within(x, y),
    "layers.NearestNeighbors": lambda x, _: _index()(x)[0],
    "pairwise_logsumexp": lambda x, y: tf_normops.pairwise_logsumexp(x, y, 0.1),
    "info_nce_loss": losses.info_nce_loss,
    "triplet_semihard_loss": lambda x, _: losses.triplet_semihard_loss(_in_fours(x), x),
}
_NOT_UNDER_XLA = ("neighbors_within",)
_TIMED = ("cross_channel_norm", "pairwise_distance", "triplet_semihard_loss")


def _points(rows: int, seed: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(seed).standard_normal((rows, _LENGTH), np.float32))


def _step(check: Check, rows: int, stock: bool = False, xla: bool = False) -> Callable[[], Tensors]:
    """The result and its gradients, as arrays."""

    @tf.function(jit_compile=xla, autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> Tensors:
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            result = check(x, y)
        gradients = tape.gradient(result, [x, y], tf.cos(result), unconnected_gradients="zero")
        return [result, *map(tf.convert_to_tensor, gradients)]

    inputs = [_points(rows, seed) for seed in (0, 1)]
    with (tf_normops.portable if stock else contextlib.nullcontext)():
        traced = step.get_concrete_function(*inputs)
    return lambda: [tensor.numpy() for tensor in traced(*inputs)]


def _verdict(run: Callable[[], Tensors], expected: Tensors, tolerance: float) -> str:
    try:
        pairs = zip(run(), expected, strict=True)
    except tf.errors.OpError as error:
        return f"FAILED ({error.message})"
    worst = np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs])
    if worst < tolerance:
        return "ok"
    return f"FAILED (off by {worst:.1e})"


def _milliseconds(run: Callable[[], Tensors]) -> str:
    return f"{1e3 * min(timeit.repeat(run, number=1, repeat=10)):.2f} ms"


def _check_device(device: str) -> bool:
    passed = True
    for name, check in CHECKS.items():
        # A GPU's softmax is only as fine as its matmul, which by default has TF32's 11 bits.
        if name in ("pairwise_logsumexp", "info_nce_loss") and "CPU" not in device:
            tolerance = 1e-2
        else:
            tolerance = 1e-3
        with tf.device("CPU"):
            expected = _step(check, 32, stock=True)()
        with tf.device(device):
            modes = ["graph"] if name in _NOT_UNDER_XLA else ["graph", "XLA"]
            verdicts = {
                mode: _verdict(_step(check, 32, xla=mode == "XLA"), expected, tolerance)
                for mode in modes
            }
        print(f"  {name:24}", ", ".join(f"{mode} {verdict}" for mode, verdict in verdicts.items()))
        passed &= set(verdicts.values()) == {"ok"}
    with tf.device(device):
        for name in _TIMED:
            ours, stock = (_milliseconds(_step(CHECKS[name], 1024, s)) for s in (False, True))
            print(f"  {name:24} 1024 x {_LENGTH} with gradients: {ours}; stock form {stock}")
    return passed


def _check_callers() -> bool:
    missing = [f"{caller.module}.{caller.function}" for caller in Caller if caller.is_missing()]
    verdict = f"FAILED (changed or gone: {', '.join(missing)})" if missing else "ok"
    print(f"The frameworks' functions that are sought on the call stack: {verdict}")
    return not missing


def report() -> bool:
    """Prints it all, and returns whether every check passed."""
    tf.get_logger().setLevel("ERROR")  # every check is a new trace, which TensorFlow would warn of
    print(
        f"tf_normops {tf_normops.__version__}, TensorFlow {tf.__version__}, Keras "
        f"{keras.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    print(tf_normops.build_info())
    print("TF32:", tf.config.experimental.tensor_float_32_execution_enabled())
    for gpu in tf.config.list_physical_devices("GPU"):
        print(gpu.name, tf.config.experimental.get_device_details(gpu))
    passed = _check_callers()
    for device in tf.config.list_logical_devices():
        with tf.device(device.name):
            forms = "kernels" if L2_NORMALIZE.kernel_can_run() else "stock forms"
        print(f"{device.name}, by {forms}:")
        passed &= _check_device(device.name)
    print("All checks passed." if passed else "Some checks FAILED.")
    return passed
