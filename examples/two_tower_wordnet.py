"""A reverse dictionary: trains two towers to find a word from its definition, at batch 8,192.

Give it the folder that holds WordNet's data.noun. It trains once with layers.InfoNCE and once with
the same loss in stock ops under XLA. Each has a process of its own, to compare their memory.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse
import math
import multiprocessing
import re
import resource
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from public_data import wordnet

import tf_normops

BATCH, TEMPERATURE, HELD_OUT = 8192, 0.1, 4000
BUCKETS, TOKENS, FEATURES = 2**16, 16, 128


def tokens(texts: list[str]) -> np.ndarray:
    """The first five letters of each word, hashed. 0 is padding."""
    rows = np.zeros((len(texts), TOKENS), np.int32)
    for row, text in zip(rows, texts, strict=True):
        words = re.findall(r"\w+", text.lower())[:TOKENS]
        row[: len(words)] = [1 + zlib.crc32(word[:5].encode()) % (BUCKETS - 1) for word in words]
    return rows


class StockInfoNCE(keras.layers.Layer):
    """What tf_normops.layers.InfoNCE computes here, with all the logits stored."""

    def build(self) -> None:
        start = keras.initializers.Constant(math.log(TEMPERATURE))
        self.log_temperature = self.add_weight((), start)

    @property
    def temperature(self) -> float:
        return math.exp(self.log_temperature.numpy())

    def call(
        self,
        queries: tf.Tensor,
        candidates: tf.Tensor,
        ids: tf.Tensor,
        sampling_probability: tf.Tensor,
    ) -> tf.Tensor:
        queries, candidates = (tf.math.l2_normalize(side, 1) for side in (queries, candidates))
        logits = tf.matmul(queries / tf.exp(self.log_temperature), candidates, transpose_b=True)
        logits -= tf.math.log(sampling_probability)
        right = tf.range(tf.shape(ids)[0])
        duplicates = tf.equal(ids[:, None], ids) & tf.not_equal(right[:, None], right)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            right, tf.where(duplicates, -1e9, logits)
        )
        self.add_loss(tf.reduce_mean(losses))
        return losses


def towers() -> tuple[keras.Model, keras.Model]:
    """For definitions and for words. They share a table, so a word starts near its definitions."""
    table = keras.layers.Embedding(BUCKETS, FEATURES, mask_zero=True)
    definition, word = (keras.Input((TOKENS,), dtype="int32") for _ in range(2))
    definition_mean, word_mean = (
        keras.layers.GlobalAveragePooling1D()(table(text)) for text in (definition, word)
    )
    # Only a definition has a grammar to make sense of.
    hidden = keras.layers.Dense(FEATURES, "relu")(definition_mean)
    correction = keras.layers.Dense(FEATURES, kernel_initializer="zeros")(hidden)
    return keras.Model(definition, definition_mean + correction), keras.Model(word, word_mean)


def joined(
    definition_tower: keras.Model, word_tower: keras.Model, head: keras.Layer
) -> keras.Model:
    """It is made of the towers' layers. Keras cannot reload nested models that share a layer."""
    word_id, probability = keras.Input((), dtype="int32"), keras.Input(())
    losses = head(definition_tower.output, word_tower.output, word_id, probability)
    return keras.Model([definition_tower.input, word_tower.input, word_id, probability], losses)


def train(folder: Path, epochs: int, ours: bool) -> str:
    keras.utils.set_random_seed(0)
    words, glosses = zip(*wordnet(folder), strict=True)
    entries, ids, senses = np.unique(words, return_inverse=True, return_counts=True)
    # A word with many senses is in more batches, and would be pushed away too often.
    data = [tokens(list(glosses)), tokens(list(words)), ids, senses[ids] / len(words)]

    definition_tower, word_tower = towers()
    head = (
        tf_normops.layers.InfoNCE(TEMPERATURE, learn_temperature=True) if ours else StockInfoNCE()
    )
    model = joined(definition_tower, word_tower, head)
    model.compile(keras.optimizers.Adam(0.01), jit_compile=not ours)

    # Each held-out definition looks for its word among all entries.
    scores = tf_normops.callbacks.RetrievalScores(
        data[0][:HELD_OUT],
        ids[:HELD_OUT],
        tokens(list(entries)),
        np.arange(len(entries)),
        ks=[10],
        metric="cosine",
        scores=["recall", "mrr"],
        embedder=definition_tower,
        key_embedder=word_tower,
        batch_size=BATCH,
    )
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    history = model.fit([side[HELD_OUT:] for side in data], None, BATCH, epochs, 0, [scores, clock])
    recalls = " ".join(f"{recall:.1%}" for recall in history.history["val_recall_at_10"])
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{np.median(np.diff(ends)) * 1e3:.0f} ms a step, and {megabytes:.0f} MB at the peak.\n"
        f"  recall@10 among {len(entries):,} entries, by epoch: {recalls}; "
        f"MRR@10 {history.history['val_mrr_at_10'][-1]:.3f}; temperature {head.temperature:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    for name, ours in [("layers.InfoNCE", True), ("stock loss under XLA", False)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(
                f"{name}: {process.submit(train, options.wordnet, options.epochs, ours).result()}"
            )


if __name__ == "__main__":
    main()
