"""A batch of labelled embeddings, as the matrices that the mining losses work on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops import _arguments
from tf_normops._pairwise import wide_pairwise

DistanceMetric = str | Callable[[tf.Tensor], tf.Tensor]

_METRICS = {"L2": "euclidean", "squared-L2": "sqeuclidean", "angular": "cosine"}
# From here on, neighbouring integers share a value.
_EXACT_BELOW = {tf.float16: 2**11, tf.bfloat16: 2**8, tf.float32: 2**24, tf.float64: 2**53}


def check_metric(function: str, metric: Any) -> None:
    if not callable(metric) and not (isinstance(metric, str) and metric in _METRICS):
        raise ValueError(
            f"{function}: distance_metric is {metric!r}, but must be a callable or one of "
            f"{list(_METRICS)}"
        )


def column(function: str, argument: str, values: tf.Tensor) -> tf.Tensor:
    """`(B,)` or `(B, 1)` as `(B,)`."""
    if not any(values.shape.is_compatible_with(shape) for shape in ([None], [None, 1])):
        raise ValueError(
            f"{function}: {argument} has shape {values.shape}, but must be (batch,) or (batch, 1)"
        )
    return tf.reshape(values, tf.shape(values)[:1])


def require(condition: tf.Tensor, message: str, loss: tf.Tensor) -> tf.Tensor:
    """`loss`, or an error. XLA drops assertions, so there it is NaN."""
    known = tf.get_static_value(condition)
    if known is not None:
        if not known:
            raise ValueError(message)
        return loss
    with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
        return loss + tf.where(condition, tf.zeros([], loss.dtype), float("nan"))


class Batch(NamedTuple):
    distances: tf.Tensor  # (B, B), in float32 or float64
    positive: tf.Tensor  # the same class, but not the same sample
    negative: tf.Tensor


def mine(
    function: str,
    class_name: str,
    y_true: Any,
    y_pred: Any,
    metric: DistanceMetric,
    total_and_count: Callable[[Batch], tuple[tf.Tensor, tf.Tensor]],
) -> tf.Tensor:
    """A mean over the batch; 0, with gradient 0, if it has no positive pair or no negative."""
    check_metric(function, metric)
    embeddings = _arguments.float_tensor(function, "y_pred", y_pred)
    labels = column(function, "y_true", _arguments.tensor(function, y_true))
    if not embeddings.shape.is_compatible_with([labels.shape[0], None]):
        raise ValueError(
            f"{function}: y_pred has shape {embeddings.shape}, but must be (batch, features) for "
            f"y_true of shape {labels.shape}"
        )
    dtype = _arguments.COMPUTE_DTYPES[embeddings.dtype]
    if isinstance(metric, str):
        distances = wide_pairwise(embeddings, embeddings, _METRICS[metric])
    else:
        distances = tf.cast(metric(tf.cast(embeddings, dtype)), dtype)
    same = tf.equal(labels[:, None], labels[None, :])
    # A reshape, so that sizes known only at run time cannot broadcast silently.
    distances = tf.reshape(distances, tf.shape(same))
    position = tf.range(tf.size(labels))
    batch = Batch(distances, same & tf.not_equal(position[:, None], position[None, :]), ~same)

    total, count = total_and_count(batch)
    usable = tf.reduce_any(batch.positive) & tf.reduce_any(batch.negative)
    loss = tf.where(usable, total / tf.maximum(tf.cast(count, dtype), 1), 0)
    # Mining passes over a NaN, which must still show.
    loss += tf.where(tf.reduce_any(tf.math.is_nan(distances)), tf.constant(float("nan"), dtype), 0)
    if labels.dtype not in _EXACT_BELOW:
        return loss
    limit = _EXACT_BELOW[labels.dtype]
    message = (
        f"{function}: y_true is {labels.dtype.name} and holds a label that is not below {limit}, "
        "so classes may have merged; pass integer labels, which in Keras takes the class "
        f"tf_normops.losses.{class_name}"
    )
    return require(tf.reduce_all(tf.abs(labels) < limit), message, loss)
