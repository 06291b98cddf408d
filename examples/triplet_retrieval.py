"""From labelled images to one exported model that turns an image into the ids of similar ones.

It trains on scikit-learn's digits, or on Fashion-MNIST if given that folder.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from matplotlib.figure import Figure
from public_data import fashion_mnist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split

import tf_normops


def digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    return (images * 255 / 16).astype("float32"), labels


def make_embedder(pixels: int) -> keras.Model:
    embedder = keras.Sequential(
        [
            keras.Input((pixels,)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Dense(256, "relu"),
            keras.layers.Dense(32),
            tf_normops.layers.L2Normalization(),
        ]
    )
    loss = tf_normops.losses.TripletSemiHardLoss(margin=0.5, across_replicas=True)
    embedder.compile(keras.optimizers.Adam(1e-3), loss)
    return embedder


def training_batches(images: np.ndarray, labels: np.ndarray) -> tf.data.Dataset:
    """16 images of each of 10 classes."""
    tensors = tf.constant(images), tf.constant(labels)
    indices = tf_normops.class_balanced_batches(labels, 10, 16, seed=0)
    return indices.map(lambda batch: tuple(tf.gather(tensor, batch) for tensor in tensors))


def plot(embeddings: dict[str, np.ndarray], labels: np.ndarray, path: Path) -> None:
    """Each set of embeddings on its own first two principal components, coloured by class."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, 2), embeddings.items(), strict=True):
        x, y = PCA(2, random_state=0).fit_transform(points).T
        dots = axes.scatter(x, y, s=8, c=labels, cmap="tab10")
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*dots.legend_elements(), title="class", loc="outside right")
    figure.savefig(path)
    print(f"{path} shows the test embeddings before and after training")


# Suppose that the last two classes matter most.
CLASS_WEIGHT = {label: 2.0 if label >= 8 else 1.0 for label in range(10)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default="retrieval.onnx")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    data = fashion_mnist(options.fashion_mnist, "train") if options.fashion_mnist else digits()
    images, others, labels, other_labels = train_test_split(
        *data, test_size=min(len(data[1]) // 3, 6000), random_state=0
    )
    val, test, val_labels, test_labels = train_test_split(
        others, other_labels, test_size=0.5, random_state=0
    )

    embedder = make_embedder(images.shape[1])
    untrained = embedder(test).numpy()
    callbacks = [
        tf_normops.callbacks.RetrievalScores(val, val_labels),
        keras.callbacks.EarlyStopping(
            "val_map_at_r", 0.002, 3, mode="max", restore_best_weights=True
        ),
    ]
    embedder.fit(
        training_batches(images, labels),
        steps_per_epoch=max(len(images) // 160, 30),
        epochs=50,
        class_weight=CLASS_WEIGHT,
        callbacks=callbacks,
        verbose=2,
    )
    for name, queries in [("pixels", test), ("embeddings", embedder(test))]:
        print(
            f"Test {name}:",
            {k: round(v, 3) for k, v in tf_normops.retrieval_scores(queries, test_labels).items()},
        )

    embeddings = {"Before training": untrained, "After training": embedder(test).numpy()}
    plot(embeddings, test_labels, options.output.with_suffix(".png"))

    # The training images are the catalogue, and an image's id is its row.
    index = tf_normops.layers.NearestNeighbors(k=5)
    index.add(embedder(images), ids=np.arange(len(images)))
    image = keras.Input(images.shape[1:])
    retriever = keras.Model(image, index(embedder(image))[1])
    expected = retriever(test).numpy()
    retriever.export(str(options.output), format="onnx", verbose=False)

    session = onnxruntime.InferenceSession(options.output)
    (ids,) = session.run(None, {session.get_inputs()[0].name: test})
    same, right = np.mean(ids == expected), np.mean(labels[ids[:, 0]] == test_labels)
    print(
        f"{options.output} in ONNX Runtime: {same:.2%} of its ids are Keras's, and {right:.1%} of "
        "the first have the query's class"
    )
    # The two runtimes round the embeddings differently, so a near tie may swap.
    assert same > 0.99


if __name__ == "__main__":
    main()
