"""pairwise_logsumexp."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_normops._ops import arguments
from tf_normops._ops.arguments import in_compute_type, size, with_shape
from tf_normops._ops.pairwise_distance import point_matrices
from tf_normops._runtime.op import Gradients, Op, Tensors, gradient_op
from tf_normops._runtime.private_api import attrs_of, unconverted, unrecorded, with_gradient

# Logits in a block of the stock form; more only where y itself is larger than that.
_BLOCK_LOGITS = 2**22


@unconverted
def pairwise_logsumexp(
    x: Any,
    y: Any,
    scale: Any = 1.0,
    *,
    bias: Any = None,
    x_ids: Any = None,
    y_ids: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """`log(sum(exp(scale * x[i] · y[j] + bias[j])))` over j, in bounded memory.

    It is the denominator of a softmax over all pairs. It is differentiable in `x`, `y`, `scale` and
    `bias`.

    Args:
        x: Of shape `(N, D)`, in float16, bfloat16, float32 or float64.
        y: Of shape `(M, D)` and the same dtype.
        scale: A scalar.
        bias: Of shape `(M,)`. -inf leaves a row of `y` out.
        x_ids: Integers, of shape `(N,)`. A pair whose ids are equal is left out.
        y_ids: The same for `y`. Give both or neither.
        name: A name for the operation.

    Returns:
        A tensor of shape `(N,)`, in float32 for 16-bit input. Where no pair is left it is -inf,
        with gradient 0.

    >>> x, y = [[1.0], [1.0]], [[2.0], [500.0]]
    >>> print(tf_normops.pairwise_logsumexp(x, y, x_ids=[0, 1], y_ids=[0, 1]).numpy())
    [500.   2.]
    """
    function = "pairwise_logsumexp"
    x, y = map(in_compute_type, point_matrices(function, ("x", "y"), x, y))
    if (x_ids is None) != (y_ids is None):
        raise ValueError(f"{function}: one of x_ids and y_ids is None, but they go together")
    if x_ids is None:
        x_ids, y_ids = tf.zeros([size(x)], tf.int64), tf.ones([size(y)], tf.int64)
    x_ids, y_ids = (
        arguments.one_for_each(
            function, argument, arguments.integers(function, argument, ids), rows
        )
        for argument, ids, rows in (("x_ids", x_ids, x), ("y_ids", y_ids, y))
    )
    if bias is not None:
        bias = tf.cast(arguments.tensor(function, "bias", bias, x.dtype), x.dtype)
        bias = arguments.one_for_each(function, "bias", bias, y)
    scale = arguments.scalar(function, "scale", scale, x.dtype)
    return logsumexps(x * scale, y, bias, x_ids, y_ids, name=name)[0]


def logsumexps(
    x: tf.Tensor,
    y: tf.Tensor,
    bias: tf.Tensor | None,
    x_ids: tf.Tensor,
    y_ids: tf.Tensor,
    counted: tf.Tensor | None = None,
    name: str | None = None,
) -> Tensors:
    """That of each row; and, without the bias, that of each column over the `counted` rows."""
    bias = tf.zeros([size(y)], y.dtype) if bias is None else bias
    flags = tf.zeros([size(x)], tf.bool) if counted is None else counted
    return _LOGSUMEXP(x, y, bias, x_ids, y_ids, flags, by_columns=counted is not None, name=name)


def _finite_shift(logs: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(logs, -math.inf), tf.zeros_like(logs), logs)


def safe_logsumexp(logits: tf.Tensor, axis: int) -> tf.Tensor:
    """Unlike TensorFlow's, its gradient is 0 and not NaN where all logits are -inf."""
    peak = tf.stop_gradient(tf.reduce_max(logits, axis))
    total = tf.reduce_sum(tf.exp(logits - tf.expand_dims(_finite_shift(peak), axis)), axis)
    return peak + tf.math.log(tf.where(tf.equal(peak, -math.inf), tf.ones_like(total), total))


def _logits(x: tf.Tensor, y: tf.Tensor, x_ids: tf.Tensor, y_ids: tf.Tensor) -> tf.Tensor:
    products = tf.matmul(x, y, transpose_b=True)
    return tf.where(tf.equal(x_ids[:, None], y_ids), tf.constant(-math.inf, x.dtype), products)


def _stored(*inputs: tf.Tensor, by_columns: bool) -> Tensors:
    x, y, bias, x_ids, y_ids, counted = inputs
    logits, columns = _logits(x, y, x_ids, y_ids), tf.zeros([0], x.dtype)
    if by_columns:
        columns = safe_logsumexp(logits + _log_of_flags(counted, x.dtype)[:, None], 0)
    return safe_logsumexp(logits + bias, 1), columns


def _log_of_flags(flags: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.where(flags, tf.zeros([], dtype), -math.inf)


def _over_blocks(
    step: Callable[[Tensors, Tensors], tuple[tf.Tensor, Tensors]],
    rows: Tensors,
    y: tf.Tensor,
    totals: Tensors,
) -> tuple[tf.Tensor, Tensors]:
    """Joins the results of `step(a block of the rows, totals)`, which gives the next totals too.

    The last block is padded with zeros.
    """
    count = size(rows[0])
    limit = tf.maximum(_BLOCK_LOGITS // tf.maximum(size(y), 1), tf.maximum(size(y, 1), 1))
    blocks = tf.maximum((count + limit - 1) // limit, 1)
    block_rows = (count + blocks - 1) // blocks

    def split(tensor: tf.Tensor) -> tf.Tensor:
        rest = [size(tensor, axis) for axis in range(1, tensor.shape.rank)]
        padding = tf.zeros([blocks * block_rows - count, *rest], tensor.dtype)
        return tf.reshape(tf.concat([tensor, padding], 0), [blocks, block_rows, *rest])

    parts = [split(tensor) for tensor in rows]

    def body(i: tf.Tensor, results: tf.TensorArray, before: Tensors) -> list[Any]:
        result, after = step([part[i] for part in parts], before)
        after = [with_shape(new, old.shape) for new, old in zip(after, before, strict=True)]
        return [i + 1, results.write(i, result), after]

    start = [0, tf.TensorArray(y.dtype, blocks), list(totals)]
    _, results, totals = tf.while_loop(
        lambda i, *_: i < blocks, body, start, parallel_iterations=1, maximum_iterations=blocks
    )
    stacked = results.stack()
    joined = tf.reshape(stacked, tf.concat([[blocks * block_rows], tf.shape(stacked)[2:]], 0))
    return joined[:count], totals


def _recomputed(*inputs: tf.Tensor, by_columns: bool) -> Tensors:
    """The values come first, without a gradient.

    With those as constants, each result is its value plus the log of the sum of exp(logit - value).
    That sum is 1, so it is never computed; but its derivatives, of every order, are the result's.
    """
    x, y, bias, x_ids, y_ids, counted = inputs

    def add_values(block: Tensors, totals: Tensors) -> tuple[tf.Tensor, Tensors]:
        x, x_ids, counted = block
        rows, columns = _stored(x, y, bias, x_ids, y_ids, counted, by_columns=by_columns)
        return rows, [safe_logsumexp(tf.stack([totals[0], columns]), 0)]

    none = tf.fill([size(y) if by_columns else 0], tf.constant(-math.inf, y.dtype))
    with unrecorded():
        by_row, (by_column,) = _over_blocks(add_values, [x, x_ids, counted], y, [none])
    values = with_shape(by_row, x.shape[:1]), by_column
    rows, columns = map(tf.stop_gradient, values)

    def gradient(drows: tf.Tensor, dcolumns: tf.Tensor) -> Tensors:
        def add_gradients(block: Tensors, totals: Tensors) -> tuple[tf.Tensor, Tensors]:
            x, x_ids, counted, inside, shifts, drows = block
            logits = _logits(x, y, x_ids, y_ids)
            shifts = shifts - _log_of_flags(inside, x.dtype)
            weights = tf.exp(logits + bias - shifts[:, None]) * drows[:, None]
            dbias = tf.reduce_sum(weights, 0)
            if by_columns:
                logits += _log_of_flags(counted, x.dtype)[:, None]
                weights += tf.exp(logits - _finite_shift(columns)) * dcolumns
            dy = tf.matmul(weights, x, transpose_a=True)
            return weights @ y, [totals[0] + dy, totals[1] + dbias]

        blocked = [x, x_ids, counted, tf.ones_like(counted), _finite_shift(rows)]
        blocked.append(with_shape(tf.convert_to_tensor(drows), [None]))
        dx, totals = _over_blocks(
            add_gradients, blocked, y, [tf.zeros_like(y), tf.zeros_like(bias)]
        )
        return [with_shape(dx, x.shape), *totals]

    # tf.vectorized_map drops a custom gradient, and then differentiates this, through the loop.
    ones = [tf.exp(v - tf.stop_gradient(v)) for v in map(_finite_shift, values)]
    row_sums, column_sums = with_gradient(ones, [x, y, bias], gradient)
    return rows + tf.math.log(row_sums), columns + tf.math.log(column_sums)


def _stock(*inputs: tf.Tensor, by_columns: bool) -> Tensors:
    ranks = (2, 2, 1, 1, 1, 1)
    inputs = tuple(with_shape(t, [None] * rank) for t, rank in zip(inputs, ranks, strict=True))
    rows, (columns, length) = inputs[0].shape[0], inputs[1].shape
    known = rows is not None and columns is not None
    if known and rows * columns <= max(_BLOCK_LOGITS, columns * (length or 0)):
        return _stored(*inputs, by_columns=by_columns)
    return _recomputed(*inputs, by_columns=by_columns)


def _gradient(op: tf.Operation, drows: tf.Tensor, dcolumns: tf.Tensor, _: object) -> Gradients:
    gradients = _GRAD.raw(*op.inputs, drows, dcolumns, *op.outputs, *attrs_of(op, "by_columns"))
    return [*gradients, None, None, None]


_LOGSUMEXP = Op(
    "PairwiseLogSumExp", ("by_columns",), _stock, _gradient, devices=("CPU",), saved_outputs=1
)
_GRAD = gradient_op(_LOGSUMEXP, inputs=6)
