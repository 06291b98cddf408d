"""Exports without the plugin, beside plain lines in the same runtime: the search, and the norms."""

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
from benchmarks.common.table import Table, check_agreement, chosen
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


def exported(model: keras.Model, runtime: str, folder: str, inputs: np.ndarray) -> Runner:
    path = str(
        Path(tempfile.mkdtemp(dir=folder), "model.tflite" if runtime == "litert" else "model")
    )
    model(inputs)
    with tf_normops.portable():
        model.export(path, runtime, verbose=False)
    return RUNTIMES[runtime](path, inputs)


def ssd_head() -> None:
    """On the feature map that SSD300 normalises: the layer alone, and with its box predictor."""
    table = Table("CrossChannelNormalization on 38 x 38 x 512", "plain")
    features = np.maximum(np.random.default_rng(0).standard_normal((1, 38, 38, 512), np.float32), 0)
    scale = np.linspace(15, 25, 512, dtype=np.float32)
    ours = tf_normops.layers.CrossChannelNormalization()
    ours.build(features.shape)
    ours.scale.assign(scale)
    forms = {
        "ours": ours,
        "plain": keras.layers.Lambda(lambda x: tf.math.l2_normalize(x, -1) * scale),
    }
    for name, rest in [("alone", []), ("with boxes", [keras.layers.Conv2D(16, 3, padding="same")])]:
        for runtime in ("onnx", "litert"):
            if not chosen(case := f"SSD, {name}, {runtime}"):
                continue
            with tempfile.TemporaryDirectory() as folder:
                runners = {}
                for form, layer in forms.items():
                    model = keras.Sequential([keras.Input(features.shape[1:], 1), layer, *rest])
                    runners[form] = exported(model, runtime, folder, features)
            check_agreement(runners, 1e-5)
            table.add(case, runners, 15)


def normalizations() -> None:
    """Our layers beside Keras's, on BERT's activations and on those of a convolutional network."""
    table = Table("Layer and group normalisation", "Keras")
    for name, shape, options in [
        ("LayerNormalization", (1, 128, 768), {}),
        ("LayerNormalization", (16, 128, 768), {}),
        ("GroupNormalization", (1, 56, 56, 128), {}),
        ("GroupNormalization", (8, 14, 14, 512), {}),
        ("GroupNormalization", (1, 128, 56, 56), {"axis": 1}),
    ]:
        features = np.random.default_rng(0).standard_normal(shape, np.float32)
        for runtime in RUNTIMES:
            if not chosen(case := f"{name}, {' x '.join(map(str, shape))}, {runtime}"):
                continue
            with tempfile.TemporaryDirectory() as folder:
                runners = {}
                for form, module in [("ours", tf_normops.layers), ("Keras", keras.layers)]:
                    layer = getattr(module, name)(**options)
                    model = keras.Sequential([keras.Input(shape[1:]), layer])
                    # A converter would drop a scale of ones and an offset of zeros.
                    model.set_weights([np.linspace(1, 2, len(w)) for w in model.get_weights()])
                    runners[form] = exported(model, runtime, folder, features)
            check_agreement(runners, 1e-4)
            table.add(case, runners, 15)


def search() -> None:
    table = Table("Queries through the exported layer", "plain", "our function")
    reduced = principal_components(images(), 64)
    for name, points, rows in [
        ("Fashion-MNIST by PCA", reduced[:20_256], 256),
        ("Fashion-MNIST by PCA", reduced, 64),
        ("Fashion-MNIST by PCA", reduced, 1),
        ("glosses", glosses(), 64),
    ]:
        queries, keys = points[:rows], points[rows:]
        for runtime in RUNTIMES:
            if not chosen(case := f"{name}, {rows} in {len(keys)} x {keys.shape[1]}, {runtime}"):
                continue
            runners = {}
            with tempfile.TemporaryDirectory() as folder:
                for form, layer in searches(keys).items():
                    x = keras.Input(keys.shape[1:])
                    runners[form] = exported(keras.Model(x, layer(x)), runtime, folder, queries)
            expected = tf_normops.nearest_neighbors(queries, keys, K)[1].numpy()
            assert all(np.mean(np.asarray(run()) == expected) > 0.99 for run in runners.values())
            table.add(case, runners)


if __name__ == "__main__":
    ssd_head()
    normalizations()
    search()
