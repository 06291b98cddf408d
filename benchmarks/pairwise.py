"""Pairwise distances and nearest neighbours on Gaussian points, beside their peers."""

from benchmarks.table import Table, check_agreement, chosen  # isort: skip

import faiss
import numpy as np
import tensorflow as tf
import torch

import tf_normops
from benchmarks.pairwise_formulas import expansion
from benchmarks.timing import Runner

LENGTHS = (3, 128, 768, 4096)
K = 10


def points(rows: int, length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, length), np.float32)


def clustered(x: np.ndarray) -> tf.Tensor:
    """Two tight clusters at +100 and -100, on which the peers' results are noise."""
    return tf.constant(np.resize(np.float32([100, -100]), (len(x), 1)) + x / 100)


def report(
    table: Table, case: str, rounds: int, runners: dict[str, Runner], ill_conditioned: Runner
) -> None:
    if chosen(case):
        check_agreement(runners, 1e-4)
        table.add(case, runners | {"ours on far clusters": ill_conditioned}, rounds)


def matrix(table: Table, length: int) -> None:
    x, y = points(2048, length, 0), points(2048, length, 1)
    tensors, hard = (tf.constant(x), tf.constant(y)), (clustered(x), clustered(y))
    stock = tf.function(lambda x, y: tf.sqrt(expansion(x, y)))

    def with_faiss() -> np.ndarray:
        squares = faiss.pairwise_distances(x, y)
        return np.sqrt(np.abs(squares, out=squares), out=squares)

    runners: dict[str, Runner] = {
        "ours": lambda: tf_normops.pairwise_distance(*tensors),
        "faiss": with_faiss,
        "torch": lambda: torch.cdist(torch.from_numpy(x), torch.from_numpy(y)),
        "stock": lambda: stock(*tensors),
    }
    report(
        table,
        f"2048x2048 matrix, D = {length}",
        21,
        runners,
        lambda: tf_normops.pairwise_distance(*hard),
    )


def search(table: Table, queries: int, keys: int, length: int) -> None:
    x, y = points(queries, length, 0), points(keys, length, 1)
    tensors, hard = (tf.constant(x), tf.constant(y)), (clustered(x), clustered(y))
    index = faiss.IndexFlatL2(length)
    index.add(y)
    stock = tf.function(lambda x, y: tf.sqrt(-tf.math.top_k(-expansion(x, y), K).values))
    runners: dict[str, Runner] = {
        "ours": lambda: tf_normops.nearest_neighbors(*tensors, K)[0],
        "faiss": lambda: np.sqrt(index.search(x, K)[0]),
        "torch": lambda: torch.cdist(torch.from_numpy(x), torch.from_numpy(y)).topk(
            K, largest=False
        )[0],
        "stock": lambda: stock(*tensors),
    }
    case = f"{K} nearest of {keys} for {queries}, D = {length}"
    report(table, case, 9, runners, lambda: tf_normops.nearest_neighbors(*hard, K))


def main() -> None:
    table = Table("Gaussian points", "faiss", "torch", "stock", "ours on far clusters")
    for length in LENGTHS:
        matrix(table, length)
    for length in LENGTHS:
        search(table, 1024, 100_000 if length <= 128 else 10_000, length)
    search(table, 1, 100_000, 128)


if __name__ == "__main__":
    main()
