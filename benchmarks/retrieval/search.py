"""Exact search on real data, beside faiss, PyTorch and a bare matmul of the same size."""

from functools import partial

from benchmarks.common.table import Table, check_agreement, chosen  # isort: skip

import faiss
import numpy as np
import tensorflow as tf
import torch

import tf_normops
from benchmarks.common.real_data import DATASETS
from benchmarks.common.timing import Runner
from tf_normops._plain_lines import squared_distances

QUERIES = 1024


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def faiss_indexes(keys: np.ndarray, metric: str) -> dict[str, faiss.Index]:
    """They get the cosine's keys at unit length. Panorama's rotation is learnt beforehand."""
    length = keys.shape[1]
    indexes = {
        "faiss flat": faiss.IndexFlatL2(length)
        if metric == "euclidean"
        else faiss.IndexFlatIP(length)
    }
    if metric != "dot":
        indexes["Panorama"] = faiss.index_factory(length, f"PCA{length},FlatL2Panorama8_1024")
    for index in indexes.values():
        index.train(keys[:10_000])
        index.add(keys)
    return indexes


def in_torch(queries: np.ndarray, keys: np.ndarray, k: int, metric: str) -> Runner:
    queries, keys = torch.from_numpy(queries), torch.from_numpy(keys)
    bias = (keys * keys).sum(1) * (-0.5 if metric == "euclidean" else 0)
    return lambda: torch.addmm(bias, queries, keys.T).topk(k)[1]


def searches(table: Table, name: str, points: np.ndarray, metric: str) -> None:
    sizes = {
        f"{name}, {metric}, {rows} queries, k = {k}": (rows, k)
        for rows, k in [(QUERIES, 10), (QUERIES, 100), (1, 10)]
    }
    if not any(map(chosen, sizes)):
        return
    theirs = unit(points) if metric == "cosine" else points
    indexes, keys = faiss_indexes(theirs[QUERIES:], metric), tf.constant(points[QUERIES:])
    layer = tf_normops.layers.NearestNeighbors(10, metric)
    layer.add(keys)
    for case in filter(chosen, sizes):
        rows, k = sizes[case]
        queries = tf.constant(points[:rows])
        function = partial(
            tf.function(partial(tf_normops.nearest_neighbors, k=k, metric=metric)), queries, keys
        )
        ours = partial(tf.function(layer), queries) if rows == 1 else function
        runners = {
            "ours": lambda f=ours: f()[1],
            "torch": in_torch(theirs[:rows], theirs[QUERIES:], k, metric),
        }
        runners |= {
            n: lambda i=i, q=theirs[:rows], k=k: i.search(q, k)[1] for n, i in indexes.items()
        }
        expected = np.asarray(runners["ours"]())
        for peer, runner in runners.items():
            assert np.mean(np.asarray(runner()) == expected) > 0.95, peer  # near ties may swap
        runners["bare matmul"] = partial(tf.matmul, queries, keys, transpose_b=True)
        table.add(case, runners | ({"our function": function} if rows == 1 else {}), 5)


def awkward_data(points: np.ndarray) -> None:
    """Data on which no bound rules a key out, beside the same search on data in random order."""
    table = Table("Awkward data", "ordinary data")
    queries, keys = points[:QUERIES], points[QUERIES:]
    blanked = queries * (np.arange(QUERIES) % 2)[:, None].astype(np.float32)
    drifting = keys + np.linspace(1, 0, len(keys), dtype=np.float32)[:, None] * keys.std() * 10
    for case, metric, awkward in [
        ("half of the queries zero, cosine", "cosine", (blanked, keys)),
        ("half of the queries zero, dot", "dot", (blanked, keys)),
        ("keys that drift towards the queries", "euclidean", (queries, drifting)),
    ]:
        if chosen(case):
            search = tf.function(partial(tf_normops.nearest_neighbors, k=10, metric=metric))
            ordinary = queries, np.random.default_rng(0).permutation(awkward[1])
            inputs = {"ours": awkward, "ordinary data": ordinary}
            table.add(case, {n: partial(search, *map(tf.constant, x)) for n, x in inputs.items()})


def matrix(table: Table, case: str, points: np.ndarray) -> None:
    x, y = tf.constant(points[:2048]), tf.constant(points[2048:4096])

    def stock(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(squared_distances(x, y))

    functions = {
        "ours": tf.function(tf_normops.pairwise_distance),
        "stock graph": tf.function(stock),
        "stock XLA": tf.function(stock, jit_compile=True),
    }
    runners = {name: partial(function, x, y) for name, function in functions.items()}
    check_agreement(runners, 1e-4)
    table.add(case, runners, 15)


def main() -> None:
    data = {name: load() for name, load in DATASETS.items()}
    table = Table("Search", "bare matmul", "faiss flat", "Panorama", "torch", "our function")
    for name, points in data.items():
        for metric in ("euclidean", "cosine", "dot"):
            searches(table, name, points, metric)
    awkward_data(data["glosses"])
    table = Table("2048 x 2048 distances", "stock graph", "stock XLA")
    for name, points in data.items():
        if chosen(case := f"{name}, matrix"):
            matrix(table, case, points)


if __name__ == "__main__":
    main()
