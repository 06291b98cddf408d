"""Each stock form with its gradient, on real embeddings, beside the line a user would write."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.common.table import Table, check_agreement, chosen  # isort: skip

import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common.real_data import glosses, images
from benchmarks.common.steps import MEMORY_SHOWS, peak_growth
from benchmarks.common.timing import Runner
from benchmarks.losses import softmax
from tf_normops import losses
from tf_normops._plain_lines import (
    batch_hard,
    info_nce,
    lifted,
    own_distances,
    squared_distances,
    supcon,
)

Function = Callable[..., tf.Tensor]
Case = tuple[str, Function, Function, list[np.ndarray]]  # a name, ours, the plain one, the inputs
MODES: dict[str, Callable[[Any], Any]] = {
    "eager": lambda step: step,
    "graph": partial(tf.function, autograph=False),
    "XLA": partial(tf.function, autograph=False, jit_compile=True),
}
unit = partial(tf.math.l2_normalize, axis=-1)


def semihard(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """For batches of four samples to a class, side by side: it needs no search for positives."""
    same, distances = labels[:, None] == labels, own_distances(x)
    farthest = tf.reduce_max(tf.where(same, 0.0, distances), 1)
    terms = []
    for other in (1, 2, 3):
        positive = tf.gather(distances, tf.range(x.shape[0]) ^ other, batch_dims=1)
        beyond = tf.reduce_min(tf.where(~same & (distances > positive[:, None]), distances, 1e9), 1)
        terms.append(tf.nn.relu(1 + positive - tf.where(beyond < 1e9, beyond, farthest)))
    return tf.reduce_mean(terms)


def vector_cases(x: np.ndarray, y: np.ndarray) -> Iterator[Case]:
    ops, scale = tf_normops, np.full(x.shape[1], 20, np.float32)
    with_mode = partial(ops.l2_normalize, epsilon_mode="add_squared")  # so not LiteRT's builtin
    yield "l2_normalize", with_mode, unit, [x]
    yield "cross_channel_norm", ops.cross_channel_norm, lambda x, s: unit(x) * s, [x, scale]

    def squares(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(x - y), 1, keepdims=True)

    def cosines(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(unit(x) * unit(y), 1)

    yield "squared_l2_distance", ops.squared_l2_distance, squares, [x, y]
    yield "l2_distance", ops.l2_distance, lambda x, y: tf.sqrt(squares(x, y) + 1e-30), [x, y]
    yield "cosine_similarity", ops.cosine_similarity, cosines, [x, y]


def matrix_cases(sets: dict[str, np.ndarray]) -> Iterator[Case]:
    def between(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.maximum(squared_distances(x, y), 1e-12))

    def cosines(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return 1 - tf.matmul(unit(x), unit(y), transpose_b=True)

    ours = tf_normops.pairwise_distance
    for name, points in sets.items():
        x, y = np.split(points, 2)
        yield f"pairwise_distance(x), {name}", ours, own_distances, [x]
        yield f"pairwise_distance(x, y), {name}", ours, between, [x, y]
    yield f"pairwise_distance, cosine, {name}", partial(ours, metric="cosine"), cosines, [x, y]


def cases() -> Iterator[Case]:
    texts, pixels = np.random.default_rng(0).permutation(glosses()), images()
    yield from vector_cases(texts[:8192], texts[8192:16_384])
    narrow = np.ascontiguousarray(texts[:8192, :128])
    # As after training: ten classes, within each of which the cosine is about 0.98.
    tight = narrow[np.arange(8192) % 10] + narrow / 7
    yield from matrix_cases(
        {
            "1024 images": pixels[:2048],
            "2048 glosses": texts[:4096],
            "4096 x 128, tight classes": tight,
            "4096 x 128": narrow,
        }
    )

    def nearest(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(-tf.math.top_k(-squared_distances(x, y), 10).values)

    def ours_nearest(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf_normops.nearest_neighbors(x, y, 10)[0]

    def logsumexp(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_logsumexp(tf.matmul(x, y, transpose_b=True), 1)

    x, y, labels = narrow[:4096], narrow[4096:], np.arange(4096) // 4
    yield "nearest_neighbors", ours_nearest, nearest, [texts[:256], texts[256:]]
    yield "pairwise_logsumexp", tf_normops.pairwise_logsumexp, logsumexp, [x, y]
    yield "InfoNCE", losses.info_nce_loss, info_nce, [x, y]
    yield "SupCon", losses.supcon_loss, supcon, [labels, x]
    yield "ArcFace", losses.arcface_loss, softmax.arcface, [labels[:512], x[:512], narrow[512:]]
    yield "semi-hard", losses.triplet_semihard_loss, semihard, [labels[:2048], x[:2048]]
    yield "hard", losses.triplet_hard_loss, batch_hard, [labels[:2048], x[:2048]]
    yield "lifted", losses.lifted_struct_loss, lifted, [labels[:2048], x[:2048]]


def runner(function: Function, arrays: list[np.ndarray], mode: str, weights: tf.Tensor) -> Runner:
    """Returns the mean size of the outputs. Their gradient is `weights`, which XLA cannot fold."""

    def step(weights: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf_normops.portable(), tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = function(*inputs)
            outputs = outputs if weights.shape.rank else tf.reduce_mean(outputs)
        return [outputs, *map(tf.convert_to_tensor, tape.gradient(outputs, floats, weights))]

    run = partial(MODES[mode](step), weights, *map(tf.constant, arrays))
    return lambda: run()[0]


def pairs_of_runners(prefix: str = "") -> Iterator[tuple[str, dict[str, Runner]]]:
    for name, ours, plain, arrays in cases():
        for mode in MODES:
            if name.startswith("pairwise_distance" if prefix else "") and chosen(
                f"{prefix}{name}, {mode}"
            ):
                weights = tf.random.uniform(ours(*arrays).shape)
                functions = {"ours": ours, "plain line": plain}
                runners = {key: runner(f, arrays, mode, weights) for key, f in functions.items()}
                check_agreement(runners, 1e-3)
                yield f"{name}, {mode}", runners


def main() -> None:
    table = Table("Stock forms with their gradients", "plain line")
    for case, runners in pairs_of_runners():
        table.add(case, runners, 5)
    if MEMORY_SHOWS:
        print("\nPeak MB.\n\n| Case | ours | plain line |\n|---|--:|--:|")
        for case, runners in pairs_of_runners("memory of "):
            peaks = (f"{peak_growth(run)[0] / 1e6:.0f}" for run in runners.values())
            print(f"| {case} | {' | '.join(peaks)} |")


if __name__ == "__main__":
    main()
