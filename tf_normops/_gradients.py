"""The gradients: a fused op for each forward op, and stock ops from the second derivative on."""

import tensorflow as tf

from tf_normops._definitions import GRADIENT_OPS, definition, pull_back
from tf_normops._library import ops
from tf_normops._private_api import attrs_of, wanted

Gradients = list[tf.Tensor | None]


def _unpacked(optional_outputs: list[list[tf.Tensor]]) -> Gradients:
    return [found[0] if found else None for found in optional_outputs]


@tf.RegisterGradient("Normops>L2Normalize")
def _l2_normalize(op: tf.Operation, dy: tf.Tensor, *dnorm: tf.Tensor) -> tf.Tensor:
    attrs = attrs_of(op, "axis", "num_axes", "epsilon", "epsilon_mode")
    return ops.normops_l2_normalize_grad(op.inputs[0], dy, dnorm, *attrs)


@tf.RegisterGradient("Normops>CrossChannelNorm")
def _cross_channel_norm(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    attrs = attrs_of(op, "axis", "epsilon", "epsilon_mode")
    gradients = ops.normops_cross_channel_norm_grad(*op.inputs, dy, *attrs, *wanted(op))
    return _unpacked(gradients)


@tf.RegisterGradient("Normops>SquaredL2Distance")
def _squared_l2_distance(op: tf.Operation, dout: tf.Tensor, *ddifference: tf.Tensor) -> Gradients:
    gradients = ops.normops_squared_l2_distance_grad(*op.inputs, dout, ddifference, *wanted(op))
    return _unpacked(gradients)


@tf.RegisterGradient("Normops>L2Distance")
def _l2_distance(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    dsquare = tf.math.divide_no_nan(tf.convert_to_tensor(dout) / 2, op.outputs[0])
    return _unpacked(ops.normops_squared_l2_distance_grad(*op.inputs, dsquare, [], *wanted(op)))


@tf.RegisterGradient("Normops>CosineSimilarity")
def _cosine_similarity(op: tf.Operation, dout: tf.Tensor) -> Gradients:
    attrs = attrs_of(op, "axis", "epsilon")
    return _unpacked(ops.normops_cosine_similarity_grad(*op.inputs, dout, *attrs, *wanted(op)))


def _of_gradient_op(op: tf.Operation, *gradients: tf.Tensor) -> list[tf.Tensor]:
    return pull_back(definition(op.type, op.get_attr), op.inputs, gradients)


for _op_type in GRADIENT_OPS:
    tf.RegisterGradient(_op_type)(_of_gradient_op)
