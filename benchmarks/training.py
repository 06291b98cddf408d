"""One whole training step of two small models, with stock layers and with ours."""

from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf

import tf_normops
from benchmarks.pairwise_formulas import batch_hard
from benchmarks.timing import Runner, interleaved

ROUNDS = 15
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Task = tuple[keras.Model, Loss, tf.Tensor, tf.Tensor]  # and its inputs and targets


class StockCrossChannelNormalization(keras.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(shape[-1:], keras.initializers.Constant(20.0))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), -1, True) + 1e-6) * self.scale


def ssd_head(ours: bool) -> Task:
    """SSD300's first head: 4 boxes a pixel of the 38x38x512 map, with 4 offsets and 21 classes."""
    layers = [
        keras.Input((38, 38, 512)),
        # Stands for the backbone: the gradient must reach it, and it costs next to nothing.
        keras.layers.PReLU(shared_axes=[1, 2]),
        tf_normops.layers.CrossChannelNormalization() if ours else StockCrossChannelNormalization(),
        keras.layers.Conv2D(4 * (4 + 21), 3, padding="same"),
    ]
    x, targets = tf.random.normal((8, 38, 38, 512)), tf.random.normal((8, 38, 38, 100))
    return keras.Sequential(layers), keras.losses.Huber(), x, targets


def triplet_model(ours: bool) -> Task:
    """784-512-128 with the batch-hard loss, on 32 classes of 8 samples."""
    layers = [
        keras.Input((784,)),
        keras.layers.Dense(512, "relu"),
        keras.layers.Dense(128),
        tf_normops.layers.L2Normalization() if ours else keras.layers.UnitNormalization(),
    ]
    loss = tf_normops.losses.TripletHardLoss() if ours else batch_hard
    return keras.Sequential(layers), loss, tf.random.normal((256, 784)), tf.range(256) // 8


def training_step(make_task: Callable[[bool], Task], ours: bool, jit_compile: bool) -> Runner:
    keras.utils.set_random_seed(0)
    model, loss, x, targets = make_task(ours)
    optimizer = keras.optimizers.SGD(1e-3)

    @tf.function(jit_compile=jit_compile)
    def step(x: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(targets, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return value

    return partial(step, x, targets)


def main() -> None:
    print("\nOne training step, in milliseconds.\n")
    print("| Model | Mode | stock | ours | stock / ours | spread |\n|---|---|--:|--:|--:|--:|")
    for name, make_task in {"SSD head": ssd_head, "triplet embedding": triplet_model}.items():
        for mode, jit_compile in {"graph": False, "XLA": True}.items():
            steps = {ours: training_step(make_task, ours, jit_compile) for ours in (False, True)}
            for _ in range(2):  # the second loss depends on the first gradient
                tf.debugging.assert_near(steps[True](), steps[False](), rtol=1e-3)
            stock, ours = interleaved(steps, ROUNDS).values()
            cells = f"{stock.median * 1e3:.1f} | {ours.median * 1e3:.1f}"
            spread = max(stock.spread, ours.spread)
            print(
                f"| {name} | {mode} | {cells} | {stock.median / ours.median:.2f} | {spread:.0%} |"
            )


if __name__ == "__main__":
    main()
