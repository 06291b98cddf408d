"""The triplet losses in stock ops, at about the cost of one matmul.

A triplet loss depends on only a few distances for each anchor. So the triplets are chosen from an
estimate of the distances, without a gradient, and then only their own pairs are measured, by
differences. mining.py has the terms, and the form that serves for large classes.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_normops._runtime.gradients import unrecorded, with_gradient
from tf_normops._runtime.targets import Target
from tf_normops._stock.blocks import over_blocks
from tf_normops._stock.metrics import DISTANCES, between_rows
from tf_normops._stock.mining import Measure, mine_matrix
from tf_normops._stock.normalize import direction_and_length
from tf_normops._stock.similarity import plain_matmul, split_matmul
from tf_normops._tensors import in_compute_type, int64, maximum, minimum, size, take_rows
from tf_normops._types import Tensors

# Semi-hard mining has a form for up to each of these numbers of positives to an anchor.
_POSITIVE_SLOTS = (3, 7)
# The estimate's error is about 1e-6 of the square of an anchor's distance from the centre. It may
# choose only among pairs that are at least this share of that distance apart.
_MIN_ESTIMATED = 1 / 16
_BLOCK_DIFFERENCES = 2**24

# From a matrix whose rows rank the samples by distance, to each anchor's positives and negatives.
Choose = Callable[[tf.Tensor], Tensors]
# From the embeddings, the weights and the margin, to the loss.
Form = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


def _best_column(matrix: tf.Tensor, valid: tf.Tensor, largest: bool) -> tf.Tensor:
    """For each row, the first valid column that holds its largest, or its smallest, value."""
    worst = tf.constant(-math.inf if largest else math.inf, matrix.dtype)
    matrix = tf.where(valid, matrix, worst)
    if not matrix.shape[1]:  # an empty batch has no column, which argmax refuses
        matrix = tf.pad(matrix, [[0, 0], [0, 1]], constant_values=worst)
    find = tf.argmax if largest else tf.argmin
    return find(matrix, 1, tf.int32)


class TripletLoss:
    """The loss for one batch's labels. If `measure_is_fast`, triplets are chosen on its matrix."""

    def __init__(
        self,
        labels: tf.Tensor,
        weights: tf.Tensor,
        rule: str,
        metric: str,
        measure: Measure,
        measure_is_fast: bool,
        target: Target,
    ) -> None:
        self._target = target
        self._labels = labels
        self._rule = rule
        self._metric = metric
        self._measure = measure
        self._measure_is_fast = measure_is_fast
        # The reshape keeps sizes that are known only at run time from broadcasting silently.
        present = tf.reshape(tf.not_equal(weights, 0), tf.shape(labels))
        self._present = present
        # It is summed in float32, since on a GPU TensorFlow would sum int32 on the host.
        members = tf.cast(tf.reduce_sum(tf.cast(self._pairs()[0], tf.float32), 1), tf.int32)
        self._positives = tf.where(present, members - 1, 0)
        self._anchors = tf.reduce_sum(tf.cast(present, tf.int32))
        self._max_positives = tf.reduce_max(self._positives)

    def __call__(self, x: tf.Tensor, weights: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
        x = in_compute_type(x)
        if self._rule != "semihard":
            return self._hard(x, weights, margin)
        forms: list[tuple[tf.Tensor, Form]] = [
            (self._max_positives <= slots, functools.partial(self._semihard, slots))
            for slots in _POSITIVE_SLOTS
        ]
        return _first_that_fits(forms, self._on_the_matrix, [x, weights, margin])

    def _pairs(self) -> Tensors:
        """Which present samples are of each anchor's class, itself included, and which are not.

        They are made anew wherever they are used, since XLA then never stores them.
        """
        same = tf.equal(self._labels[:, None], self._labels)
        return same & self._present, ~same & self._present

    def _on_the_matrix(self, x: tf.Tensor, weights: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
        return mine_matrix(
            x, self._labels, weights, margin, self._rule, self._measure, self._target
        )

    def _hard(self, x: tf.Tensor, weights: tf.Tensor, margin: tf.Tensor) -> tf.Tensor:
        def choose(matrix: tf.Tensor) -> Tensors:
            own_class, negative = self._pairs()
            farthest = _best_column(matrix, own_class, largest=True)
            return farthest[:, None], _best_column(matrix, negative, largest=False)[:, None]

        positive, negative, one_or_nan = self._measured(x, choose, 1)
        gaps = tf.where(self._positives > 0, positive[:, 0], 0) - negative[:, 0]
        if self._rule == "soft_hard":
            terms = tf.nn.softplus(gaps)
        else:
            terms = tf.nn.relu(gaps + margin)
        return self._mean(weights * one_or_nan, terms, self._anchors)

    def _semihard(
        self, slots: int, x: tf.Tensor, weights: tf.Tensor, margin: tf.Tensor
    ) -> tf.Tensor:
        positives = self._others_of_the_class(slots)

        def choose(matrix: tf.Tensor) -> Tensors:
            negative = self._pairs()[1]
            reach = tf.gather(matrix, positives, batch_dims=1)
            beyond = tf.stack(
                [
                    _best_column(matrix, negative & (matrix > limit[:, None]), largest=False)
                    for limit in tf.unstack(reach, slots, 1)
                ],
                1,
            )
            farthest = _best_column(matrix, negative, largest=True)[:, None]
            any_beyond = tf.gather(matrix, farthest, batch_dims=1) > reach
            return positives, tf.where(any_beyond, beyond, farthest)

        positive, negative, one_or_nan = self._measured(x, choose, slots)
        used = tf.range(slots) < self._positives[:, None]
        terms = tf.reduce_sum(tf.nn.relu(tf.where(used, margin + positive - negative, 0)), 1)
        return self._mean(weights * one_or_nan, terms, tf.reduce_sum(self._positives))

    def _others_of_the_class(self, slots: int) -> tf.Tensor:
        """Each sample points to the next of its class, and the last to the first."""
        position = int64(tf.range(size(self._labels)))
        later = tf.cast(position > position[:, None], tf.float32)
        following = _best_column(later, self._pairs()[0], largest=True)
        others = [following]
        while len(others) < slots:
            others.append(tf.gather(following, others[-1]))
        return tf.stack(others, 1)

    def _mean(self, weights: tf.Tensor, terms: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        has_triplets = (self._max_positives > 0) & (self._max_positives < self._anchors - 1)
        total = tf.reduce_sum(weights * tf.where(self._present & has_triplets, terms, 0))
        return total / tf.cast(tf.maximum(count, 1), total.dtype)

    def _measured(self, x: tf.Tensor, choose: Choose, slots: int) -> Tensors:
        """For each anchor, the distances of its chosen positives and negatives, and 1 or NaN.

        Mining passes over a point that is not finite, which must still show in the loss.
        """
        # An absent sample may hold anything, even NaN, which must not reach the others' gradients.
        # So it is replaced wherever it is measured. XLA fuses that with the measuring, where one
        # copy made beforehand would cost a kernel.
        given = x
        x = tf.where(self._present[:, None], x, 1)
        with unrecorded():
            chosen = self._chosen(tf.stop_gradient(given), choose)
            is_finite = tf.reduce_all(tf.abs(x) < math.inf, 1)
            one_or_nan = tf.where(is_finite, tf.ones([], x.dtype), math.nan)
        others = tf.where(tf.gather(self._present, chosen)[..., None], take_rows(given, chosen), 1)
        distances = between_rows(x[:, None], others, self._metric)
        return [*tf.split(distances, [slots, slots], 1), one_or_nan]

    def _chosen(self, x: tf.Tensor, choose: Choose) -> tf.Tensor:
        """For each anchor, its positives and then as many negatives."""
        if self._measure_is_fast:
            return tf.concat(choose(self._measure(x)), 1)
        estimate, squares = self._estimate(x)
        chosen = tf.concat(choose(estimate), 1)
        # Of a triplet's two distances, the larger sets the scale of its term.
        larger = squares + tf.maximum(*tf.split(tf.gather(estimate, chosen, batch_dims=1), 2, 1))
        # For an absent anchor, or without any negative, it does not matter what was chosen.
        unused = ~self._present | (self._positives >= self._anchors - 1)
        return tf.cond(
            tf.reduce_all((larger >= squares * _MIN_ESTIMATED**2) | unused[:, None]),
            lambda: chosen,
            lambda: tf.concat(choose(self._by_differences(x)), 1),
        )

    def _estimate(self, x: tf.Tensor) -> Tensors:
        """A matrix and a column, whose sum is about the squared distances."""
        zero: tf.Tensor | float = 0.0
        if DISTANCES[self._metric].on_directions:
            # A zero vector is as far from every point as two orthogonal directions are.
            x, lengths = direction_and_length(x)
            zero = tf.cast(lengths <= 0, x.dtype)
        # The centre is a sample, so that whole numbers stay exact and keep their ties.
        first = tf.reduce_min(tf.where(self._present, tf.range(size(x)), size(x) - 1))
        x -= tf.gather(x, tf.fill([minimum(size(x), 1)], first))
        squares = tf.reduce_sum(x * x, 1, keepdims=True) + zero
        if self._target.rounds_to_tf32(x):
            products = split_matmul(x, x)
        else:
            products = plain_matmul(x, x)
        return products * -2 + squares[:, 0], squares

    def _by_differences(self, x: tf.Tensor) -> tf.Tensor:
        (matrix,), _ = over_blocks(
            lambda block, _: ([between_rows(block.take(x)[:, None], x, self._metric)], []),
            size(x),
            maximum(_BLOCK_DIFFERENCES // maximum(size(x) * size(x, 1), 1), 1),
            self._target,
        )
        return matrix


def _first_that_fits(
    forms: list[tuple[tf.Tensor, Form]], general: Form, inputs: Tensors
) -> tf.Tensor:
    """The loss by the first form whose condition holds, or else by the `general` one.

    For the gradient of a tf.cond, XLA would allocate and fill all that any branch keeps. So in a
    trace each branch gives its own gradients, and higher derivatives are those of `general`.
    """
    if tf.executing_eagerly():
        return next((form for fits, form in forms if fits), general)(*inputs)

    def loss_and_gradients(form: Form) -> Tensors:
        (loss,), gradients = _traced_gradients(lambda *inputs: [form(*inputs)], inputs, None)
        return [loss, *map(tf.stop_gradient, gradients)]

    def from_form(index: int) -> Tensors:
        if index == len(forms):
            return loss_and_gradients(general)
        fits, form = forms[index]
        results: Tensors = tf.cond(
            fits, lambda: loss_and_gradients(form), lambda: from_form(index + 1)
        )
        return results

    def general_gradients(*tensors: tf.Tensor) -> Tensors:
        return _traced_gradients(lambda *inputs: [general(*inputs)], tensors[:-1], tensors[-1:])[1]

    def gradient(dloss: tf.Tensor) -> Tensors:
        def second_order(*upstream: tf.Tensor) -> Tensors:
            return _traced_gradients(general_gradients, [*inputs, dloss], upstream)[1]

        with unrecorded():
            scaled = [dloss * found for found in saved]
        return with_gradient(scaled, [*inputs, dloss], second_order)

    with unrecorded():
        loss, *saved = from_form(0)
    return with_gradient([loss], inputs, gradient)[0]


def _traced_gradients(
    function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors | None
) -> tuple[Tensors, Tensors]:
    """The outputs, and the inputs' gradients. A tape would record nothing inside forward mode."""
    inputs = [tf.identity(tensor) for tensor in inputs]
    outputs = function(*inputs)
    gradients = tf.gradients(outputs, inputs, upstream, unconnected_gradients="zero")
    return outputs, [tf.convert_to_tensor(gradient) for gradient in gradients]
