"""Adds to the key under which every tf.function caches its traces.

TensorFlow has no public way to do that, so this replaces a private function. It is the package's
only change to TensorFlow, and is made when a scope is first used.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context


@functools.cache
def keep_traces_apart_by(extra_key: Callable[[], Hashable | None]) -> None:
    """While `extra_key()` gives None, the key is TensorFlow's own."""
    make_key = function_context.make_function_context

    def make_longer_key(*args: Any, **kwargs: Any) -> Any:
        key = make_key(*args, **kwargs)
        extra = extra_key()
        if extra is None:
            return key
        return key._replace(context=(key.context, extra))

    function_context.make_function_context = make_longer_key
