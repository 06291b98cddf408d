"""Pairwise distances, nearest neighbours and the semi-hard loss beside their peers."""

import os

# Idle OpenMP threads would spin on the cores that the next rival needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import faiss
import numpy as np
import tensorflow as tf
import torch

import tf_normops
from benchmarks.pairwise_formulas import cubic_semihard, expansion
from benchmarks.timing import Runner, interleaved

LENGTHS = (3, 128, 768, 4096)
K = 10


def points(rows: int, length: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, length), np.float32)


def clustered(x: np.ndarray) -> tf.Tensor:
    """Two tight clusters at +100 and -100, on which the peers' results are noise."""
    return tf.constant(np.resize(np.float32([100, -100]), (len(x), 1)) + x / 100)


def report(
    case: str, rounds: int, runners: dict[str, Runner], ill_conditioned: Runner | None = None
) -> None:
    expected = np.asarray(runners["ours"]())
    for name, runner in runners.items():
        np.testing.assert_allclose(np.asarray(runner()), expected, 1e-3, 5e-3, err_msg=name)
    timings = interleaved(runners | ({"ill": ill_conditioned} if ill_conditioned else {}), rounds)
    ours = timings["ours"].median
    cells = [
        f"{timings[n].median * 1e3:.1f}" if n in timings else ""
        for n in ("ours", "faiss", "torch", "stock")
    ]
    cells.append(f"{min(timings[name].median for name in runners if name != 'ours') / ours:.2f}")
    cells.append(f"{timings['ill'].median / ours:.1f}" if ill_conditioned else "")
    print(f"| {case} | {' | '.join(cells)} | {timings['ours'].spread:.0%} |", flush=True)


def matrix(length: int) -> None:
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
        f"2048x2048 matrix, D = {length}", 21, runners, lambda: tf_normops.pairwise_distance(*hard)
    )


def search(queries: int, keys: int, length: int) -> None:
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
    report(case, 9, runners, lambda: tf_normops.nearest_neighbors(*hard, K))


def semihard() -> None:
    labels, x = tf.range(256) // 8, tf.constant(points(256, 128, 0))

    @tf.function
    def gradient(loss: object, labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.gradients(loss(labels, x), x)[0]

    runners: dict[str, Runner] = {
        "ours": lambda: gradient(tf_normops.losses.triplet_semihard_loss, labels, x),
        "stock": lambda: gradient(cubic_semihard, labels, x),
    }
    report("semi-hard loss with gradient, batch 256", 21, runners)


def main() -> None:
    columns = (
        "ours | faiss | torch | stock | fastest peer / ours | ill-conditioned / ordinary | spread"
    )
    print(f"\nMilliseconds, float32.\n\n| Case | {columns} |\n|---|" + "--:|" * 7)
    for length in LENGTHS:
        matrix(length)
    for length in LENGTHS:
        search(1024, 100_000 if length <= 128 else 10_000, length)
    search(1, 100_000, 128)
    semihard()


if __name__ == "__main__":
    main()
