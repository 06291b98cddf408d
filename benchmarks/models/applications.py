"""The models of keras.applications before and after `fuse`, beside TensorFlow's op and PyTorch.

They have random weights, and see crops of photographs through `train_on_batch` with SGD, and
`predict_on_batch`. With the argument "memory", it measures a step's peak instead.
"""

import multiprocessing
import sys
import timeit
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_normops
from benchmarks.common import charts
from benchmarks.common.gains import gains, leave_out_normalizations
from benchmarks.common.steps import peak_growth
from benchmarks.common.table import check_agreement, chosen
from benchmarks.common.timing import THREADS, Runner
from examples.public_data import photographs

SIDES = ("fused", "FusedBatchNormV3", "PyTorch", "none")
CHARTED = {"step": "Training step", "predict": "Predict"}

# For each kind of work, Keras's time over each side's.
Gains = dict[str, dict[str, float]]


class Case(NamedTuple):
    name: str
    torchvision_name: str
    batch: int
    side: int

    def __str__(self) -> str:
        return f"{self.name}, {self.batch} x {self.side}"

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return photographs(self.batch, self.side), np.arange(self.batch)


CASES = [
    Case("MobileNetV2", "mobilenet_v2", 16, 160),
    Case("MobileNetV3Large", "mobilenet_v3_large", 16, 160),
    Case("EfficientNetB0", "efficientnet_b0", 8, 160),
    Case("DenseNet121", "densenet121", 8, 128),
    Case("ResNet50", "resnet50", 16, 128),
]


def use_tensorflows_op(model: keras.Model) -> None:
    """FusedBatchNormV3 in each layer, as in Keras 2."""

    def call(layer: keras.Layer, x: tf.Tensor, training: bool = False, mask: Any = None) -> Any:
        trains = bool(training and layer.trainable)
        moving = [layer.moving_mean, layer.moving_variance]
        y, *averages = tf.compat.v1.nn.fused_batch_norm(
            *(x, layer.gamma, layer.beta, *moving, layer.epsilon),
            is_training=trains,
            exponential_avg_factor=1 - layer.momentum,
        )
        if trains:
            for variable, average in zip(moving, averages, strict=True):
                variable.assign(average)
        return y

    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.call = partial(call, layer)


Change = Callable[[keras.Model], object]
CHANGES: dict[str, Change] = {
    "Keras": lambda _: None,
    "fused": tf_normops.fuse,
    "FusedBatchNormV3": use_tensorflows_op,
    "none": leave_out_normalizations,
}


def compiled_model(case: Case, change: Change, frozen: bool = False) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, case.name)(
        weights=None, input_shape=(case.side,) * 2 + (3,)
    )
    if frozen:
        last_with_weights = next(layer for layer in reversed(model.layers) if layer.weights)
        for layer in model.layers:
            layer.trainable = layer is last_with_weights
    change(model)
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    return model


def torch_runners(case: Case) -> dict[str, Runner]:
    """With its channels last, which is its faster layout on a CPU."""
    import torch  # after `table`, which sets how its threads wait

    # PyPI's torchvision is built for CUDA, so its compiled ops do not load. Its models need none.
    sys.modules.setdefault("torchvision._meta_registrations", types.ModuleType("unused"))
    import torchvision

    torch.set_num_threads(THREADS)
    model = getattr(torchvision.models, case.torchvision_name)()
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    images, labels = map(torch.tensor, case.data())
    images = images.movedim(-1, 1)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(images), labels).backward()
        optimizer.step()

    def predict(images: Any) -> None:
        with torch.inference_mode():
            model.eval()(images)

    return {"step": step, "predict": partial(predict, images), "one": partial(predict, images[:1])}


def compare(case: Case) -> Gains:
    images, labels = case.data()
    models = {name: compiled_model(case, change) for name, change in CHANGES.items()}
    outputs = {"ours": models["fused"], "Keras": models["Keras"]}
    for name, model in outputs.items():  # Each has the same dropout the first time.
        outputs[name] = partial(np.asarray, model(images, training=True))
    check_agreement(outputs, 1e-2)

    by_torch = torch_runners(case)
    work: dict[str, dict[str, Runner]] = {kind: {} for kind in by_torch}
    for name, model in models.items():
        work["step"][name] = partial(model.train_on_batch, images, labels)
        work["predict"][name] = partial(model.predict_on_batch, images)
        work["one"][name] = partial(model.predict_on_batch, images[:1])
    first = {name: timeit.timeit(work["step"][name], number=1) for name in ("Keras", "fused")}
    found = {kind: gains(runs | {"PyTorch": by_torch[kind]}) for kind, runs in work.items()}

    frozen = {name: compiled_model(case, change, frozen=True) for name, change in CHANGES.items()}
    found["frozen"] = gains(
        {name: partial(model.train_on_batch, images, labels) for name, model in frozen.items()}
    )
    for kind, ratios in found.items():
        cells = [f"{ratios[side]:.2f}" if side in ratios else "" for side in SIDES]
        print(f"| {case} | {kind} | {' | '.join(cells)} |")
    print(
        f"| {case} | first step | {first['fused']:.1f} s, from {first['Keras']:.1f} ||||",
        flush=True,
    )
    return found


def draw(found: dict[str, Gains]) -> None:
    figure = charts.new_figure()
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (work, title) in zip(panels, CHARTED.items(), strict=True):
        fused, limits = ([row[work][side] for row in found.values()] for side in ("fused", "none"))
        axes.barh(list(found), limits, color="0.88", label="with no normalisation at all")
        bars = axes.barh(list(found), fused, height=0.5, label="after fuse")
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="times as fast as Keras's own")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    charts.save(figure, "fuse")


def peak_megabytes(case: Case, side: str) -> float:
    model = compiled_model(case, CHANGES[side])
    return peak_growth(partial(model.train_on_batch, *case.data()))[0] / 1e6


def main() -> None:
    if sys.argv[1:] == ["memory"]:
        # Each gets a new process, since memory that an earlier case has freed would hide its own.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for case in CASES:
                before, after = (pool.apply(peak_megabytes, (case, s)) for s in ("Keras", "fused"))
                print(f"{case}: a step peaks at {after:.0f} MB, from {before:.0f}", flush=True)
        return
    print("Keras's time over each other's. The last has no normalisation at all.\n")
    print(f"| Model | Work | {' | '.join(SIDES)} |\n|---|---|{'--:|' * len(SIDES)}")
    found = {case.name: compare(case) for case in CASES if chosen(case.name)}
    if len(found) == len(CASES):
        draw(found)


if __name__ == "__main__":
    main()
