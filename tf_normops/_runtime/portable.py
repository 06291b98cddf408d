"""The scope in which everything traces to stock ops."""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Inside it, in this thread, everything traces to stock TensorFlow ops.

    Use it around an export for a runtime that lacks this package. A `tf.function` that was traced
    before is traced again, and its earlier trace is used again afterwards.

    >>> normalize = tf.function(tf_normops.l2_normalize)
    >>> with tf_normops.portable():
    ...     graph = normalize.get_concrete_function(tf.TensorSpec([8])).graph
    >>> any(op.type.startswith("Normops>") for op in graph.get_operations())
    False
    """
    importlib.import_module("tf_normops._runtime.trace_cache")  # only now: it patches TensorFlow
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def in_portable_scope() -> bool:
    return _portable.get()
