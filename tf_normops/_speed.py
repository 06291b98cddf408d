"""Times the normalisations, the losses and the search beside what stock TensorFlow offers."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from tf_normops import _plain_lines as plain
from tf_normops import losses
from tf_normops._runtime.devices import current_target


class _Sizes(NamedTuple):
    batch: int
    classes: int
    keys: int


_SIZES = {"CPU": _Sizes(1024, 10_000, 50_000), "GPU": _Sizes(4096, 85_742, 1_000_000)}
_LENGTH = 128
_ROUNDS = 5
_SECONDS_OF_A_TURN = 0.05


class _Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: list[np.ndarray]


def _with_gradients(layer: keras.Layer) -> Callable[..., list[tf.Tensor]]:
    def step(x: tf.Tensor) -> list[tf.Tensor]:
        y = layer(x)
        return [y, *tf.gradients(y, [x, *(weight.value for weight in layer.weights)], x)]

    return step


def _with_all_gradients(function: Callable[..., tf.Tensor]) -> Callable[..., list[tf.Tensor]]:
    def step(x: tf.Tensor, *weights: tf.Tensor) -> list[tf.Tensor]:
        y = function(x, *weights)
        return [y, *tf.gradients(y, [x, *weights], x)]

    return step


def _normalization_cases(sizes: _Sizes) -> Iterator[_Case]:
    """Their plain lines are Keras's layers."""
    shape = (sizes.batch // 64, 32, 32, _LENGTH)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for name in ("LayerNormalization", "RMSNormalization", "GroupNormalization"):
        ours, theirs = (getattr(module, name)() for module in (tf_normops.layers, keras.layers))
        ours.build(shape)
        theirs.build(shape)
        title = f"{name}, {' x '.join(map(str, shape))}"
        yield _Case(title, _with_gradients(ours), _with_gradients(theirs), [x])

    def ours_with_relu(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        return tf_normops.batch_norm(x, scale, offset, activation="relu")

    def keras_with_relu(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        moments = keras.ops.moments(x, [0, 1, 2])
        return keras.ops.relu(keras.ops.batch_normalization(x, *moments, -1, offset, scale))

    step, line = map(_with_all_gradients, (ours_with_relu, keras_with_relu))
    weights = [np.ones(_LENGTH, np.float32), np.zeros(_LENGTH, np.float32)]
    yield _Case(f"batch_norm and ReLU, {' x '.join(map(str, shape))}", step, line, [x, *weights])


def _cases(sizes: _Sizes) -> Iterator[_Case]:
    yield from _normalization_cases(sizes)
    random = np.random.default_rng(0)
    batch = sizes.batch
    x, y, centers, keys = (
        random.standard_normal((rows, _LENGTH), np.float32) / _LENGTH**0.5
        for rows in (batch, batch, sizes.classes, sizes.keys)
    )
    labels = np.arange(batch) // 4
    few = batch // 8

    def contrastive(similar: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return losses.contrastive_loss(similar, tf_normops.l2_distance(x, y))

    with_centers = f"{few} x {sizes.classes:,}", [labels[:few], x[:few], centers]
    in_fours = f"{batch:,}, 4 to a class", [labels, x]
    table: list[tuple[str, Any, Any, Any]] = [
        ("InfoNCE", losses.info_nce_loss, plain.info_nce, (f"{batch:,}", [x, y])),
        ("SupCon", losses.supcon_loss, plain.supcon, in_fours),
        ("ArcFace", losses.arcface_loss, plain.class_softmax, with_centers),
        ("CosFace", losses.cosface_loss, plain.class_softmax, with_centers),
        ("hard triplet", losses.triplet_hard_loss, plain.batch_hard, in_fours),
        ("semi-hard (beside hard)", losses.triplet_semihard_loss, plain.batch_hard, in_fours),
        ("lifted", losses.lifted_struct_loss, plain.lifted, in_fours),
        ("contrastive", contrastive, plain.contrastive, (f"{batch:,}", [labels % 2, x, y])),
    ]
    for name, ours, line, (shape, inputs) in table:
        yield _Case(
            f"{name}, {shape}", plain.with_gradients(ours), plain.with_gradients(line), inputs
        )

    index = tf_normops.layers.NearestNeighbors(10, "dot")
    stored = tf.Variable(keys)
    index.add(keys)
    yield _Case(
        f"10 nearest, {batch // 4:,} in {sizes.keys:,}",
        lambda queries: index(queries)[1],
        lambda queries: plain.top_products(queries, stored),
        [x[: batch // 4]],
    )


def _seconds_of_a_call(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    calls = 0
    while time.perf_counter() - start < _SECONDS_OF_A_TURN:
        tf.nest.flatten(run())[-1].numpy()  # which waits for the device
        calls += 1
    return (time.perf_counter() - start) / calls


def _compare(case: _Case, xla: bool) -> str:
    inputs = [tf.constant(array) for array in case.inputs]
    functions = [tf.function(f, jit_compile=xla, autograph=False) for f in (case.ours, case.plain)]
    try:
        # The two take turns, so that drift hits both alike. The first round traces and compiles.
        rounds = [
            [_seconds_of_a_call(functools.partial(function, *inputs)) for function in functions]
            for _ in range(1 + _ROUNDS)
        ]
    except tf.errors.ResourceExhaustedError:
        return "out of memory"
    ours, line = map(statistics.median, zip(*rounds[1:], strict=True))
    return f"{ours * 1e3:8.2f} {line * 1e3:8.2f} {line / ours:6.2f}"


def report() -> None:
    device = current_target().kind
    print(f"\nOn the {device}, in float32 at D = {_LENGTH}; all but the search with gradients.")
    print("Our milliseconds, the plain line's, and the second over the first:")
    print(f"{'':46} {'in a graph':>24}   {'under XLA':>24}")
    for case in _cases(_SIZES[device]):
        print(
            f"{case.name:46} {_compare(case, False):>24}   {_compare(case, True):>24}", flush=True
        )
