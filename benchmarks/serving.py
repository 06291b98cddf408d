"""Exported search without the plugin, beside a plain matmul and top-k in the same runtime."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tf_normops
from benchmarks.common.real_data import glosses, images, principal_components
from benchmarks.common.table import Table, chosen
from benchmarks.common.timing import THREADS, Runner

K = 10


def saved_model(path: str, queries: np.ndarray) -> Runner:
    loaded = tf.saved_model.load(path)
    return partial(lambda model, x: model.serve(x), loaded, tf.constant(queries))


def onnx(path: str, queries: np.ndarray) -> Runner:
    session = onnxruntime.InferenceSession(path)
    return lambda: session.run(None, {session.get_inputs()[0].name: queries})[0]


def litert(path: str, queries: np.ndarray) -> Runner:
    runner = Interpreter(path, num_threads=THREADS).get_signature_runner()
    return lambda: next(iter(runner(**dict.fromkeys(runner.get_input_details(), queries)).values()))


RUNTIMES = {"tf_saved_model": saved_model, "onnx": onnx, "litert": litert}


def searches(keys: np.ndarray) -> dict[str, Callable[[keras.KerasTensor], keras.KerasTensor]]:
    index = tf_normops.layers.NearestNeighbors(K)
    index.add(keys)
    bias = -0.5 * (keys * keys).sum(1)
    functions = {
        "plain": lambda x: tf.math.top_k(tf.matmul(x, keys, transpose_b=True) + bias, K).indices,
        "our function": lambda x: tf_normops.nearest_neighbors(x, keys, K)[1],
    }
    return {"ours": lambda x: index(x)[1]} | {
        n: keras.layers.Lambda(f, (K,)) for n, f in functions.items()
    }


def main() -> None:
    table = Table("Queries through the exported layer", "plain", "our function")
    reduced = principal_components(images(), 64)
    for name, points, rows in [
        ("Fashion-MNIST by PCA", reduced[:20_256], 256),
        ("Fashion-MNIST by PCA", reduced, 64),
        ("glosses", glosses(), 64),
    ]:
        queries, keys = points[:rows], points[rows:]
        for runtime, load in RUNTIMES.items():
            if not chosen(case := f"{name}, {rows} in {len(keys)} x {keys.shape[1]}, {runtime}"):
                continue
            runners = {}
            with tempfile.TemporaryDirectory() as folder, tf_normops.portable():
                for i, (form, search) in enumerate(searches(keys).items()):
                    x = keras.Input(keys.shape[1:])
                    path = str(Path(folder, f"{i}.tflite" if runtime == "litert" else str(i)))
                    model = keras.Model(x, search(x))
                    model(queries)
                    model.export(path, runtime, verbose=False)
                    runners[form] = load(path, queries)
            expected = tf_normops.nearest_neighbors(queries, keys, K)[1].numpy()
            assert all(np.mean(np.asarray(run()) == expected) > 0.99 for run in runners.values())
            table.add(case, runners)


if __name__ == "__main__":
    main()
