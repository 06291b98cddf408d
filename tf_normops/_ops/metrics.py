"""The metrics, as cc/core/metrics.h has them: each is a function of a squared distance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf


def root(squares: tf.Tensor) -> tf.Tensor:
    """The square root, with every derivative 0 at 0."""
    zero = squares <= 0
    return tf.where(
        zero, tf.zeros_like(squares), tf.sqrt(tf.where(zero, tf.ones_like(squares), squares))
    )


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


def check_metric(function: str, metric: Any, names: tuple[str, ...] = tuple(DISTANCES)) -> str:
    if not isinstance(metric, str) or metric not in names:
        raise ValueError(f"{function}: metric is {metric!r}, but must be one of {list(names)}")
    return metric
