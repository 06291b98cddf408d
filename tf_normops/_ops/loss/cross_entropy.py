"""The softmax cross-entropy over all pairs of two sets of points, which the losses are built on."""

import math
from typing import Any

import tensorflow as tf

from tf_normops._ops.loss.pairwise_logsumexp import logsumexps
from tf_normops._ops.normalization.l2_normalize import directions
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Kernel, Op, gradient_op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock.logsumexp import UNKNOWN_LOGITS, LogitSpec
from tf_normops._tensors import first_rows, in_compute_type, size, take_rows, with_ranks
from tf_normops._types import Gradients, Tensors


def cross_entropies(
    x: tf.Tensor,
    y: tf.Tensor,
    scale: tf.Tensor,
    x_ids: tf.Tensor,
    y_ids: tf.Tensor,
    *,
    normalize: bool,
    spec: LogitSpec,
    labels: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    offsets: tf.Tensor | None = None,
    weights: tf.Tensor | None = None,
    has_right_keys: bool = True,
) -> tf.Tensor:
    """Each row's weighted loss. The gradient is cheapest if that of every loss is the same.

    The logit of a pair is `scale * x[i] · y[j] + bias[j]`, unless its two ids are equal. The points
    may have 16 bits, and the other floats have their compute type. A row of weight 0 is absent, and
    must be finite.

    The right key of row i is `labels[i]`, or i if there are none. It must have that row's id. Its
    logit has `offsets[i]` in place of a bias. Without `has_right_keys`, a row's loss is only the
    logarithm of its denominator.
    """
    if not has_right_keys:
        labels = tf.fill([size(x)], tf.constant(-1, tf.int64))
    inputs = x, y, scale, bias, offsets, weights, x_ids, y_ids, labels
    options = {"spec": spec, "has_right_keys": has_right_keys}
    return _CROSS_ENTROPY(*inputs, normalize=normalize, options=options)[0]


def operands(x: tf.Tensor, y: tf.Tensor, scale: tf.Tensor, normalize: bool) -> Tensors:
    """The points whose plain products are the logits."""
    return _prepared(x, normalize) * scale, _prepared(y, normalize)


def _prepared(points: tf.Tensor, normalize: bool) -> tf.Tensor:
    if normalize:
        return directions(points)
    return in_compute_type(points)


def weighted(losses: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    if weights is None:
        return losses
    return weights * tf.where(tf.not_equal(weights, 0), losses, 0)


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


def _with_defaults(kernel: Kernel, *inputs: tf.Tensor, normalize: bool, **_: object) -> Tensors:
    x, y, scale, bias, offsets, weights, x_ids, y_ids, labels = inputs
    if bias is None:
        bias = tf.zeros([size(y)], scale.dtype)
    if offsets is None:
        offsets = tf.zeros([size(x)], scale.dtype)
    if weights is None:
        weights = tf.ones([size(x)], scale.dtype)
    if labels is None:  # like first_rows, this repeats the last key if there are too few
        labels = tf.cast(tf.minimum(tf.range(size(x)), size(y) - 1), tf.int64)
    return kernel(x, y, scale, bias, offsets, weights, x_ids, y_ids, labels, normalize=normalize)


def _stock(
    *inputs: tf.Tensor,
    normalize: bool,
    target: Target,
    spec: LogitSpec = UNKNOWN_LOGITS,
    has_right_keys: bool | None = None,
) -> Tensors:
    """Unless `has_right_keys` says it for all rows, a row has one if its label is a key's index."""
    inputs = with_ranks(inputs, (2, 2, 0, 1, 1, 1, 1, 1, 1))
    x, y, scale, bias, offsets, weights, x_ids, y_ids, labels = inputs
    # XLA would go through all keys again to pick the right ones once they are normalised. Without
    # XLA, to normalise those apart would only cost more launches.
    takes_right_keys_first = has_right_keys and labels is not None and target.under_xla
    if takes_right_keys_first:
        y, own = with_rows(y, labels)
        own = _prepared(own, normalize)
    x, y = operands(x, y, scale, normalize)
    if has_right_keys is False:
        return [weighted(logsumexps(x, y, bias, x_ids, y_ids, spec=spec)[0], weights)]

    if labels is None:
        own = first_rows(y, x)
    elif has_right_keys is None:
        has_right = (labels >= 0) & (labels < tf.cast(size(y), tf.int64))
        own = take_rows(y, tf.where(has_right, labels, 0))
    elif not takes_right_keys_first:
        y, own = with_rows(y, labels)
    right = tf.reduce_sum(x * own, 1)
    if offsets is not None:
        right += offsets
    wrong = logsumexps(x, y, bias, x_ids, y_ids, spec=spec)[0]
    # Unlike logsumexp(all) - right, this stays accurate as it nears 0.
    losses = tf.nn.softplus(wrong - right)
    if has_right_keys is None:
        losses = tf.where(has_right, losses, wrong)
    return [weighted(losses, weights)]


def _gradient(op: tf.Operation, dlosses: tf.Tensor, *_: tf.Tensor) -> Gradients:
    gradients = _GRAD.raw(*op.inputs, dlosses, *op.outputs[1:], *attrs_of(op, "normalize"))
    return [*gradients, None, None, None]


_CROSS_ENTROPY = Op(
    "PairwiseCrossEntropy",
    ("normalize",),
    _stock,
    _gradient,
    saved_outputs=6,
    saves_gradients=True,
    call_kernel=_with_defaults,
)
_GRAD = gradient_op(_CROSS_ENTROPY, inputs=9)
