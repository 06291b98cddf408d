"""The softmax losses with both gradients, beside the same losses on stored logits."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.common.table import Table, check_agreement, chosen  # isort: skip

import numpy as np
import tensorflow as tf
import torch
from torch.nn import functional

import tf_normops
from benchmarks.common import real_data
from benchmarks.common.steps import MEMORY_SHOWS, peak_growth, tf_step, torch_step
from tf_normops import losses
from tf_normops._plain_lines import cross_entropy, info_nce, logits, supcon


def torch_logits(x: Any, y: Any, scale: float) -> Any:
    return ((functional.normalize(x) * scale) @ functional.normalize(y).T).float()


def torch_info_nce(x: Any, y: Any, symmetric: bool) -> Any:
    z, right = torch_logits(x, y, 1 / 0.07), torch.arange(len(x))
    rows = functional.cross_entropy(z, right)
    return (rows + functional.cross_entropy(z.T, right)) / 2 if symmetric else rows


def torch_supcon(labels: Any, x: Any) -> Any:
    own = torch.arange(len(x))[:, None] == torch.arange(len(x))
    positive = ((labels[:, None] == labels) & ~own).float()
    return functional.cross_entropy(
        torch_logits(x, x, 10.0).masked_fill(own, -1e9), positive / positive.sum(1, True)
    )


def widened(logit: Any, root: Callable[[Any], Any]) -> Any:
    return logit * math.cos(0.5) - root(64**2 - logit * logit) * math.sin(0.5)


def arcface(labels: tf.Tensor, x: tf.Tensor, centers: tf.Tensor) -> tf.Tensor:
    z = logits(x, centers, 64.0)
    places = tf.stack([tf.range(x.shape[0], dtype=tf.int64), labels], 1)
    own = tf.gather_nd(z, places)
    return cross_entropy(labels, tf.tensor_scatter_nd_add(z, places, widened(own, tf.sqrt) - own))


def torch_arcface(labels: Any, x: Any, centers: Any) -> Any:
    z = torch_logits(x, centers, 64.0)
    z = z.scatter(1, labels[:, None], widened(z.gather(1, labels[:, None]), torch.sqrt))
    return functional.cross_entropy(z, labels)


def points(rows: int, length: int, first: int = 0) -> np.ndarray:
    """Sentence embeddings, cut to a length. Past their own, the next sentence's follows."""
    table = real_data.glosses()
    picked = np.arange(first, first + rows)
    return np.hstack([table.take(picked + i, 0, mode="wrap") for i in (0, 1)])[:, :length].copy()


def cases() -> Iterator[tuple[str, list[Callable[..., Any]], list[np.ndarray]]]:
    """A name; the loss as ours, in stock ops and in PyTorch; and the inputs."""
    both_ways = [losses.info_nce_loss, info_nce, torch_info_nce]
    for length in (64, 128, 384, 512):
        for rows in (1024, 4096, 6000, 8192):
            # Neighbouring glosses are related, as a query and its answer are.
            x, y, size = points(rows, length), points(rows, length, 1), f"{rows} x {length}"
            one_way = [partial(f, symmetric=False) for f in both_ways]
            yield f"InfoNCE, {size}", one_way, [x, y]
            if rows == 4096:
                halves = [side.astype(tf.bfloat16.as_numpy_dtype) for side in (x, y)]
                yield f"InfoNCE in bfloat16, {size}", one_way, halves
            if rows <= 4096 and length in (128, 512):
                yield f"symmetric, {size}", [partial(f, symmetric=True) for f in both_ways], [x, y]
                forms = [losses.supcon_loss, supcon, torch_supcon]
                yield f"SupCon, {size}", forms, [np.arange(rows) // 4, x]
    for rows, classes, length in [(512, 50_000, 128), (512, 39_000, 384), (256, 85_742, 512)]:
        labels = np.arange(rows) * 71
        inputs = [labels, points(classes + 1, length)[labels + 1], points(classes, length)]
        forms = [losses.arcface_loss, arcface, torch_arcface]
        yield f"ArcFace, {rows} x {classes} x {length}", forms, inputs


def portably(loss: Callable[..., tf.Tensor], *inputs: tf.Tensor) -> tf.Tensor:
    with tf_normops.portable():
        return loss(*inputs)


def main() -> None:
    table = Table(
        "Loss and gradients",
        "stock graph",
        "stock XLA",
        "torch.compile",
        "bare matmul",
    )
    for case, (ours, stock, in_torch), inputs in filter(lambda case: chosen(case[0]), cases()):
        torch.compiler.reset()
        runners = {
            "ours": tf_step(ours, *inputs),
            "stock graph": tf_step(stock, *inputs),
            "stock XLA": tf_step(stock, *inputs, jit_compile=True),
            "torch.compile": torch_step(torch.compile(in_torch, dynamic=False), *inputs),
        }
        check_agreement(runners, 0.1 if "bfloat16" in case else 1e-3)
        sides = [tf.constant(array) for array in inputs if array.ndim == 2]
        table.add(
            case,
            runners | {"bare matmul": partial(tf.matmul, sides[0], sides[-1], transpose_b=True)},
            5,
        )
    if chosen("memory") and MEMORY_SHOWS:
        inputs = points(32_768, 128), points(32_768, 128, 1)
        for name, loss in [
            ("kernel", losses.info_nce_loss),
            ("stock form", partial(portably, losses.info_nce_loss)),
        ]:
            print(
                f"\nInfoNCE at 32,768 x 128 by the {name}: "
                f"{peak_growth(tf_step(loss, *inputs))[0] / 1e6:.0f} MB, gradients included."
            )


if __name__ == "__main__":
    main()
