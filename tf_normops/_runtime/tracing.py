"""For whom a function is being traced, and hints to that, through TensorFlow's private API."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model.save_context import in_save_context

Function = TypeVar("Function", bound=Callable[..., Any])


def tracing_for_xla() -> bool:
    """Whether the function that is being traced, or one that calls it, has jit_compile=True."""
    return not tf.executing_eagerly() and bool(
        control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
    )


def tracing_for_a_file() -> bool:
    """Whether this trace is for a SavedModel. TensorFlow runs no such trace in this process."""
    return not tf.executing_eagerly() and bool(in_save_context())


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph away from a function, like its do_not_convert but without a wrapper."""
    autograph_artifact(function)
    return function


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA will neither fold as constants nor fuse with what uses them."""
    if tracing_for_xla():
        return gen_xla_ops.xla_optimization_barrier([tensor])[0]
    return tensor
