"""For stock forms that loop over blocks, whose sizes may or may not be known while tracing."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def least(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)


def most(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


def rare_loop(
    goes_on: Callable[..., tf.Tensor], body: Callable[..., Any], start: tuple[Any, tf.Tensor]
) -> Any:
    """The first variable's last value. ONNX Runtime copies what even an idle loop reads."""
    return tf.cond(
        goes_on(*start),
        lambda: tf.while_loop(goes_on, body, start, parallel_iterations=1)[0],
        lambda: start[0],
    )
