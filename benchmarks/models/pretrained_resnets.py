"""keras-hub's ResNets with timm's weights, before and after `fuse`: their logits and their speed.

`make bench-keras-hub` installs keras-hub and runs this.
"""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import snapshot_download
from keras_hub import models
from sklearn.datasets import load_sample_images

import tf_normops
from benchmarks.common.gains import gain_and_limit, leave_out_normalizations
from benchmarks.common.table import chosen

NAMES = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
# ImageNet's, by which these weights were trained.
PIXEL_MEAN, PIXEL_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def classifier(name: str) -> keras.Model:
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    model = models.ImageClassifier.from_preset(folder, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-4), loss, jit_compile=False)
    return model


def images() -> np.ndarray:
    """A pagoda and a dahlia, each also mirrored."""
    pictures = tf.image.resize(np.stack(load_sample_images().images), (224, 224)).numpy() / 255
    pictures = np.concatenate([pictures, pictures[:, :, ::-1]] * 2)
    return np.float32((pictures - PIXEL_MEAN) / PIXEL_DEVIATION)


def compare(name: str, x: np.ndarray) -> None:
    sides = {side: classifier(name) for side in ("Keras", "fused", "none")}
    count = tf_normops.fuse(sides["fused"])
    leave_out_normalizations(sides["none"])
    expected, found = (sides[side].predict_on_batch(x) for side in ("Keras", "fused"))
    np.testing.assert_allclose(found, expected, 0, 1e-4)
    classes = found.argmax(1)

    predict = gain_and_limit({side: partial(m.predict_on_batch, x) for side, m in sides.items()})
    step = gain_and_limit({s: partial(m.train_on_batch, x, classes) for s, m in sides.items()})
    cells = [name, count, step, predict, f"{np.abs(found - expected).max():.0e}", classes[:2]]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    print("Keras's time over the fused model's, and in brackets over that with no normalisation.\n")
    print("| Model | Norms | Step | Predict | Logits off by | Classes |\n|---|" + "--:|" * 5)
    for name in filter(chosen, NAMES):
        compare(name, images())


if __name__ == "__main__":
    main()
