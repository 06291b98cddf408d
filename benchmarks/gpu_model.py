"""The GPU's forms beside their plain lines, as modelled for an H100. Nothing here is a timing.

It needs no card. `make bench-gpu-model` turns the kernels off, and sets JAX_PYTHON to a Python that
has XLA's GPU compiler.
"""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common.table import chosen
from tf_normops import _plain_lines as plain
from tf_normops import losses

MODEL = Path(__file__).with_name("common") / "h100_model.py"


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    specs: list[tf.TensorSpec]
    batched: int  # so many first inputs have the batch as their first axis


def points(rows: int, length: int = 128, dtype: tf.DType = tf.float32) -> tf.TensorSpec:
    return tf.TensorSpec([rows, length], dtype)


def loss_case(name: str, ours: Any, line: Any, *specs: tf.TensorSpec) -> Case:
    return Case(name, plain.with_gradients(ours), plain.with_gradients(line), list(specs), 2)


def search_case(metric: str, queries: int, count: int, length: int) -> Case:
    keys = np.zeros((count, length), np.float32)
    index, stored = tf_normops.layers.NearestNeighbors(10, metric), tf.Variable(keys)
    index.add(keys)
    name = f"10 nearest by {metric}, {queries:,} in {count:,} x {length}"
    return Case(name, index, lambda x: plain.top_products(x, stored), [points(queries, length)], 1)


def normalization_case(name: str, shape: list[int], dtype: tf.DType, **options: int) -> Case:
    """Against Keras's layer of that name."""

    def with_gradients(module: Any) -> Callable[..., Any]:
        policy = "float32" if dtype == tf.float32 else f"mixed_{dtype.name}"
        layer = getattr(module, name)(dtype=policy, **options)
        layer.build(shape)

        def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
            y = layer(x)
            return [y, *tf.gradients(y, [x, *(weight.value for weight in layer.weights)], dy)]

        return step

    title = f"{name}, {' x '.join(map(str, shape))}, {dtype.name}"
    steps = with_gradients(tf_normops.layers), with_gradients(keras.layers)
    return Case(title, *steps, [tf.TensorSpec(shape, dtype)] * 2, 2)


def fused_batch_norm_case(shape: list[int], dtype: tf.DType) -> Case:
    """A model of that and a ReLU, against the same without `fuse`."""

    def with_gradients(change: Callable[[keras.Model], object]) -> Callable[..., Any]:
        policy = "float32" if dtype == tf.float32 else f"mixed_{dtype.name}"
        parts = [keras.layers.BatchNormalization(dtype=policy), keras.layers.ReLU(dtype=policy)]
        model = keras.Sequential([keras.Input(shape[1:], dtype=dtype.name), *parts])
        change(model)

        def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
            y = model(x, training=True)
            return [y, *tf.gradients(y, [x, *(w.value for w in model.trainable_weights)], dy)]

        return step

    title = f"fused BatchNormalization, {' x '.join(map(str, shape))}, {dtype.name}"
    steps = with_gradients(tf_normops.fuse), with_gradients(lambda _: None)
    return Case(title, *steps, [tf.TensorSpec(shape, dtype)] * 2, 2)


def cases() -> Iterator[Case]:
    def labels(rows: int) -> tf.TensorSpec:
        return tf.TensorSpec([rows], tf.int32)

    for dtype in (tf.float32, tf.bfloat16):
        yield normalization_case("LayerNormalization", [16_384, 768], dtype)
        yield normalization_case("RMSNormalization", [16_384, 768], dtype)
        yield normalization_case("GroupNormalization", [32, 56, 56, 128], dtype)
        yield normalization_case("GroupNormalization", [32, 128, 56, 56], dtype, axis=1)
        yield fused_batch_norm_case([64, 56, 56, 128], dtype)
    for rows, dtype in [(4096, tf.float32), (8192, tf.bfloat16), (32_768, tf.float32)]:
        sides = [points(rows, dtype=dtype)] * 2
        yield loss_case(
            f"InfoNCE, {rows:,}, {dtype.name}", losses.info_nce_loss, plain.info_nce, *sides
        )
    for batch_size, classes, length in [(512, 85_742, 512), (384, 120_000, 384)]:
        faces = labels(batch_size), points(batch_size, length), points(classes, length)
        name = f"CosFace, {batch_size} x {classes:,} x {length}"
        yield loss_case(name, losses.cosface_loss, plain.class_softmax, *faces)
    batch = labels(4096), points(4096)
    yield loss_case("hard triplet, 4,096", losses.triplet_hard_loss, plain.batch_hard, *batch)
    yield loss_case("semi-hard, 4,096", losses.triplet_semihard_loss, plain.batch_hard, *batch)
    yield loss_case("lifted, 4,096", losses.lifted_struct_loss, plain.lifted, *batch)
    for metric in ("dot", "euclidean"):
        yield search_case(metric, 1024, 1_000_000, 128)
    yield search_case("dot", 768, 600_000, 96)


def modelled(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> dict[str, float]:
    compiled = tf.function(lambda *inputs: function(*inputs), jit_compile=True, autograph=False)
    inputs = [tf.zeros(spec.shape, spec.dtype) for spec in specs]
    program = compiled.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
    # TensorFlow copies an updated variable by an op that StableHLO lacks.
    program = program.replace("mhlo.copy", "stablehlo.convert")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ""}
    command = [os.environ["JAX_PYTHON"], "-P", MODEL]
    done = subprocess.run(
        command, input=program, stdout=subprocess.PIPE, text=True, env=environment, check=True
    )
    return json.loads(done.stdout)


def with_unknown_batch(case: Case) -> Callable[..., Any]:
    signature = [
        tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) if i < case.batched else spec
        for i, spec in enumerate(case.specs)
    ]
    return tf.function(lambda *inputs: case.ours(*inputs), signature, autograph=False)


def main() -> None:
    print("Modelled for an H100 under XLA. A ratio is the plain line's time over ours.\n")
    print("| Work | Ratio | Batch unknown | Kernels | plain | MB | plain |")
    print("|---|" + "--:|" * 6)
    for case in filter(lambda case: chosen(case.name), cases()):
        with tf_normops.for_device("GPU"):
            ours, unknown = (modelled(f, case.specs) for f in (case.ours, with_unknown_batch(case)))
        line = modelled(case.plain, case.specs)
        cells = [f"{line['seconds'] / cost['seconds']:.2f}" for cost in (ours, unknown)]
        cells += [f"{cost['kernels']}" for cost in (ours, line)]
        cells += [f"{cost['bytes'] / 1e6:,.0f}" for cost in (ours, line)]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
