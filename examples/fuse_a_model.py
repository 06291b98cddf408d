"""Takes a model of stock Keras layers, calls `fuse`, and prints its speed before and after."""

import time
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import tf_normops

BATCH, STEPS = 16, 8


def stock_model() -> keras.Model:
    """The residual blocks of a diffusion model."""
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(64, 1)(images)
    for _ in range(4):
        activated = layers.Activation("swish")(layers.GroupNormalization(32)(x))
        x = x + layers.Conv2D(64, 3, padding="same")(activated)
    return keras.Model(images, layers.Conv2D(3, 1)(x))


def milliseconds_a_batch(run: Callable[[], object]) -> float:
    run()  # which traces the step
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3 / STEPS


def report(title: str, model: keras.Model, noisy: np.ndarray, noise: np.ndarray) -> None:
    step = milliseconds_a_batch(lambda: model.fit(noisy, noise, BATCH, verbose=0))
    predict = milliseconds_a_batch(lambda: model.predict(noisy, BATCH, verbose=0))
    print(f"{title}: {step:.0f} ms a training step, {predict:.0f} ms a prediction")


def main() -> None:
    images, noise = np.random.default_rng(0).standard_normal((2, BATCH * STEPS, 32, 32, 3), "f")
    noisy = images + noise
    model = stock_model()
    model.compile("adam", "mse")
    report("Keras's layers", model, noisy, noise)

    before = model(noisy[:BATCH])
    count = tf_normops.fuse(model)
    change = np.abs(model(noisy[:BATCH]) - before).max()
    print(f"fuse changed {count} layers, and the output by at most {change:.0e}")
    report("Fused", model, noisy, noise)


if __name__ == "__main__":
    main()
