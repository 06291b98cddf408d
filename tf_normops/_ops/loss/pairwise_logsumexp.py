"""pairwise_logsumexp."""

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.gradients import attrs_of
from tf_normops._runtime.op import Op, gradient_op
from tf_normops._runtime.targets import Target
from tf_normops._runtime.tracing import unconverted
from tf_normops._stock import logsumexp as stock
from tf_normops._tensors import in_compute_type, size, with_ranks
from tf_normops._types import Gradients, TensorLike, Tensors


@unconverted
def pairwise_logsumexp(
    x: TensorLike,
    y: TensorLike,
    scale: TensorLike = 1.0,
    *,
    bias: TensorLike | None = None,
    x_ids: TensorLike | None = None,
    y_ids: TensorLike | None = None,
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
    x, y = map(in_compute_type, arguments.point_matrices(function, ("x", "y"), x, y))
    x_ids, y_ids = _checked_ids(function, x, y, x_ids, y_ids)
    scaled = x * arguments.scalar(function, "scale", scale, x.dtype)
    if bias is None:
        return logsumexps(scaled, y, None, x_ids, y_ids, name=name)[0]
    bias = tf.cast(arguments.tensor(function, "bias", bias, x.dtype), x.dtype)
    bias = arguments.one_for_each(function, "bias", bias, y)
    offset = _shared_offset(bias)
    return logsumexps(scaled, y, bias - offset, x_ids, y_ids, name=name)[0] + offset


def _checked_ids(
    function: str, x: tf.Tensor, y: tf.Tensor, x_ids: TensorLike | None, y_ids: TensorLike | None
) -> Tensors:
    if (x_ids is None) != (y_ids is None):
        raise ValueError(f"{function}: one of x_ids and y_ids is None, but they go together")
    if x_ids is None:
        return tf.zeros([size(x)], tf.int64), tf.ones([size(y)], tf.int64)
    return [
        arguments.one_for_each(function, name, arguments.comparable_ids(function, name, ids), rows)
        for name, ids, rows in (("x_ids", x_ids, x), ("y_ids", y_ids, y))
    ]


def _shared_offset(bias: tf.Tensor) -> tf.Tensor:
    """What can be taken off every bias without making any larger in size.

    A mask of -1e9 on every key would otherwise round the logits away, and the gradient with them.
    """
    offset = tf.minimum(tf.reduce_max(bias), 0) + tf.maximum(tf.reduce_min(bias), 0)
    return tf.stop_gradient(tf.where(tf.abs(offset) <= bias.dtype.max, offset, 0))


def logsumexps(
    x: tf.Tensor,
    y: tf.Tensor,
    bias: tf.Tensor | None,
    x_ids: tf.Tensor,
    y_ids: tf.Tensor,
    row_mask: tf.Tensor | None = None,
    spec: stock.LogitSpec = stock.UNKNOWN_LOGITS,
    name: str | None = None,
) -> Tensors:
    """Each row's logsumexp; and each column's over the rows of `row_mask`, without the bias."""
    if bias is None:
        bias = tf.zeros([size(y)], y.dtype)
    mask = tf.zeros([size(x)], tf.bool) if row_mask is None else row_mask
    inputs = x, y, bias, x_ids, y_ids, mask
    by_columns = row_mask is not None
    return _LOGSUMEXP(*inputs, by_columns=by_columns, name=name, options={"spec": spec})


def logit_spec(
    points: tf.Tensor, unit_length: bool, largest_logit: float | None
) -> stock.LogitSpec:
    """For a loss whose caller gave these `points`, which it may scale to unit length."""
    dtype = points.dtype if tf.is_tensor(points) else None
    # float16 lacks the range for any other points.
    fits = dtype == tf.bfloat16 or (dtype == tf.float16 and unit_length)
    spec = stock.UNKNOWN_LOGITS
    if fits and current_target().has_fast_16_bit_matmul:
        spec = spec._replace(matmul_dtype=dtype)
    if unit_length and largest_logit is not None:
        spec = spec._replace(largest_logit=abs(largest_logit))
    return spec


def _stock(
    *inputs: tf.Tensor,
    by_columns: bool,
    target: Target,
    spec: stock.LogitSpec = stock.UNKNOWN_LOGITS,
) -> Tensors:
    pairs = stock.Pairs(*with_ranks(inputs, (2, 2, 1, 1, 1, 1)))
    if not by_columns:
        pairs = pairs._replace(row_mask=None)
    return stock.logsumexps(pairs, spec, target)


def _gradient(op: tf.Operation, drows: tf.Tensor, dcolumns: tf.Tensor, _: object) -> Gradients:
    gradients = _GRAD.raw(*op.inputs, drows, dcolumns, *op.outputs, *attrs_of(op, "by_columns"))
    return [*gradients, None, None, None]


_LOGSUMEXP = Op(
    "PairwiseLogSumExp",
    ("by_columns",),
    _stock,
    _gradient,
    saved_outputs=1,
    call_kernel=lambda kernel, *inputs, by_columns, **_: kernel(*inputs, by_columns=by_columns),
)
_GRAD = gradient_op(_LOGSUMEXP, inputs=6)
