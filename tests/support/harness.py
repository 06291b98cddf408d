"""Runs the public functions forward and backward, and holds the results to the reference."""

import functools
import textwrap
from pathlib import Path

import numpy as np
import reference
import tensorflow as tf
from processes import run_forked
from reference import compute_dtype, normal, stored

import tf_normops
from tf_normops._runtime import library


def tensor(values, dtype):
    # Through NumPy: tf.cast would flush subnormals.
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(values, np.float64).astype(tf.as_dtype(dtype).as_numpy_dtype))


def eagerly(function):
    return function


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def with_unknown_ranks(step):
    def run(*inputs):
        specs = tf.nest.map_structure(lambda item: tf.TensorSpec(None, item.dtype), inputs)
        return tf.function(step, specs, autograph=False)(*inputs)

    return run


def with_gradients(function, inputs, output_gradients, mode=eagerly):
    """The outputs of `function`, then the gradients of its inputs, as arrays."""

    def step(inputs, output_gradients):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.nest.flatten(function(*inputs))
        return outputs + tape.gradient(outputs, inputs, output_gradients)

    return [result.numpy() for result in mode(step)(inputs, output_gradients)]


def run_l2(x, dy, dtype, axis=-1, epsilon=1e-12, mode="max_squared", dnorm=None, run=eagerly):
    def function(x):
        return tf_normops.l2_normalize(
            x, axis, epsilon, epsilon_mode=mode, return_norm=dnorm is not None
        )

    gradients, names = [tensor(dy, dtype)], ["y", "dx"]
    if dnorm is not None:
        gradients, names = [*gradients, tensor(dnorm, compute_dtype(dtype))], ["y", "norm", "dx"]
    results = with_gradients(function, [tensor(x, dtype)], gradients, run)
    return dict(zip(names, results, strict=True))


def run_cross_channel(x, scale, dy, dtype, axis=-1, epsilon=1e-6, mode="add_squared", run=eagerly):
    results = with_gradients(
        lambda x, scale: tf_normops.cross_channel_norm(x, scale, axis, epsilon, epsilon_mode=mode),
        [tensor(x, dtype), tensor(scale, compute_dtype(dtype))],
        [tensor(dy, dtype)],
        run,
    )
    return dict(zip(["y", "dx", "dscale"], results, strict=True))


def run_distance(x, y, dout, dtype, ddifference=None, run=eagerly):
    both = ddifference is not None
    results = with_gradients(
        lambda x, y: tf_normops.squared_l2_distance(x, y, return_difference=both),
        [tensor(x, dtype), tensor(y, dtype)],
        [tensor(gradient, dtype) for gradient in ([dout, ddifference] if both else [dout])],
        run,
    )
    names = ["out", "difference", "dx", "dy"] if both else ["out", "dx", "dy"]
    return dict(zip(names, results, strict=True))


def check_l2(
    x, dtype, axis=-1, epsilon=1e-12, mode="max_squared", dy=None, norm=False, run=eagerly
):
    x = stored(x, dtype)
    dy = normal(x.shape, dtype, 1) if dy is None else stored(dy, dtype)
    dnorm = None
    if norm:
        axes = None if axis is None else tuple(np.atleast_1d(axis).astype(int))
        dnorm = normal(np.sum(x * 0, axes, keepdims=True).shape, compute_dtype(dtype), 2)
    truths = reference.normalize(x, axis, epsilon, mode, dtype, dy=dy, dnorm=dnorm)
    reference.check_all(run_l2(x, dy, dtype, axis, epsilon, mode, dnorm, run), truths, dtype)


def check_cross_channel(
    x, dtype, axis=-1, epsilon=1e-6, mode="add_squared", dy=None, scale=None, run=eagerly
):
    x = stored(x, dtype)
    dy = normal(x.shape, dtype, 1) if dy is None else stored(dy, dtype)
    scale = normal(x.shape[axis], "float32", 2) if scale is None else scale
    scale = stored(scale, compute_dtype(dtype))
    truths = reference.normalize(x, axis, epsilon, mode, dtype, scale, dy)
    results = run_cross_channel(x, scale, dy, dtype, axis, epsilon, mode, run)
    reference.check_all(results, truths, dtype)


def _check_standardization(
    function, truths_of, x, dtype, weight_shape, weight_count, run, dy_size, activation=None
):
    x, wide = stored(x, dtype), compute_dtype(dtype)
    weights = [normal(weight_shape, wide, 2 + i) for i in range(weight_count)]
    if activation:  # so as to reach the kinks at -3, 3 and 6
        weights = [weight * 4 for weight in weights]
    if weight_count == 4:  # the last is a variance
        weights[3] = np.abs(weights[3])
    dy = stored(normal(x.shape, dtype, 1) * dy_size, dtype)
    dy = reference.clear_of_kinks(lambda dy: truths_of(x, *weights, dy), dy, activation)
    inputs = [tensor(x, dtype), *(tensor(weight, wide) for weight in weights)]
    results = with_gradients(function, inputs, [tensor(dy, dtype)], run)
    names = ["y", "dx", "dscale", "doffset", "dmean", "dvariance"]
    truths = truths_of(x, *weights, dy)
    reference.check_all(dict(zip(names, results, strict=False)), truths, dtype)
    return truths


def check_layer_norm(x, dtype, axes=(-1,), epsilon=1e-3, run=eagerly, dy_size=1):
    _check_standardization(
        lambda *inputs: tf_normops.layer_norm(*inputs, axes, epsilon),
        lambda x, *more: reference.layer_norm(x, axes, epsilon, *more),
        *(x, dtype, _sizes(x, axes), 2, run, dy_size),
    )


def check_rms_norm(x, dtype, axes=(-1,), epsilon=1e-6, run=eagerly, dy_size=1):
    _check_standardization(
        lambda *inputs: tf_normops.rms_norm(*inputs, axes, epsilon),
        lambda x, scale, dy: reference.layer_norm(x, axes, epsilon, scale, None, dy),
        *(x, dtype, _sizes(x, axes), 1, run, dy_size),
    )


def check_group_norm(
    x, dtype, groups, axis=-1, epsilon=1e-3, run=eagerly, dy_size=1, activation=None
):
    _check_standardization(
        lambda x, *w: tf_normops.group_norm(x, groups, *w, axis, epsilon, activation=activation),
        lambda x, *more: reference.group_norm(x, groups, axis, epsilon, *more, activation),
        *(x, dtype, x.shape[axis], 2, run, dy_size, activation),
    )


def check_batch_norm(x, dtype, axis=-1, epsilon=1e-3, run=eagerly, dy_size=1, activation=None):
    """By the batch's own moments."""
    function = functools.partial(tf_normops.batch_norm, axis=axis, epsilon=epsilon)
    truths = _check_standardization(
        functools.partial(function, activation=activation),
        lambda x, *more: reference.batch_norm(x, axis, epsilon, *more, activation),
        *(x, dtype, x.shape[axis], 2, run, dy_size, activation),
    )
    _, mean, variance = run(lambda x: function(x, return_moments=True))(tensor(x, dtype))
    reference.check_all({"mean": mean, "variance": variance}, truths, dtype)
    assert np.all(variance >= 0)


def check_batch_norm_by_given_moments(x, dtype, axis=-1, run=eagerly, activation=None):
    def function(x, scale, offset, *moments):
        return tf_normops.batch_norm(x, scale, offset, axis, moments=moments, activation=activation)

    def truths_of(x, scale, offset, mean, variance, dy):
        return reference.batch_norm(x, axis, 1e-3, scale, offset, dy, activation, [mean, variance])

    _check_standardization(function, truths_of, x, dtype, x.shape[axis], 4, run, 1, activation)


def _sizes(x, axes):
    return [x.shape[axis] for axis in sorted(axis % x.ndim for axis in axes)]


def check_distance(x, y, dtype, difference=False, run=eagerly):
    x, y = stored(x, dtype), stored(y, dtype)
    rows = len(y) if len(x) == 1 else len(x)
    dout = normal((rows, 1), dtype, 2)
    ddifference = normal((rows, int(np.prod(x.shape[1:]))), dtype, 3) if difference else None
    truths = reference.squared_distance(x, y, dout, ddifference)
    reference.check_all(run_distance(x, y, dout, dtype, ddifference, run), truths, dtype)


def check_root_distance(x, y, dtype, run=eagerly):
    x, y = stored(x, dtype), stored(y, dtype)
    dout = normal((len(y) if len(x) == 1 else len(x), 1), dtype, 2)
    inputs = [tensor(x, dtype), tensor(y, dtype)]
    results = with_gradients(tf_normops.l2_distance, inputs, [tensor(dout, dtype)], run)
    named = dict(zip(["out", "dx", "dy"], results, strict=True))
    reference.check_all(named, reference.root_distance(x, y, dout), dtype)


def check_cosine(x, y, dtype, axis=-1, epsilon=1e-12, run=eagerly):
    x, y = stored(x, dtype), stored(y, dtype)
    dout = normal(np.sum(x * 0, axis).shape, dtype, 2)
    results = with_gradients(
        lambda x, y: tf_normops.cosine_similarity(x, y, axis, epsilon),
        [tensor(x, dtype), tensor(y, dtype)],
        [tensor(dout, dtype)],
        run,
    )
    named = dict(zip(["out", "dx", "dy"], results, strict=True))
    reference.check_all(named, reference.cosine(x, y, axis, epsilon, dtype, dout), dtype)
    assert (np.abs(named["out"].astype(float)) <= 1).all()


def status_megabytes(field):
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field))
    return int(line.split()[1]) / 1024


def peak_megabytes(setup, code):
    """How much a new process grows while it runs `code`.

    Not by ru_maxrss, which in a child starts at its parent's peak.
    """
    lines = [
        # With this M_MMAP_THRESHOLD, what is freed goes back to the system.
        "import ctypes; ctypes.CDLL(None).mallopt(-3, 1_000_000)",
        "import numpy as np, tensorflow as tf, tf_normops; from harness import *",
        setup,
        "Path('/proc/self/clear_refs').write_text('5')",  # which resets the peak
        "before = status_megabytes('VmRSS')",
        code,
        "print(status_megabytes('VmHWM') - before)",
    ]
    return float(run_forked("\n".join(map(textwrap.dedent, lines))))


def counter(name):
    """One of cc/cpu/base/counters.h, or that of cc/xla/lowering.cc."""
    return library.functions[f"tf_normops_{name}"]()
