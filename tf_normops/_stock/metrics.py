"""The metrics, as cc/core/metrics.h has them: each is a function of a squared distance."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_normops._stock.normalize import direction_and_length
from tf_normops._tensors import in_compute_type


def root(squares: tf.Tensor) -> tf.Tensor:
    """The square root, with every derivative 0 at 0."""
    zero = squares <= 0
    dtype = squares.dtype
    return tf.where(zero, tf.zeros([], dtype), tf.sqrt(tf.where(zero, tf.ones([], dtype), squares)))


class Metric(NamedTuple):
    from_squares: Callable[[tf.Tensor], tf.Tensor]
    # From the distances' gradients and the distances, to what multiplies each pair's difference.
    weights: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    # Whether the points are first scaled to unit length. A zero vector is then at distance 1.
    on_directions: bool = False


DISTANCES = {
    "euclidean": Metric(root, tf.math.divide_no_nan),
    "sqeuclidean": Metric(lambda squares: squares, lambda dout, _: 2 * dout),
    "cosine": Metric(lambda squares: squares / 2, lambda dout, _: dout, on_directions=True),
}


SEARCH_METRICS = (*DISTANCES, "dot")


def between_rows(x: tf.Tensor, y: tf.Tensor, metric: str) -> tf.Tensor:
    """Any of SEARCH_METRICS along the last axis, in the compute type. The other axes broadcast."""
    x = in_compute_type(x)
    y = in_compute_type(y)
    if metric == "dot":
        return tf.reduce_sum(x * y, -1)
    from_squares = DISTANCES[metric].from_squares
    if not DISTANCES[metric].on_directions:
        return from_squares(tf.reduce_sum(tf.math.squared_difference(x, y), -1))
    (u, x_norm), (v, y_norm) = map(direction_and_length, (x, y))
    distances = from_squares(tf.reduce_sum(tf.math.squared_difference(u, v), -1))
    zero = tf.squeeze((x_norm <= 0) | (y_norm <= 0), -1) & tf.equal(distances, distances)
    return tf.where(zero, tf.ones_like(distances), distances)
