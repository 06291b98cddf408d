"""Trains embeddings with the semi-hard triplet loss in mixed_float16, on awkward inputs.

The digits are scaled to 0-255 and some are blank, so float16 squares overflow and some embeddings
are zero vectors. Usage: triplet_digits.py [picture.png]
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import sys

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_normops

NEIGHBORS = 6


def draw(path: str, queries: np.ndarray, neighbors: np.ndarray, right: np.ndarray) -> None:
    """Each query above its neighbours, with those of another digit in red."""
    figure = Figure(figsize=(len(queries) * 0.7, (NEIGHBORS + 1) * 0.7), layout="constrained")
    grid = figure.subplots(NEIGHBORS + 1, len(queries), subplot_kw={"xticks": [], "yticks": []})
    for column, query in enumerate(queries):
        grid[0, column].imshow(query.reshape(8, 8), cmap="Blues")
        for row, image in enumerate(neighbors[column]):
            grid[row + 1, column].imshow(
                image.reshape(8, 8), cmap="Greys" if right[column, row] else "Reds"
            )
    for row, label in enumerate(["query", *range(1, NEIGHBORS + 1)]):
        grid[row, 0].set_ylabel(label)
    figure.savefig(path)


def main() -> None:
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    digits = load_digits()
    train, held_out, train_labels, held_out_labels = train_test_split(
        (digits.data * 255 / 16).astype("float32"), digits.target, random_state=0
    )
    train[::25] = 0

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, "relu", use_bias=False),
            keras.layers.Dense(8, use_bias=False),
            tf_normops.layers.L2Normalization(),
        ]
    )

    def search() -> tuple[np.ndarray, np.ndarray]:
        """Each held-out image's neighbours, and whether they show the same digit."""
        indices = tf_normops.nearest_neighbors(model(held_out), model(train), NEIGHBORS)[1].numpy()
        return indices, train_labels[indices] == held_out_labels[:, None]

    before = search()[1][:, 0].mean()
    model.compile(keras.optimizers.Adam(3e-3), tf_normops.losses.TripletSemiHardLoss(0.5))
    model.fit(train, train_labels, batch_size=128, epochs=20, verbose=2)
    indices, right = search()
    print(f"\nHeld-out recall@1: {before:.1%} before, {right[:, 0].mean():.1%} after")

    path = sys.argv[1] if len(sys.argv) > 1 else "neighbors.png"
    shown = [*range(10), *np.argsort(right.sum(1))[:2]]  # ten as they come, and the two worst
    draw(path, held_out[shown], train[indices[shown]], right[shown])
    print(f"Queries and their neighbours: {path}")


if __name__ == "__main__":
    main()
