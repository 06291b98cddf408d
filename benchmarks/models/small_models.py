"""Models with layer and group normalisation before and after `fuse`: a step, and a prediction.

Each also runs with its normalisations left out, which shows the most that any kernel could gain.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_normops
from benchmarks.common.gains import gain_and_limit, leave_out_normalizations
from benchmarks.common.table import check_agreement, chosen
from benchmarks.common.timing import Runner

tf.get_logger().setLevel("ERROR")  # every case is a new trace, which TensorFlow would warn of

Tensor = keras.KerasTensor


def residual_blocks() -> keras.Model:
    y = x = keras.Input((32, 32, 64))
    for _ in range(4):
        activated = layers.Activation("swish")(layers.GroupNormalization(32)(y))
        y = y + layers.Conv2D(64, 3, padding="same")(activated)
    return keras.Model(x, y)


def attention_block(x: Tensor, heads: int, hidden: int, activation: str, causal: bool) -> Tensor:
    width = x.shape[-1]
    attended = layers.MultiHeadAttention(heads, width // heads)(x, x, use_causal_mask=causal)
    x = layers.LayerNormalization()(x + attended)
    return layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(hidden, activation)(x)))


def recommender() -> keras.Model:
    items = keras.Input((50,), dtype="int32")
    y = layers.LayerNormalization()(layers.Embedding(5000, 64)(items))
    for _ in range(2):
        y = attention_block(y, heads=1, hidden=64, activation="relu", causal=True)
    return keras.Model(items, y)


def tower() -> keras.Model:
    y = x = keras.Input((256,))
    for width in (512, 256, 128):
        y = layers.ReLU()(layers.LayerNormalization()(layers.Dense(width)(y)))
    return keras.Model(x, y)


def minilm_encoder() -> keras.Model:
    x = keras.Input((64, 384))
    y = layers.LayerNormalization()(x)
    for _ in range(6):
        y = attention_block(y, heads=12, hidden=1536, activation="gelu", causal=False)
    return keras.Model(x, y)


class Case(NamedTuple):
    name: str
    make: Callable[[], keras.Model]
    batch: int


CASES = [
    Case("residual blocks with group norm", residual_blocks, 16),
    Case("sequential recommender", recommender, 256),
    Case("dense tower", tower, 4096),
    Case("MiniLM's encoder", minilm_encoder, 16),
]


CHANGES = {"Keras": lambda _: None, "fused": tf_normops.fuse, "none": leave_out_normalizations}


def runners(
    case: Case, change: Callable[[keras.Model], object], jit_compile: bool
) -> tuple[Runner, Runner]:
    """Of Keras's own steps, on a batch that is a tensor already."""
    keras.utils.set_random_seed(0)
    model = case.make()
    change(model)
    model.compile("adam", "mse", jit_compile=jit_compile)
    random = np.random.default_rng(0)
    x_shape, y_shape = (
        (case.batch, *shape[1:]) for shape in (model.input_shape, model.output_shape)
    )
    takes_items = model.input.dtype == "int32"
    x = random.integers(5000, size=x_shape) if takes_items else random.standard_normal(x_shape)
    x, y = (
        tf.constant(x, model.input.dtype),
        tf.constant(random.standard_normal(y_shape), "float32"),
    )
    step = tf.function(model.train_step, jit_compile=jit_compile)
    predict = tf.function(model.predict_step, jit_compile=jit_compile)
    return lambda: step((x, y)), lambda: predict((x,))


def main() -> None:
    print("Keras's time over the fused model's, and in brackets over that with no normalisation.\n")
    print("| Model | Step | Predict | Step under XLA | Predict under XLA |\n|---|" + "--:|" * 4)
    for case in filter(lambda case: chosen(case.name), CASES):
        row = []
        for jit_compile in (False, True):
            steps, predictions = {}, {}
            for name, change in CHANGES.items():
                steps[name], predictions[name] = runners(case, change, jit_compile)
            check_agreement({"ours": predictions["fused"], "Keras": predictions["Keras"]}, 1e-4)
            row += [gain_and_limit(steps), gain_and_limit(predictions)]
        print(f"| {case.name} | {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
