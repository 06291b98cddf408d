"""Trains an embedder on two worker processes, each of which mines the whole batch.

It starts both workers on this machine, and then checks that one device alone takes the same steps.
On a real cluster, run `train` on each machine with a TF_CONFIG that lists them all.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import json
import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import tf_normops

STEPS = 20


def train(strategy: tf.distribute.Strategy) -> list[float]:
    """The loss of each step."""
    images, labels = load_digits(return_X_y=True)
    images = np.float32(images / 16)
    with strategy.scope():
        start = keras.initializers.GlorotUniform(seed=0)
        embedder = keras.Sequential(
            [keras.Input((64,)), keras.layers.Dense(16, None, False, start)]
        )
        optimizer = keras.optimizers.SGD(0.1)
        optimizer.build(embedder.trainable_weights)
    loss = tf_normops.losses.SupConLoss(across_replicas=True)

    def replica_step(rows: tf.Tensor) -> tf.Tensor:
        own = tf.split(rows, strategy.num_replicas_in_sync)
        own = tf.gather(own, tf.distribute.get_replica_context().replica_id_in_sync_group)
        with tf.GradientTape() as tape:
            # A loss class gives this replica's share, so nothing is divided here.
            share = loss(tf.gather(labels, own), embedder(tf.gather(images, own), training=True))
        weights = embedder.trainable_weights
        optimizer.apply(tape.gradient(share, weights), weights)
        return share

    @tf.function
    def step(rows: tf.Tensor) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, (rows,)), None)

    # With the same seed, all workers draw the same batches.
    keras.utils.set_random_seed(0)
    batches = tf_normops.class_balanced_batches(labels, 8, 8, seed=0, full_batches=True)
    return [float(step(rows)) for rows in batches.take(STEPS)]


def worker(addresses: list[str], index: int) -> list[float]:
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return train(tf.distribute.MultiWorkerMirroredStrategy())


def main() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, two)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        together, _ = processes.map(worker, [addresses] * 2, range(2))
    alone = train(tf.distribute.get_strategy())
    print(f"Two workers: the loss falls from {together[0]:.4f} to {together[-1]:.4f}.")
    print(f"One device:  the loss falls from {alone[0]:.4f} to {alone[-1]:.4f}.")
    np.testing.assert_allclose(together, alone, 1e-4)


if __name__ == "__main__":
    main()
