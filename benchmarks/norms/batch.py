"""batch_norm with an activation, on the tensors that real models normalise.

The models have random weights, and see crops of photographs.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common.steps import layer_step
from benchmarks.common.table import Table, check_agreement, chosen
from benchmarks.common.timing import THREADS, Runner
from examples.public_data import photographs

EPSILON = 1e-3
BATCH = 16
RIVALS = ("Keras", "Keras XLA", "FusedBatchNormV3", "PyTorch", "torch.compile", "ReLU")
# By the model and its images' side: the layers whose inputs are taken.
LAYERS = {
    ("MobileNetV2", 224): [
        "expanded_conv_project_BN",
        "bn_Conv1",
        "block_1_project_BN",
        "block_2_expand_BN",
        "block_4_expand_BN",
        "block_7_expand_BN",
        "Conv_1_bn",
    ],
    ("ResNet50", 128): ["conv3_block1_3_bn", "conv5_block3_3_bn"],
}


class Case(NamedTuple):
    x: np.ndarray
    axis: int
    activation: str

    def __str__(self) -> str:
        layout = {2: "rows"}.get(self.x.ndim, "last" if self.axis == -1 else "first")
        shape = " x ".join(map(str, self.x.shape))
        return f"{shape}, {layout}, {self.activation}, {self.x.nbytes / 2**20:.0f} MiB"


@functools.cache
def inputs_of_norms() -> list[np.ndarray]:
    found = []
    for (name, side), layers in LAYERS.items():
        keras.utils.set_random_seed(0)
        model = getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
        cut = keras.Model(model.input, [model.get_layer(layer).input for layer in layers])
        found += [maps.numpy() for maps in cut(photographs(BATCH, side), training=True)]
    patches = photographs(4096, 8).reshape(4096, -1)
    dense = [
        keras.layers.Dense(width)(patches[:rows]) for rows, width in [(4096, 512), (1024, 2000)]
    ]
    return found + [rows.numpy() for rows in dense]


def cases() -> Iterator[Case]:
    for number, x in enumerate(inputs_of_norms()):
        one, other = np.roll(["relu", "silu"], number).tolist()
        yield Case(x, -1, one)
        if x.ndim == 4:
            yield Case(np.ascontiguousarray(np.moveaxis(x, -1, 1)), 1, other)


def tf_runners(case: Case, dy: np.ndarray) -> dict[str, Runner]:
    layer = keras.layers.BatchNormalization(case.axis, epsilon=EPSILON)
    layer.build(case.x.shape)
    weights = [layer.gamma.value, layer.beta.value]
    activate = keras.layers.Activation(case.activation)

    def ours(x: tf.Tensor) -> tf.Tensor:
        return tf_normops.batch_norm(x, *weights, case.axis, EPSILON, activation=case.activation)

    def by_keras(x: tf.Tensor) -> tf.Tensor:
        return activate(layer(x, training=True))

    def by_tensorflow(x: tf.Tensor) -> tf.Tensor:
        images = x if x.shape.rank == 4 else tf.reshape(x, [-1, 1, 1, x.shape[-1]])
        data_format = "NHWC" if case.axis == -1 else "NCHW"
        y, *_ = tf.compat.v1.nn.fused_batch_norm(images, *weights, None, None, EPSILON, data_format)
        return activate(tf.reshape(y, x.shape))

    tensors = tf.constant(case.x), tf.constant(dy)
    return {
        "ours": layer_step(ours, *tensors, weights),
        "Keras": layer_step(by_keras, *tensors, weights),
        "Keras XLA": layer_step(by_keras, *tensors, weights, jit_compile=True),
        "FusedBatchNormV3": layer_step(by_tensorflow, *tensors, weights),
    }


def torch_runners(case: Case, dy: np.ndarray) -> dict[str, Runner]:
    import torch  # after `table`, which sets how its threads wait

    torch.set_num_threads(THREADS)
    torch.compiler.reset()  # or it would run out of recompilations, and run eagerly
    functional, channels = torch.nn.functional, case.x.shape[case.axis]
    inputs = [torch.tensor(case.x), torch.ones(channels), torch.zeros(channels)]
    for tensor in inputs:
        tensor.requires_grad_()
    dy_tensor = torch.tensor(dy)

    def normalize(x: Any, *weights: Any) -> Any:
        # These are views, by which it finds its kernel for channels that come last.
        z = functional.batch_norm(x.movedim(case.axis, 1), None, None, *weights, True, eps=EPSILON)
        return getattr(functional, case.activation)(z, inplace=True).movedim(1, case.axis)

    def step(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(*inputs), inputs, dy_tensor)[0]

    compiled = torch.compile(normalize, dynamic=False, fullgraph=True)
    return {"PyTorch": lambda: step(normalize), "torch.compile": lambda: step(compiled)}


def inference_runners(case: Case) -> dict[str, Runner]:
    x = tf.constant(case.x)
    _, *moments = tf_normops.batch_norm(x, axis=case.axis, return_moments=True)
    scale, offset, *moments = map(tf.Variable, [moments[0] * 0 + 1, moments[0] * 0, *moments])

    @tf.function(autograph=False)
    def ours(x: tf.Tensor) -> tf.Tensor:
        options = {"moments": moments, "activation": case.activation}
        return tf_normops.batch_norm(x, scale, offset, case.axis, EPSILON, **options)

    relu = tf.function(lambda x: tf.nn.relu(x), autograph=False)
    return {"ours": lambda: ours(x), "ReLU": lambda: relu(x)}


def main() -> None:
    training = Table("Training, with all gradients", *RIVALS)
    for case in filter(lambda case: chosen(f"training, {case}"), cases()):
        dy = np.random.default_rng(0).standard_normal(case.x.shape, np.float32)
        runners = tf_runners(case, dy) | torch_runners(case, dy)
        check_agreement(runners, 5e-3)  # a few values fall on different sides of a ReLU's kink
        runners["ReLU"] = layer_step(tf.nn.relu, tf.constant(case.x), tf.constant(dy))
        training.add(str(case), runners, rounds=5)
    inference = Table("Inference", "ReLU")
    for case in filter(lambda case: chosen(f"inference, {case}"), cases()):
        inference.add(str(case), inference_runners(case))

    with_nans = Table("Training on NaNs, beside the same on numbers", "numbers")
    for case in filter(lambda case: chosen(f"NaNs, {case}"), list(cases())[:2]):
        nans = case._replace(x=case.x * np.nan)
        runners = {"ours": nans, "numbers": case}
        with_nans.add(
            str(case), {name: tf_runners(c, case.x)["ours"] for name, c in runners.items()}
        )


if __name__ == "__main__":
    main()
