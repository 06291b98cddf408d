"""How Keras's BatchNormalization runs: by our kernels, by TensorFlow's fused op, or as it is."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_normops._ops.normalization.batch_norm import BATCH_MOMENTS, batch_norm
from tf_normops._runtime.devices import current_target
from tf_normops._runtime.tracing import tracing_for_xla
from tf_normops._tensors import COMPUTE_DTYPES, size, with_shape

# TensorFlow's op takes these, by the rank of x and the axis of its channels.
_DATA_FORMATS = {(4, 3): "NHWC", (4, 1): "NCHW", (5, 4): "NDHWC", (5, 1): "NCDHW"}


def _trains(layer: keras.Layer, training: object) -> bool:
    return bool(training and layer.trainable)


def objection(layer: keras.Layer, arguments: Mapping[str, Any]) -> str | None:
    training = arguments.get("training")
    if tf.is_tensor(training):
        return "its training is a tensor"
    if not _trains(layer, training):
        return None
    if "mask" in arguments:
        return "it trains with a mask"
    if getattr(layer, "renorm", False):  # which Keras 3.10 lacks
        return "it trains with renorm"
    if layer.synchronized and tf.distribute.get_strategy().num_replicas_in_sync > 1:
        return "it is synchronized over replicas"
    return None


def gains(layer: keras.Layer, x: tf.Tensor, arguments: Mapping[str, Any]) -> bool:
    """Our stock form is more accurate than Keras's lines, but no faster."""
    if not _trains(layer, arguments.get("training")):
        return BATCH_MOMENTS.kernel_can_run()
    return BATCH_MOMENTS.runs_by_kernel([x], {}) or _tensorflows_format(layer, x) is not None


def _tensorflows_format(layer: keras.Layer, x: tf.Tensor) -> str | None:
    """The data format, where TensorFlow's op is the fastest way to train."""
    if BATCH_MOMENTS.kernel_can_run() or tracing_for_xla() or x.dtype == tf.float64:
        return None
    rank, axis = x.shape.rank, layer.axis % x.shape.rank
    # Rows go in as images of one pixel. That is not for cuDNN, which limits the number of images.
    if rank < 4 and axis == rank - 1 and current_target().kind == "CPU":
        return "NHWC"
    return _DATA_FORMATS.get((rank, axis))


def run(layer: keras.Layer, x: tf.Tensor, training: bool = False, mask: object = None) -> tf.Tensor:
    """Outside training, Keras too ignores the mask."""
    variables = layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance
    scale, offset, mean, variance = (
        None if variable is None else tf.cast(variable.value, COMPUTE_DTYPES[x.dtype])
        for variable in variables
    )
    if not _trains(layer, training):
        return batch_norm(x, scale, offset, layer.axis, layer.epsilon, moments=(mean, variance))

    if data_format := _tensorflows_format(layer, x):
        y, *moments = _by_tensorflow(layer, x, scale, offset, data_format)
    else:
        y, *moments = batch_norm(x, scale, offset, layer.axis, layer.epsilon, return_moments=True)
    # A short last batch may leave a replica nothing, and Keras's averages would then become NaN.
    has_values = tf.size(x, tf.int64) > 0
    for variable, old, new in zip(variables[2:], (mean, variance), moments, strict=True):
        average = old * layer.momentum + new * (1 - layer.momentum)
        variable.assign(tf.where(has_values, average, old))
    return y


def _by_tensorflow(
    layer: keras.Layer,
    x: tf.Tensor,
    scale: tf.Tensor | None,
    offset: tf.Tensor | None,
    data_format: str,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """y, the mean and the variance. That is oneDNN on a CPU, and cuDNN on a GPU."""
    channels = size(x, layer.axis)
    y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.reshape(x, [-1, 1, 1, channels]) if x.shape.rank < 4 else x,
        scale=tf.ones([channels]) if scale is None else scale,
        offset=tf.zeros([channels]) if offset is None else offset,
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
        data_format=data_format,
    )
    if x.shape.rank < 4:
        y = with_shape(tf.reshape(y, tf.shape(x)), x.shape)
    # Its variance divides by one less than the count, where Keras's divides by the count.
    count = tf.cast(tf.size(x, tf.int64), tf.float32) / tf.cast(channels, tf.float32)
    return y, mean, tf.math.multiply_no_nan(variance, (count - 1) / count)
