"""Trains a small Siamese network on scikit-learn's digits, with all three core layers."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_normops

IMAGE = (8, 8, 1)
RELOAD = """
import sys, numpy as np, tensorflow as tf, tf_normops
pairs = np.load(sys.argv[1] + "/pairs.npy")
model = tf.saved_model.load(sys.argv[1] + "/model")
np.save(sys.argv[1] + "/out.npy", model.serve(list(pairs)))
"""


def make_models() -> tuple[keras.Model, keras.Model]:
    """The encoder of one image, and the model that gives the distance between two."""
    encoder = keras.Sequential(
        [
            keras.Input(IMAGE),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            tf_normops.layers.CrossChannelNormalization(scale_initializer=4.0),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(16),
            tf_normops.layers.L2Normalization(),
        ]
    )
    pair = [keras.Input(IMAGE), keras.Input(IMAGE)]
    distance = tf_normops.layers.SquaredL2Distance()([encoder(image) for image in pair])
    return encoder, keras.Model(pair, distance)


def make_pairs(images: np.ndarray, labels: np.ndarray, count: int) -> tuple[list, np.ndarray]:
    """Random pairs, about half of them of the same digit, and a 1 for each of those."""
    rng = np.random.default_rng(0)
    left, right = rng.integers(len(images), size=(2, count))
    right[::2] = [rng.choice(np.flatnonzero(labels == labels[i])) for i in left[::2]]
    return [images[left], images[right]], (labels[left] == labels[right]).astype("float32")[:, None]


def pair_loss(same: tf.Tensor, squared_distance: tf.Tensor) -> tf.Tensor:
    return same * squared_distance + (1 - same) * tf.nn.relu(1.5 - squared_distance)


def reloaded_difference(model: keras.Model, pairs: list) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.export(Path(folder, "model"), verbose=False)
        np.save(Path(folder, "pairs.npy"), pairs)
        subprocess.run([sys.executable, "-c", RELOAD, folder], check=True)
        return float(np.abs(np.load(Path(folder, "out.npy")) - model(pairs)).max())


def milliseconds(normalize: Callable[..., tf.Tensor], jit_compile: bool) -> float:
    x, dy = tf.random.normal((4096, 768)), tf.random.normal((4096, 768))

    @tf.function(jit_compile=jit_compile)
    def step(x: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = normalize(x, axis=-1)
        return y, tape.gradient(y, x, dy)

    # Reading a value waits for the device.
    times = timeit.repeat(lambda: float(step(x, dy)[1][0, 0]), number=1, repeat=40)
    return 1e3 * float(np.median(times))


def main() -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = (digits.images / 16).astype("float32")[..., None]
    train, held_out, train_labels, held_out_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    encoder, model = make_models()

    def accuracy() -> float:
        keys = encoder(train)
        nearest = [
            np.argmin(tf_normops.squared_l2_distance(query[None], keys))
            for query in encoder(held_out)
        ]
        return float(np.mean(train_labels[nearest] == held_out_labels))

    before = accuracy()
    model.compile(keras.optimizers.Adam(2e-3), pair_loss)
    model.fit(*make_pairs(train, train_labels, 20_000), batch_size=128, epochs=6, verbose=2)
    print(f"\nHeld-out nearest-neighbour accuracy: {before:.1%} before, {accuracy():.1%} after")

    difference = reloaded_difference(model, make_pairs(held_out, held_out_labels, 256)[0])
    print(f"SavedModel reloaded in a new process: outputs differ by at most {difference:.1e}")
    if not difference < 1e-4:
        sys.exit("The reloaded model disagrees with the trained one")

    print("\nl2_normalize of 4096 x 768 float32, forward and backward:")
    ours = milliseconds(tf_normops.l2_normalize, jit_compile=False)
    print(f"  tf_normops          {ours:6.2f} ms")
    for name, jit_compile in [("stock, graph mode", False), ("stock, XLA", True)]:
        stock = milliseconds(tf.math.l2_normalize, jit_compile)
        print(f"  {name:<19} {stock:6.2f} ms  ({stock / ours:.1f} times ours)")


if __name__ == "__main__":
    main()
