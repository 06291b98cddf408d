"""Each registered op as a function of stock ops, from its inputs to its outputs.

A gradient op is the derivative of its forward op's definition, so no formula is written twice.
Higher derivatives and batching are derived from these.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_normops import _stock

Tensors = Sequence[tf.Tensor]
Definition = Callable[..., Tensors]
GetAttr = Callable[[str], Any]

# For each op named ...Grad, the attributes that say which gradients are wanted.
_WANTED_ATTRS = {
    "Normops>L2NormalizeGrad": (),
    "Normops>CrossChannelNormGrad": ("num_dx", "num_dscale"),
    "Normops>SquaredL2DistanceGrad": ("num_dx", "num_dy"),
    "Normops>CosineSimilarityGrad": ("num_dx", "num_dy"),
}
GRADIENT_OPS = (*_WANTED_ATTRS, "Normops>PairwisePull")


def _epsilon(attr: GetAttr) -> tuple[float, str]:
    return float(attr("epsilon")), tf.compat.as_str(attr("epsilon_mode"))


def _metric(attr: GetAttr) -> str:
    return str(tf.compat.as_str(attr("metric")))


def _l2_normalize(attr: GetAttr, x: tf.Tensor) -> Tensors:
    first, count = attr("axis"), attr("num_axes")
    if count >= 0:
        axes = tf.range(first, first + count)
    else:
        axes = tf.range(first, 0 if first < 0 else tf.rank(x))
    return _stock.l2_normalize(x, axes, *_epsilon(attr))[: 1 + len(attr("Tnorm"))]


_DEFINITIONS: dict[str, Definition] = {
    "Normops>L2Normalize": _l2_normalize,
    "Normops>CrossChannelNorm": lambda attr, x, scale: [
        _stock.cross_channel_norm(x, scale, attr("axis"), *_epsilon(attr))
    ],
    "Normops>SquaredL2Distance": lambda attr, x, y: _stock.squared_l2_distance(x, y, attr("Tout"))[
        : 1 + attr("num_differences")
    ],
    "Normops>L2Distance": lambda _, x, y: [_stock.l2_distance(x, y)],
    "Normops>CosineSimilarity": lambda attr, x, y: [
        _stock.cosine_similarity(x, y, attr("axis"), float(attr("epsilon")))
    ],
    "Normops>PairwiseDistance": lambda attr, x, y: [_stock.pairwise_distance(x, y, _metric(attr))],
    "Normops>PairwisePull": lambda _, x, y, weights: [_stock.pull(x, y, weights)],
    "Normops>NearestNeighbors": lambda attr, x, y: _stock.nearest_neighbors(
        x, y, attr("k"), attr("exclude_self"), _metric(attr)
    ),
}
ALL_OPS = (*_DEFINITIONS, *_WANTED_ATTRS)


def pull_back(function: Definition, inputs: Tensors, output_gradients: Tensors) -> list[tf.Tensor]:
    # The copies keep apart two inputs that are the same tensor.
    inputs = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = list(function(*inputs))
    gradients = [tf.convert_to_tensor(gradient) for gradient in output_gradients]
    return list(tape.gradient(outputs, inputs, gradients, unconnected_gradients="zero"))


def definition(op_type: str, attr: GetAttr) -> Definition:
    forward = functools.partial(_DEFINITIONS[op_type.removesuffix("Grad")], attr)
    if op_type in _DEFINITIONS:
        return forward
    wanted = [attr(name) for name in _WANTED_ATTRS[op_type]] or [1]

    def backward(*inputs: tf.Tensor) -> Tensors:
        gradients = pull_back(forward, inputs[: len(wanted)], inputs[len(wanted) :])
        return [gradient for gradient, keep in zip(gradients, wanted, strict=True) if keep]

    return backward
