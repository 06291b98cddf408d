"""A whole training step of two small towers, with layers.InfoNCE and with the stock loss."""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common import real_data
from benchmarks.common.table import Table, chosen
from benchmarks.common.timing import Runner, interleaved
from tf_normops._plain_lines import info_nce

ITEMS, FEATURES = 20_000, 64


class StockInfoNCE(keras.layers.Layer):
    def call(self, queries: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        losses = info_nce(queries, candidates)
        self.add_loss(tf.reduce_mean(losses))
        return losses


def train_step(head: Any, batch: int, length: int, jit_compile: bool) -> Runner:
    """A perceptron on sentence embeddings, against a table of items, trained by Adam."""
    keras.utils.set_random_seed(0)
    text, item = keras.Input((FEATURES,)), keras.Input((), dtype="int32")
    queries = keras.layers.Dense(length)(keras.layers.Dense(128, "relu")(text))
    model = keras.Model([text, item], head(queries, keras.layers.Embedding(ITEMS, length)(item)))
    model.compile("adam", jit_compile=jit_compile)
    inputs = [real_data.glosses()[:batch, :FEATURES], np.arange(batch, dtype=np.int32)]
    return partial(model.train_on_batch, [tf.constant(side) for side in inputs])


def main() -> None:
    table = Table("A step of fit, each side with or without XLA as suits it", "stock loss")
    for batch, length in [(3072, 48), (3072, 128), (4096, 64), (6144, 96), (8192, 128)]:
        if not chosen(case := f"batch {batch}, D = {length}"):
            continue
        runners = {}
        for name, head in [("ours", tf_normops.layers.InfoNCE), ("stock loss", StockInfoNCE)]:
            modes = {str(xla): train_step(head(), batch, length, xla) for xla in (False, True)}
            timings = interleaved(modes, 3)
            runners[name] = modes[min(modes, key=lambda mode: timings[mode].median)]
        table.add(case, runners)


if __name__ == "__main__":
    main()
