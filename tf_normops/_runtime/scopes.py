"""The scopes in which a user chooses the forms that calls take: portable() and for_device()."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops._runtime.call_stack import Exporter
from tf_normops._runtime.targets import TARGETS, Target


class Scope(NamedTuple):
    portable: bool = False
    target: Target | None = None
    exporter: Exporter = Exporter()

    def __call__(self, next_creator: Callable[..., Any], **arguments: Any) -> Any:
        """A scope doubles as a variable creator that changes nothing.

        A strategy runs each replica in a new thread, to which it hands on its variable creators,
        but no context variable.
        """
        return next_creator(**arguments)


NO_SCOPE = Scope()
_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current_scope() -> Scope:
    scope = _scope.get()
    if scope is not None:
        return scope
    for creator in reversed(_inherited_variable_creators()):
        if isinstance(creator, Scope):
            return creator
    return NO_SCOPE


@contextlib.contextmanager
def _changed_scope(**changes: Any) -> Iterator[None]:
    scope = current_scope()._replace(**changes)
    token = _scope.set(scope)
    try:
        with tf.variable_creator_scope(scope):
            yield
    finally:
        _scope.reset(token)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Inside it everything traces to stock TensorFlow ops, in this thread and on its replicas.

    Use it around the export of a SavedModel for a server that lacks this package. An export to
    ONNX, LiteRT or OpenVINO is portable by itself. A `tf.function` that was traced before is traced
    again, and its earlier trace is used again afterwards.

    >>> normalize = tf.function(tf_normops.l2_normalize)
    >>> with tf_normops.portable():
    ...     graph = normalize.get_concrete_function(tf.TensorSpec([8])).graph
    >>> any(op.type.startswith("Normops>") for op in graph.get_operations())
    False
    """
    with _changed_scope(portable=True):
        yield


@contextlib.contextmanager
def for_device(device: str) -> Iterator[None]:
    """Inside it, calls take the kernels, forms and block sizes that suit this kind of device.

    It places nothing, and holds whatever this machine has. Use it around an export for machines of
    another kind. It combines with `portable()`, and traces are kept apart as they are for that.

    Args:
        device: "CPU" or "GPU", in any letter case. With `portable()`, "GPU" also suits a TPU.

    >>> loss = tf.function(tf_normops.losses.triplet_hard_loss)
    >>> batch = tf.TensorSpec([64], tf.int32), tf.TensorSpec([64, 128])
    >>> with tf_normops.for_device("GPU"):
    ...     graph = loss.get_concrete_function(*batch).graph
    >>> any(op.type == "Normops>MiningLossV2" for op in graph.get_operations())  # a CPU kernel
    False
    """
    if not isinstance(device, str) or device.upper() not in TARGETS:
        raise ValueError(f"for_device: device is {device!r}, but must be 'CPU' or 'GPU'")
    with for_target(TARGETS[device.upper()]):
        yield


def for_target(target: Target) -> contextlib.AbstractContextManager[None]:
    """`for_device` with any record, such as one whose limits are low enough for a small test."""
    return _changed_scope(target=target)


def for_exporter(exporter: Exporter) -> contextlib.AbstractContextManager[None]:
    """Says what the exporter will do to the graph. For a converter it is `portable` too."""
    is_portable = current_scope().portable or not exporter.writes_saved_model
    return _changed_scope(portable=is_portable, exporter=exporter)


def _inherited_variable_creators() -> Sequence[Any]:
    """The creators that a strategy has handed to this replica's thread, outermost first."""
    stack = getattr(threading.current_thread(), "_variable_creator_stack", None)
    if stack:
        return [creator for _, creator in stack]
    return ()
