"""The arguments that the losses share: labels, weights and scalars."""

from typing import NamedTuple

import tensorflow as tf

from tf_normops import _arguments as arguments
from tf_normops._tensors import COMPUTE_DTYPES, EXACT_INTEGERS, in_compute_type, size
from tf_normops._types import TensorLike
from tf_normops.losses._replicas import gathered


def column(
    function: str, argument: str, value: TensorLike, dtype_hint: tf.DType | None = None
) -> tf.Tensor:
    """`(B,)` or `(B, 1)` as `(B,)`."""
    values = arguments.tensor(function, argument, value, dtype_hint)
    if not any(values.shape.is_compatible_with(shape) for shape in ([None], [None, 1])):
        raise ValueError(
            f"{function}: {argument} has shape {values.shape}, but must be (batch,) or (batch, 1)"
        )
    if values.shape.rank == 1:
        return values
    return tf.reshape(values, tf.shape(values)[:1])


def as_ids(labels: tf.Tensor) -> tf.Tensor:
    """int64 values that are equal where the labels are, on every replica."""
    if labels.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(labels, 2**63 - 1)
    if not labels.dtype.is_floating:
        return tf.cast(labels, tf.int64)
    labels = in_compute_type(tf.stop_gradient(labels))
    same_size = tf.int64 if labels.dtype == tf.float64 else tf.int32
    bits = tf.cast(tf.bitcast(labels, same_size), tf.int64)
    return tf.where(tf.equal(labels, 0), tf.zeros_like(bits), bits)  # 0.0 equals -0.0


def require_exact(
    checks: arguments.Checks,
    argument: str,
    labels: tf.Tensor,
    mask: tf.Tensor | None,
    advice: str = "",
) -> None:
    """Refuses a float label, of a sample in `mask`, that is so large that two may have merged."""
    if labels.dtype.name not in EXACT_INTEGERS:
        return
    limit = EXACT_INTEGERS[labels.dtype.name]
    rule = (
        f"{argument} is {labels.dtype.name}, in which labels from {limit} on may have merged; pass "
        f"integers{advice}. It holds"
    )
    exact = tf.abs(labels) < limit
    if mask is not None:
        exact |= ~mask
    checks.require(exact, rule, labels)


def sample_weights(function: str, value: TensorLike | None, rows: tf.Tensor) -> tf.Tensor:
    """A weight for each of `rows`, in their compute type."""
    dtype = COMPUTE_DTYPES[rows.dtype]
    count = rows.shape[0]
    shape = [size(rows)]
    if value is None:
        return tf.ones(shape, dtype)
    weights = arguments.tensor(function, "sample_weight", value, dtype)
    if not any(map(weights.shape.is_compatible_with, ([], [1], [count], [count, 1]))):
        raise ValueError(
            f"{function}: sample_weight has shape {weights.shape}, but must be a scalar or have "
            f"one value for each of the {count or 'batch of'} samples"
        )
    return tf.broadcast_to(tf.reshape(tf.cast(weights, dtype), [-1]), shape)


def blank_absent(rows: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """An absent sample may hold anything, even NaN, so its row becomes 0."""
    if mask is None:
        return rows
    return tf.where(mask[:, None], rows, tf.zeros([], rows.dtype))


def check_temperature(function: str, temperature: TensorLike) -> None:
    """Checks a constant only. It runs no op, since a first op freezes TensorFlow's settings."""
    value = arguments.constant(temperature)
    if value is not None and not value > 0:
        raise ValueError(f"{function}: temperature must be above 0, but is {value}")


def constant_inverse(temperature: TensorLike) -> float | None:
    value = arguments.constant(temperature)
    return 1 / value if value else None


def inverse_temperature(checks: arguments.Checks, given: TensorLike, dtype: tf.DType) -> tf.Tensor:
    temperature = arguments.scalar(checks.function, "temperature", given, dtype)
    known = tf.get_static_value(temperature)
    rule = "temperature must be above 0, but is"
    is_positive = temperature > 0 if known is None else known > 0
    checks.require(is_positive, rule, temperature)
    return 1 / temperature


class Batch(NamedTuple):
    embeddings: tf.Tensor
    labels: tf.Tensor  # int64
    weights: tf.Tensor  # in the compute type; 0 for a sample that is absent


def labelled_batch(
    function: str,
    cls: str,
    y_true: TensorLike,
    y_pred: TensorLike,
    sample_weight: TensorLike | None,
    across_replicas: bool,
) -> Batch:
    """`cls` names the function's Keras class."""
    embeddings = arguments.float_tensor(function, "y_pred", y_pred)
    labels = column(function, "y_true", y_true)
    if not embeddings.shape.is_compatible_with([labels.shape[0], None]):
        raise ValueError(
            f"{function}: y_pred has shape {embeddings.shape}, but must be (batch, features) for "
            f"y_true of shape {labels.shape}"
        )
    if embeddings.shape.rank is None:
        embeddings = tf.ensure_shape(embeddings, [None, None])
    weights = sample_weights(function, sample_weight, embeddings)
    checks = arguments.Checks(function)
    if labels.dtype.is_floating:
        advice = f", which in Keras takes the class tf_normops.losses.{cls}"
        require_exact(checks, "y_true", labels, tf.not_equal(weights, 0), advice)
    weights = checks.guard(weights)
    if across_replicas:
        return Batch(*gathered([in_compute_type(embeddings), as_ids(labels), weights])[0])
    return Batch(embeddings, as_ids(labels), weights)
