"""The mining losses with their gradients, beside batch-hard under XLA and their peers."""

from functools import cache, partial

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common import real_data
from benchmarks.common.steps import MEMORY_SHOWS, peak_growth, tf_step, torch_step
from benchmarks.common.table import Table, check_agreement, chosen
from benchmarks.common.timing import Runner
from tf_normops import losses
from tf_normops._plain_lines import batch_hard, own_distances

LOSSES = {
    "semi-hard": losses.triplet_semihard_loss,
    "hard": losses.triplet_hard_loss,
    "lifted": losses.lifted_struct_loss,
}
XLA, PML = "XLA batch-hard", "pytorch-metric-learning"
# One is no power of two, since those can slow a rival that stores the matrix.
BATCH_SIZES = (256, 1024, 3000, 4096)


@cache
def embedded_images() -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = real_data.labelled_images()
    return real_data.principal_components(pixels, 128), labels


def unit_points(rows: int, collapsed: bool = False) -> np.ndarray:
    """Spread out, or all within about 0.001 of one point, as when training collapses."""
    x = embedded_images()[0][:rows]
    x = x[:1] + x / 1000 if collapsed else x
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def labels_of(rows: int, kind: str) -> np.ndarray:
    """The images' own ten classes, those merged into two, or those split into fours."""
    labels = embedded_images()[1][:rows]
    if "classes" in kind:
        return labels % int(kind.split()[0])
    return labels.argsort(kind="stable").argsort() // 4


def peer(name: str, labels: np.ndarray, x: np.ndarray) -> Runner:
    """Its nearest match for each loss. Its semi-hard miner takes one triplet for each anchor."""
    from pytorch_metric_learning import distances, losses, miners, reducers

    distance = distances.LpDistance(normalize_embeddings=False)
    if name == "lifted":
        lifted = losses.GeneralizedLiftedStructureLoss(distance=distance)
        return torch_step(lambda labels, x: lifted(x, labels), labels, x)
    miner = miners.BatchHardMiner(distance=distance)
    if name == "semi-hard":
        miner = miners.BatchEasyHardMiner("hard", "semihard", distance=distance)
    triplet = losses.TripletMarginLoss(1.0, distance=distance, reducer=reducers.MeanReducer())

    def loss(labels: object, x: object) -> object:
        mined = miner(x, labels)
        return triplet(x, labels, mined if len(mined) == 3 else (mined[0], mined[1], mined[3]))

    return torch_step(loss, labels, x)


def speed() -> None:
    table = Table("Loss and gradient at D = 128", XLA, PML)
    for rows in BATCH_SIZES:
        for kind in ("spread", "collapsed", "10 classes", "2 classes"):
            labels, x = labels_of(rows, kind), unit_points(rows, kind == "collapsed")
            plain = tf_step(batch_hard, labels, x, jit_compile=True)
            for name, loss in LOSSES.items():
                if chosen(case := f"{name}, B = {rows}, {kind}"):
                    runners = {
                        "ours": tf_step(loss, labels, x),
                        XLA: plain,
                        PML: peer(name, labels, x),
                    }
                    # Among collapsed points, the peers' distances are noise.
                    if name == "hard" and kind != "collapsed":
                        check_agreement(runners, 0.05)
                    table.add(case, runners, 5)


def own_matrix() -> None:
    table = Table("pairwise_distance(x) and its gradient", "XLA expansion")
    for rows in BATCH_SIZES:
        if chosen(case := f"matrix, B = {rows}"):
            x, dout = unit_points(rows), tf.random.normal((rows, rows)) * (1 - tf.eye(rows))

            def step(function: object, x: tf.Tensor, dout: tf.Tensor) -> list[tf.Tensor]:
                out = function(x)
                return [*tf.gradients(out, x, dout), out]

            ours = partial(tf.function(step), tf_normops.pairwise_distance, tf.constant(x), dout)
            plain = partial(
                tf.function(step, jit_compile=True), own_distances, tf.constant(x), dout
            )
            runners = {"ours": lambda f=ours: f()[0], "XLA expansion": lambda f=plain: f()[0]}
            check_agreement(runners, 1e-3)
            table.add(case, runners)


def fit_step(loss: object) -> Runner:
    """Fifty steps of a 64-128-32 perceptron."""
    layers = [
        keras.layers.Dense(128, "relu"),
        keras.layers.Dense(32),
        tf_normops.layers.L2Normalization(),
    ]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile("adam", loss)
    batches = tf.data.Dataset.from_tensors((unit_points(160)[:, :64], np.arange(160) % 10))
    return partial(model.fit, batches.repeat(50), verbose=0)


def main() -> None:
    speed()
    own_matrix()
    if chosen("fit"):
        runners = {
            "ours": losses.TripletSemiHardLoss(),
            "stock batch-hard": lambda labels, x: batch_hard(tf.reshape(labels, [-1]), x),
            "no loss": lambda _, x: x,
        }
        Table("50 steps of fit", *list(runners)[1:]).add(
            "semi-hard, B = 160", {n: fit_step(loss) for n, loss in runners.items()}
        )
    if chosen("memory") and MEMORY_SHOWS:
        print("\nPeak MB at B = 16,384.\n\n| Loss | 4 to a class | 2 classes |\n|---|--:|--:|")
        for name, loss in LOSSES.items():
            steps = [
                tf_step(loss, np.arange(16_384) // size, unit_points(16_384)) for size in (4, 8192)
            ]
            print(
                f"| {name} | {' | '.join(f'{peak_growth(step)[0] / 1e6:.0f}' for step in steps)} |"
            )


if __name__ == "__main__":
    main()
