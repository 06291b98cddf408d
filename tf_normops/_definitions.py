"""Each registered op as a function of stock ops, from its inputs to its outputs.

A gradient op is the derivative of its forward op's definition, so no formula is written twice.
Higher derivatives and batching are derived from these.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_normops import _stock

Tensors = Sequence[tf.Tensor]
Definition = Callable[..., Tensors]
GetAttr = Callable[[str], Any]

# For each forward op, the attributes of its gradient op that say which gradients are wanted.
WANTED_ATTRS = {
    "Normops>L2Normalize": (),
    "Normops>CrossChannelNorm": ("num_dx", "num_dscale"),
    "Normops>SquaredL2Distance": ("num_dx", "num_dy"),
}


def _epsilon(attr: GetAttr) -> tuple[float, str]:
    return float(attr("epsilon")), tf.compat.as_str(attr("epsilon_mode"))


def _forward(op_type: str, attr: GetAttr) -> Definition:
    def l2_normalize(x: tf.Tensor) -> Tensors:
        first, count = attr("axis"), attr("num_axes")
        if count >= 0:
            axes = tf.range(first, first + count)
        else:
            axes = tf.range(first, 0 if first < 0 else tf.rank(x))
        return _stock.l2_normalize(x, axes, *_epsilon(attr))[: 1 + len(attr("Tnorm"))]

    def cross_channel_norm(x: tf.Tensor, scale: tf.Tensor) -> Tensors:
        return [_stock.cross_channel_norm(x, scale, attr("axis"), *_epsilon(attr))]

    def squared_l2_distance(x: tf.Tensor, y: tf.Tensor) -> Tensors:
        return _stock.squared_l2_distance(x, y, attr("Tout"))[: 1 + attr("num_differences")]

    definitions: dict[str, Definition] = {
        "Normops>L2Normalize": l2_normalize,
        "Normops>CrossChannelNorm": cross_channel_norm,
        "Normops>SquaredL2Distance": squared_l2_distance,
    }
    return definitions[op_type]


def pull_back(function: Definition, inputs: Tensors, output_gradients: Tensors) -> list[tf.Tensor]:
    # The copies keep apart two inputs that are the same tensor.
    inputs = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = list(function(*inputs))
    gradients = [tf.convert_to_tensor(gradient) for gradient in output_gradients]
    return list(tape.gradient(outputs, inputs, gradients, unconnected_gradients="zero"))


def definition(op_type: str, attr: GetAttr) -> Definition:
    forward_type = op_type.removesuffix("Grad")
    forward = _forward(forward_type, attr)
    if op_type == forward_type:
        return forward
    wanted = [attr(name) for name in WANTED_ATTRS[forward_type]] or [1]

    def backward(*inputs: tf.Tensor) -> Tensors:
        gradients = pull_back(forward, inputs[: len(wanted)], inputs[len(wanted) :])
        return [gradient for gradient, keep in zip(gradients, wanted, strict=True) if keep]

    return backward
