"""The softmax cross-entropy over all pairs of two sets of points, which the losses are built on."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops._ops.l2_normalize import directions
from tf_normops._ops.pairwise_logsumexp import logsumexps
from tf_normops._runtime.op import Op, gradient_op
from tf_normops._runtime.private_api import attrs_of, unconverted
from tf_normops._stock.logsumexp import Hints
from tf_normops._tensors import (
    Gradients,
    Tensors,
    first_rows,
    in_compute_type,
    size,
    take_rows,
    with_shape,
)


class Softmax(NamedTuple):
    """The logit of a pair is `scale * x[i] · y[j] + bias[j]`, unless its two ids are equal.

    The points may have 16 bits, and the other floats have their compute type. A row of weight 0 is
    absent, and must be finite.
    """

    x: tf.Tensor
    y: tf.Tensor
    scale: tf.Tensor
    bias: tf.Tensor | None
    x_ids: tf.Tensor
    y_ids: tf.Tensor
    weights: tf.Tensor | None
    normalize: bool
    hints: Hints

    def operands(self) -> Tensors:
        """The points whose plain products are the logits."""
        x, y = map(directions if self.normalize else in_compute_type, (self.x, self.y))
        return x * self.scale, y

    def weighted(self, losses: tf.Tensor) -> tf.Tensor:
        if self.weights is None:
            return losses
        return self.weights * tf.where(tf.not_equal(self.weights, 0), losses, 0)


def cross_entropies(
    softmax: Softmax, labels: tf.Tensor | None, offsets: tf.Tensor | None
) -> tf.Tensor:
    """Each row's weighted loss. The gradient is cheapest if that of every loss is the same.

    The right key of row i is `labels[i]`, or i if there are none. It must have that row's id. Its
    logit has `offsets[i]` in place of a bias.
    """
    if _CROSS_ENTROPY.kernel_can_run():
        # Like first_rows, this repeats the last key if there are too few.
        rows = tf.cast(tf.minimum(tf.range(size(softmax.x)), size(softmax.y) - 1), tf.int64)
        return _by_kernel(softmax, rows if labels is None else labels, offsets)
    x, y = softmax.operands()
    y, own = (y, first_rows(y, x)) if labels is None else with_rows(y, labels)
    right = tf.reduce_sum(x * own, 1)
    gaps = _log_sums(softmax, x, y) - (right if offsets is None else right + offsets)
    # Unlike logsumexp(all) - right, this stays accurate as it nears 0.
    return softmax.weighted(tf.nn.softplus(gaps))


def weighted_logsumexps(softmax: Softmax) -> tf.Tensor:
    """The same for rows without a right key: only the logarithm of each row's denominator."""
    if _CROSS_ENTROPY.kernel_can_run():
        return _by_kernel(softmax, tf.fill([size(softmax.x)], tf.constant(-1, tf.int64)), None)
    return softmax.weighted(_log_sums(softmax, *softmax.operands()))


def with_rows(table: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The table and some of its rows. Their gradients are added in place, with no second table."""

    @tf.custom_gradient
    def both(table: tf.Tensor) -> Any:
        def gradient(dtable: tf.Tensor, drows: tf.Tensor) -> tf.Tensor:
            return tf.tensor_scatter_nd_add(dtable, rows[:, None], drows)

        return [tf.identity(table), tf.gather(table, rows)], unconverted(gradient)

    if (table.shape.num_elements() or math.inf) < 2**16:  # too small for that to matter
        return table, take_rows(table, rows)
    whole, taken = both(table)
    return whole, taken


def _log_sums(softmax: Softmax, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return logsumexps(x, y, softmax.bias, softmax.x_ids, softmax.y_ids, hints=softmax.hints)[0]


def _by_kernel(softmax: Softmax, labels: tf.Tensor, offsets: tf.Tensor | None) -> tf.Tensor:
    x, y, scale, bias, x_ids, y_ids, weights, normalize, _ = softmax
    bias = tf.zeros([size(y)], scale.dtype) if bias is None else bias
    offsets = tf.zeros([size(x)], scale.dtype) if offsets is None else offsets
    weights = tf.ones([size(x)], scale.dtype) if weights is None else weights
    inputs = x, y, scale, bias, offsets, weights, x_ids, y_ids, labels
    return _CROSS_ENTROPY(*inputs, normalize=normalize)[0]


def _stock(*inputs: tf.Tensor, normalize: bool) -> Tensors:
    ranks = (2, 2, 0, 1, 1, 1, 1, 1, 1)
    x, y, scale, bias, offsets, weights, x_ids, y_ids, labels = (
        with_shape(tensor, [None] * rank) for tensor, rank in zip(inputs, ranks, strict=True)
    )
    softmax = Softmax(x, y, scale, bias, x_ids, y_ids, weights, normalize, Hints())
    x, y = softmax.operands()
    has_right = (labels >= 0) & (labels < tf.cast(size(y), tf.int64))
    right = tf.reduce_sum(x * take_rows(y, tf.where(has_right, labels, 0)), 1) + offsets
    wrong = _log_sums(softmax, x, y)
    return [softmax.weighted(tf.where(has_right, tf.nn.softplus(wrong - right), wrong))]


def _gradient(op: tf.Operation, dlosses: tf.Tensor, *_: tf.Tensor) -> Gradients:
    gradients = _GRAD.raw(*op.inputs, dlosses, *op.outputs[1:], *attrs_of(op, "normalize"))
    return [*gradients, None, None, None]


_CROSS_ENTROPY = Op(
    "PairwiseCrossEntropy", ("normalize",), _stock, _gradient, saved_outputs=6, saves_gradients=True
)
_GRAD = gradient_op(_CROSS_ENTROPY, inputs=9)
