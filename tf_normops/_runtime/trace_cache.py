"""Makes every tf.function trace again wherever our ops would take another form.

TensorFlow's key for a trace knows nothing of our scopes, of XLA or of exporters, and there is no
public way to extend it. So the package wraps two private functions, which are its only changes to
TensorFlow. That cannot wait for our first op, since a trace's key is made before the trace.
"""

import functools
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from tf_normops._runtime import call_stack, scopes
from tf_normops._runtime.tracing import tracing_for_xla

_make_key = function_context.make_function_context
_get_concrete_function = Function._get_concrete_function_garbage_collected


@functools.wraps(_make_key)
def _make_longer_key(*args: Any, **kwargs: Any) -> Any:
    key = _make_key(*args, **kwargs)
    scope = scopes.current_scope()
    is_for_xla = tracing_for_xla()
    if scope is scopes.NO_SCOPE and not is_for_xla:
        return key
    return key._replace(context=(key.context, scope, is_for_xla))


@functools.wraps(_get_concrete_function)
def _get_concrete_function_for_the_caller(*args: Any, **kwargs: Any) -> Any:
    """Every exporter asks for its graph here, and an ordinary call never does."""
    exporter = call_stack.exporter()
    if exporter is None:
        return _get_concrete_function(*args, **kwargs)
    with scopes.for_exporter(exporter):
        return _get_concrete_function(*args, **kwargs)


function_context.make_function_context = _make_longer_key
Function._get_concrete_function_garbage_collected = _get_concrete_function_for_the_caller
