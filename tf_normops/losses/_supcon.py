"""The supervised contrastive loss."""

import math

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._ops.loss.cross_entropy import cross_entropies
from tf_normops._ops.loss.pairwise_logsumexp import logit_spec
from tf_normops._ops.normalization.l2_normalize import directions
from tf_normops._runtime.tracing import unconverted
from tf_normops._tensors import size
from tf_normops._types import TensorLike
from tf_normops.losses._batch import (
    blank_absent,
    constant_inverse,
    inverse_temperature,
    labelled_batch,
)
from tf_normops.losses._replicas import as_function_result


@unconverted
def supcon_loss(
    y_true: TensorLike,
    y_pred: TensorLike,
    temperature: TensorLike = 0.1,
    *,
    sample_weight: TensorLike | None = None,
    across_replicas: bool = False,
) -> tf.Tensor:
    """The supervised contrastive loss. With two views to a label it is SimCLR's NT-Xent.

    With `s = cosine / temperature`, an anchor's term is the logsumexp of `s` over all other
    samples, minus the mean of `s` over its positives. The loss is the mean over the anchors that
    have a positive. The other arguments, and the result, are as in `triplet_semihard_loss`.

    >>> points = [[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]]
    >>> print(f"{tf_normops.losses.supcon_loss([0, 0, 1], points, temperature=1.0):.4f}")
    0.3133
    """
    checks = arguments.Checks("supcon_loss")
    embeddings, labels, weights = labelled_batch(
        checks.function, "SupConLoss", y_true, y_pred, sample_weight, across_replicas
    )
    scale = checks.guard(inverse_temperature(checks, temperature, weights.dtype))
    present = tf.not_equal(weights, 0)
    spec = logit_spec(embeddings, True, constant_inverse(temperature))
    mask = present if sample_weight is not None or across_replicas else None

    unit = directions(blank_absent(embeddings, mask))
    classes = _Classes(labels, tf.cast(present, unit.dtype))
    anchors = present & classes.have_a_positive_and_a_negative()
    weights *= tf.cast(anchors, unit.dtype)
    row = tf.cast(tf.range(size(labels)), tf.int64)
    bias = tf.where(present, tf.zeros([], unit.dtype), -math.inf)
    scaled = unit * scale
    one = tf.ones([], unit.dtype)
    log_sums = cross_entropies(
        scaled,
        unit,
        one,
        row,
        row,
        bias=bias,
        weights=weights,
        normalize=False,
        spec=spec,
        has_right_keys=False,
    )
    positives = tf.reduce_sum(scaled * classes.mean_of_positives(unit, mask), 1)
    total = tf.reduce_sum(log_sums - weights * positives)
    count = tf.reduce_sum(tf.cast(anchors, total.dtype))
    return as_function_result(total / tf.maximum(count, 1))


class _Classes:
    """`present` is 1 for each sample that counts, and 0 for the others."""

    def __init__(self, labels: tf.Tensor, present: tf.Tensor) -> None:
        # The classes are numbered from 0 by sorting, since XLA has no tf.unique of a fixed size.
        ordered, order = tf.math.top_k(labels, size(labels))
        changes = tf.cast(
            tf.not_equal(ordered, tf.concat([ordered[:1], ordered[:-1]], 0)), tf.int32
        )
        self._numbers = tf.math.unsorted_segment_sum(tf.cumsum(changes), order, size(labels))
        self._sizes = self._sum_over_own_class(present)
        self._total = tf.reduce_sum(present)

    def _sum_over_own_class(self, values: tf.Tensor) -> tf.Tensor:
        sums = tf.math.unsorted_segment_sum(values, self._numbers, size(self._numbers))
        return tf.gather(sums, self._numbers)

    def have_a_positive_and_a_negative(self) -> tf.Tensor:
        return (self._sizes > 1) & (self._sizes < self._total)

    def mean_of_positives(self, points: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        """For each sample, the mean of the other points of its class."""
        sizes = tf.expand_dims(self._sizes, 1)
        # The sum is taken about a first estimate of the mean, or a large class would lose digits.
        estimate = self._sum_over_own_class(tf.stop_gradient(points)) / tf.maximum(sizes, 1)
        offsets = blank_absent(points - estimate, mask)
        return estimate + (self._sum_over_own_class(offsets) - offsets) / tf.maximum(sizes - 1, 1)
