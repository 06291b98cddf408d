"""The logarithms of a softmax's denominators in stock ops, a block of rows at a time.

A logsumexp is kept as two numbers, the *peak* of its logits and the *total* of exp(logit - peak).
Their sum would round the total away beside a large peak, and the gradient needs it.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tf_normops._runtime.gradients import unrecorded, with_gradient
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import optimization_barrier
from tf_normops._stock.blocks import Block, over_blocks
from tf_normops._stock.bounds import as_many_as, padded_to_max_size
from tf_normops._tensors import maximum, size, with_shape
from tf_normops._types import Size, Tensors

# The exponential of a logit up to this size fits float32, and so does a sum of 2^31 of those.
_LARGEST_WITHOUT_PEAK = 65


class Pairs(NamedTuple):
    """The logit of a pair is x[i] · y[j], and the pair is left out if its ids are equal."""

    x: tf.Tensor
    y: tf.Tensor
    bias: tf.Tensor  # for each row of y; it is added to the logits in the rows' sums only
    x_ids: tf.Tensor
    y_ids: tf.Tensor
    row_mask: tf.Tensor | None  # the rows that are in the columns' sums; None for no such sums


class LogitSpec(NamedTuple):
    """What a loss knows of its logits, by which a large call saves passes over them."""

    matmul_dtype: tf.DType | None = None  # a 16-bit type that points and logits may be rounded to
    largest_logit: float = math.inf  # in size, with its bias, unless that is -inf


UNKNOWN_LOGITS = LogitSpec()


def _peak(logits: tf.Tensor, axis: int) -> tf.Tensor:
    """The largest logit, but finite where all are -inf, so that subtracting it makes no NaN."""
    return tf.stop_gradient(tf.maximum(tf.reduce_max(logits, axis), logits.dtype.min))


def _peak_and_total(logits: tf.Tensor, axis: int) -> Tensors:
    peak = _peak(logits, axis)
    return [peak, tf.reduce_sum(tf.exp(logits - tf.expand_dims(peak, axis)), axis)]


def _log(peak: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    empty = tf.equal(total, 0)
    return tf.where(
        empty,
        tf.constant(-math.inf, peak.dtype),
        peak + tf.math.log(tf.where(empty, tf.ones([], peak.dtype), total)),
    )


def safe_logsumexp(logits: tf.Tensor, axis: int) -> tf.Tensor:
    """tf.reduce_logsumexp, with a gradient of 0 and not NaN where all logits are -inf."""
    return _log(*_peak_and_total(logits, axis))


def _masked(logits: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    return tf.where(keep, logits, tf.constant(-math.inf, logits.dtype))


def _logits(x: tf.Tensor, y: tf.Tensor, x_ids: tf.Tensor, pairs: Pairs) -> tf.Tensor:
    products = tf.cast(tf.matmul(x, y, transpose_b=True), pairs.x.dtype)
    return _masked(products, tf.not_equal(tf.expand_dims(x_ids, 1), pairs.y_ids))


def logsumexps(pairs: Pairs, spec: LogitSpec, target: Target) -> Tensors:
    """The logsumexp of each row, and of each column. The second is empty without a row mask."""
    rows = pairs.x.shape[0]
    columns = pairs.y.shape[0]
    if rows is None or columns is None or rows * columns > target.max_kept_logits:
        by_row, by_column = _InBlocks(_padded(pairs, target), spec, target).results()
        if pairs.row_mask is not None:
            by_column = as_many_as(by_column, pairs.y)
        return [as_many_as(by_row, pairs.x), by_column]

    logits = _logits(pairs.x, pairs.y, pairs.x_ids, pairs)
    by_column = tf.zeros([0], pairs.x.dtype)
    if pairs.row_mask is not None:
        by_column = safe_logsumexp(_masked(logits, pairs.row_mask[:, None]), 0)
    return [safe_logsumexp(logits + pairs.bias, 1), by_column]


def _padded(pairs: Pairs, target: Target) -> Pairs:
    """Adds the rows that XLA needs. They take part in no sum whose result is kept."""
    pairs = Pairs(
        x=padded_to_max_size(pairs.x, target, 0),
        y=padded_to_max_size(pairs.y, target, 0),
        bias=padded_to_max_size(pairs.bias, target, -math.inf),
        x_ids=padded_to_max_size(pairs.x_ids, target),
        y_ids=padded_to_max_size(pairs.y_ids, target),
        row_mask=None
        if pairs.row_mask is None
        else padded_to_max_size(pairs.row_mask, target, False),
    )
    # The columns are padded to whole tiles here, because XLA's own padding would copy y and the
    # logits. y itself is padded later, so that its gradient is not.
    missing = -(pairs.y.shape[0] or 0) % target.matmul_tile
    if missing % 64 == 0 or not target.under_xla:
        return pairs
    return pairs._replace(
        bias=tf.pad(pairs.bias, [[0, missing]], constant_values=-math.inf),
        y_ids=tf.pad(pairs.y_ids, [[0, missing]]),
    )


class _InBlocks:
    """Keeps no logits, and computes them again for the gradient."""

    def __init__(self, pairs: Pairs, spec: LogitSpec, target: Target) -> None:
        # XLA would otherwise store constant ids in its program once for each use.
        self._pairs = pairs._replace(
            x_ids=optimization_barrier(pairs.x_ids), y_ids=optimization_barrier(pairs.y_ids)
        )
        self._dtype = pairs.x.dtype
        self._matmul_dtype = spec.matmul_dtype or self._dtype
        self._needs_peaks = spec.largest_logit > _LARGEST_WITHOUT_PEAK
        self._target = target
        with unrecorded():
            sums = self._sums()
        # Each is for the rows, and then for the columns if there is a row mask.
        self._peaks = [tf.stop_gradient(peak) for peak in sums[::2]]
        self._totals = sums[1::2]

    def results(self) -> Tensors:
        """The peaks count as constants, so only the totals need a gradient."""
        pairs = self._pairs
        totals = with_gradient(self._totals, [pairs.x, pairs.y, pairs.bias], self._gradient)
        logs = [_log(peak, total) for peak, total in zip(self._peaks, totals, strict=True)]
        if pairs.row_mask is not None:
            return logs
        return [*logs, tf.zeros([0], self._dtype)]

    def _block_rows(self) -> Size:
        """It is not kept: a gradient that XLA compiles apart must work its own sizes out."""
        y = self._pairs.y
        # A block may have more logits than the target asks for where y itself is larger than that.
        return maximum(self._target.block_logits // maximum(size(y), 1), maximum(size(y, 1), 1))

    def _operands(self) -> Tensors:
        x, y, bias = self._pairs[:3]
        if y.shape[0] and bias.shape[0] and y.shape[0] < bias.shape[0]:
            y = tf.pad(y, [[0, bias.shape[0] - y.shape[0]], [0, 0]])
        return [tf.cast(side, self._matmul_dtype) for side in (x, y)]

    def _in_columns(self, logits: tf.Tensor, block: Block) -> tf.Tensor:
        mask = block.fill_repeats(block.take(self._pairs.row_mask), False)
        return _masked(logits, mask[:, None])

    def _peak_and_total(self, logits: tf.Tensor, axis: int) -> Tensors:
        if self._needs_peaks:
            return _peak_and_total(logits, axis)
        # The sum's own logarithm stands in for the peak, which saves a pass over the logits.
        total = tf.reduce_sum(tf.exp(logits), axis)
        peak = tf.stop_gradient(tf.math.log(tf.maximum(total, math.exp(-_LARGEST_WITHOUT_PEAK))))
        return [peak, total * tf.exp(-peak)]

    def _sums(self) -> Tensors:
        """The rows' peaks and totals, and then the columns'."""
        pairs = self._pairs
        x, y = self._operands()

        def step(block: Block, columns: Tensors) -> tuple[Tensors, Tensors]:
            logits = _logits(block.take(x), y, block.take(pairs.x_ids), pairs)
            if pairs.row_mask is not None:
                columns = _merged(columns, self._peak_and_total(self._in_columns(logits, block), 0))
            return self._peak_and_total(logits + pairs.bias, 1), columns

        rows, columns = over_blocks(step, size(x), self._block_rows(), self._target)
        return [*(with_shape(part, x.shape[:1]) for part in rows), *columns]

    def _gradient(self, *upstream: tf.Tensor) -> Tensors:
        """A logit's gradient is exp(logit - peak) times that of its total."""
        pairs = self._pairs
        x, y = self._operands()
        # Shifted ids make XLA compare them again. It would otherwise keep the forward pass's mask.
        pairs = pairs._replace(x_ids=optimization_barrier(pairs.x_ids + 1), y_ids=pairs.y_ids + 1)
        dtotals = [with_shape(tf.convert_to_tensor(item), [None]) for item in upstream]
        unit = self._gradient_unit(dtotals)
        if unit is not None:
            dtotals = [dtotal / unit for dtotal in dtotals]

        def step(block: Block, before: Tensors) -> tuple[Tensors, Tensors]:
            rows = block.take(x)
            logits = _logits(rows, y, block.take(pairs.x_ids), pairs)
            drows = block.fill_repeats(block.take(dtotals[0]), 0)
            peaks = tf.expand_dims(block.take(self._peaks[0]), 1)
            weights = tf.exp(logits + pairs.bias - peaks) * tf.expand_dims(drows, 1)
            dbias = tf.reduce_sum(weights, 0)
            if pairs.row_mask is not None:
                weights += tf.exp(self._in_columns(logits, block) - self._peaks[1]) * dtotals[1]
            weights = tf.cast(weights, self._matmul_dtype)
            dx = weights @ y
            dy = tf.matmul(weights, rows, transpose_a=True)
            if y.shape[0] != pairs.y.shape[0]:
                dy = dy[: pairs.y.shape[0]]
            sums = [tf.cast(dy, self._dtype), dbias]
            if before:
                sums = [old + new for old, new in zip(before, sums, strict=True)]
            return [tf.cast(dx, self._dtype)], sums

        (dx,), sums = over_blocks(
            step, size(x), self._block_rows(), self._target, differentiable=True
        )
        gradients = [with_shape(dx, x.shape), *sums]
        if unit is None:
            return gradients
        return [gradient * unit for gradient in gradients]

    def _gradient_unit(self, dtotals: Tensors) -> tf.Tensor | None:
        """In float16 the weights of a mean would underflow, so they are taken in this unit.

        It is the smallest in which no sum of weighted points can overflow, given that no row of y
        is longer than 1.
        """
        if self._matmul_dtype != tf.float16:
            return None
        totals = zip(dtotals, self._totals, strict=True)
        weight = tf.add_n([tf.reduce_sum(tf.abs(dtotal) * total) for dtotal, total in totals])
        largest = tf.maximum(tf.reduce_max(tf.abs(self._pairs.x)), 1)
        return tf.stop_gradient(tf.maximum(weight * largest / 2**15, 1e-30))


def _merged(old: Tensors, new: Tensors) -> Tensors:
    """The peak and the total of two parts of a sum. The first may not exist yet."""
    if not old:
        return new
    old_peak, old_total = old
    new_peak, new_total = new
    peak = tf.maximum(old_peak, new_peak)
    return [peak, old_total * tf.exp(old_peak - peak) + new_total * tf.exp(new_peak - peak)]
