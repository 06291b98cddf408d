"""A reverse dictionary: trains two towers to find a word from its definition, at batch 8,192.

Give it the folder that holds WordNet's data.noun. It trains once with InfoNCELoss and once with the
same loss in stock ops, each in a process of its own so that their memory can be compared.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import argparse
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


def stock_loss(ids: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
    queries, candidates = tf.unstack(tf.math.l2_normalize(pairs, -1), 2, 1)
    ids, right = tf.reshape(ids, [-1]), tf.range(tf.shape(pairs)[0])
    logits = tf.matmul(queries / TEMPERATURE, candidates, transpose_b=True)
    duplicates = tf.equal(ids[:, None], ids) & tf.not_equal(right[:, None], right)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(right, tf.where(duplicates, -1e9, logits))


def train(folder: Path, epochs: int, ours: bool) -> str:
    keras.utils.set_random_seed(0)
    words, glosses = zip(*wordnet(folder), strict=True)
    entries, ids = np.unique(words, return_inverse=True)
    pairs = [tokens(list(glosses)), tokens(list(words))]

    # The towers share their table, so a word that a gloss uses starts out near it.
    table, text = (
        keras.layers.Embedding(BUCKETS, FEATURES, mask_zero=True),
        keras.Input((TOKENS,), dtype="int32"),
    )
    tower = keras.Model(text, keras.layers.GlobalAveragePooling1D()(table(text)))
    inputs = [keras.Input((TOKENS,), dtype="int32") for _ in pairs]
    model = keras.Model(inputs, keras.ops.stack([tower(side) for side in inputs], 1))
    model.compile(
        keras.optimizers.Adam(0.01),
        tf_normops.losses.InfoNCELoss(TEMPERATURE) if ours else stock_loss,
    )

    def recall_at_10() -> float:
        """Of the held-out definitions, among all entries."""
        keys, queries = (
            tower.predict(x, BATCH, verbose=0) for x in (tokens(list(entries)), pairs[0][:HELD_OUT])
        )
        found = tf_normops.nearest_neighbors(queries, keys, 10, "cosine")[1].numpy()
        return (found == ids[:HELD_OUT, None]).any(1).mean()

    before, ends = recall_at_10(), []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit([side[HELD_OUT:] for side in pairs], ids[HELD_OUT:], BATCH, epochs, 0, [clock])
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"recall@10 among {len(entries):,} entries {before:.1%} before, {recall_at_10():.1%} "
        f"after; {np.median(np.diff(ends)) * 1e3:.0f} ms a step; {megabytes:.0f} MB at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    for name, ours in [("InfoNCELoss", True), ("stock loss", False)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(
                f"{name}: {process.submit(train, options.wordnet, options.epochs, ours).result()}"
            )


if __name__ == "__main__":
    main()
