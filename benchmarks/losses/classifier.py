"""A training step with ClassCenters and ArcFaceLoss, beside one with layers.ArcFace.

With the argument "memory", it gives what each step adds to the process at its peak.
"""

import sys
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from benchmarks.common.real_data import images, principal_components
from benchmarks.common.steps import peak_growth
from benchmarks.common.table import Table
from benchmarks.common.timing import Runner
from tf_normops import layers, losses

BATCH, CLASSES, LENGTH = 512, 50_000, 128


def steps() -> dict[str, Runner]:
    x = tf.constant(principal_components(images()[:5000], 64)[:BATCH])
    labels = tf.constant(np.random.default_rng(0).integers(CLASSES, size=BATCH, dtype=np.int32))
    weights = tf.constant(np.linspace(1, 2, BATCH, dtype=np.float32))

    dense = keras.layers.Dense(LENGTH)
    classifier = keras.Sequential([keras.Input((64,)), dense, layers.ClassCenters(CLASSES)])
    classifier.compile("sgd", losses.ArcFaceLoss())
    inputs = [keras.Input((64,)), keras.Input((), dtype="int32"), keras.Input(())]
    with_head = keras.Model(inputs, layers.ArcFace(CLASSES)([dense(inputs[0]), *inputs[1:]]))
    with_head.compile("sgd")
    return {
        "ours": partial(classifier.train_on_batch, x, labels, weights),
        "layers.ArcFace": partial(with_head.train_on_batch, [x, labels, weights]),
    }


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        for name, step in steps().items():
            print(f"- {name}: {peak_growth(step)[0] / 1e6:.0f} MB")
        return
    table = Table("A step with sample weights", "layers.ArcFace")
    table.add(f"{BATCH} x {CLASSES:,} x {LENGTH}", steps(), 15)


if __name__ == "__main__":
    main()
