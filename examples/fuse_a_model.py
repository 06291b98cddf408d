"""Prints the speed of keras.applications' MobileNetV2 before and after `fuse`."""

import statistics
import timeit
from collections.abc import Callable

import keras
import numpy as np
from public_data import photographs

import tf_normops

BATCH, SIDE, STEPS = 16, 160, 5


def milliseconds(run: Callable[[], object]) -> float:
    run()  # which traces the step
    return 1e3 * statistics.median(timeit.repeat(run, number=1, repeat=STEPS))


def report(title: str, model: keras.Model, images: np.ndarray) -> None:
    step = milliseconds(lambda: model.train_on_batch(images, np.arange(BATCH)))
    predict = milliseconds(lambda: model.predict_on_batch(images))
    print(f"{title}: {step:.0f} ms a training step, {predict:.0f} ms a prediction")


def main() -> None:
    # Random weights need no download, and run as fast as trained ones.
    model = keras.applications.MobileNetV2((SIDE, SIDE, 3), weights=None)
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    images = photographs(BATCH, SIDE)
    print(f"MobileNetV2 on {BATCH} images of {SIDE} x {SIDE}")
    report("Keras's layers", model, images)

    before = model(images, training=True)
    count = tf_normops.fuse(model)
    change = np.abs(model(images, training=True) - before).max()
    print(f"fuse changed {count} layers, and the probabilities by at most {change:.0e}")
    report("Fused", model, images)


if __name__ == "__main__":
    main()
