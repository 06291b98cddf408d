"""Importing this makes every tf.function keep its traces inside portable() apart from the others.

TensorFlow has no public way to add to the key of a trace, so this replaces a private function. It
is the package's only change to TensorFlow, and the first use of portable() makes it.
"""

from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context

from tf_normops._runtime.portable import in_portable_scope

_make_function_context = function_context.make_function_context


def _make_context_with_portability(*args: Any, **kwargs: Any) -> Any:
    """The key under which tf.function caches a trace. Outside portable() it is TensorFlow's own."""
    key = _make_function_context(*args, **kwargs)
    return key._replace(context=(key.context, "portable")) if in_portable_scope() else key


function_context.make_function_context = _make_context_with_portability
