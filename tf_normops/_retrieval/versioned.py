"""Variables that a trace reads as of one moment, while another thread assigns them.

A graph reads its variables one by one, and neither XLA nor an export allows a lock. So they come
with a *version*, which is odd while they are being assigned (a sequence lock). A reader that finds
the same even version before and after has read no mixture. Any other reads again.

XLA runs a program on the values of one moment, so it would wait for ever at an odd version. It also
needs the variables to keep their shapes. So it may run only a trace that was made for it, of which
the writer has been told. From then on, the writer makes each assignment either compiled, which XLA
sees as one step, or such that every step is a whole state to whoever reads the last variable first.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2

from tf_normops._runtime.devices import current_target
from tf_normops._runtime.eager import call_unchecked
from tf_normops._runtime.tracing import tracing_for_a_file, tracing_for_xla, unconverted
from tf_normops._types import Tensors

# XLA's error shows the name of the op that it cannot compile.
_XLA_REFUSAL = "this_index_was_traced_without_XLA.Compile_a_tf.function_and_not_a_concrete_function"


def read_together(version: tf.Variable, variables: Sequence[tf.Variable]) -> Tensors:
    """In a trace. No value is copied, and none changes when its variable is assigned later."""
    if tracing_for_a_file():  # whose variables, once loaded, no other thread assigns
        return [variable.read_value() for variable in variables]
    if tracing_for_xla():
        return _read_for_xla(version, variables)

    def read() -> tuple[Tensors, tf.Tensor, tf.Tensor]:
        # Auto-clustering would hand the variables to XLA, without a word to the writer.
        with tf.xla.experimental.jit_scope(compile_ops=False):
            values, before, after = _read_between_versions(version, variables)
        # The version only rises, so these differ both for an odd one and for one that has changed.
        return values, before // 2 * 2, after

    def read_again(*_: object) -> tuple[Tensors, tf.Tensor]:
        values, *versions = read()
        # They are compared as text because XLA has none, and so refuses this trace.
        texts = [tf.strings.as_string(number, name=_XLA_REFUSAL) for number in versions]
        return values, tf.not_equal(*texts)

    values, *versions = read()
    is_torn = tf.not_equal(*versions)
    again, _ = tf.while_loop(lambda _, torn: torn, read_again, (values, is_torn))
    if not current_target().is_export:
        return list(again)
    # Once an export has frozen the variables, its converter should drop the loop and see constant
    # keys. The choice that lets it do so is a function call, which would slow one query elsewhere.
    return list(_foldable_choice(is_torn, again, values))


def _read_for_xla(version: tf.Variable, variables: Sequence[tf.Variable]) -> Tensors:
    """XLA drops the assertion. It is for tf.vectorized_map, which strips a function of XLA."""
    values, before, after = _read_between_versions(version, variables)
    message = "An index has changed during a search that was traced for XLA but runs without it"
    is_whole = tf.raw_ops.Assert(condition=tf.equal(before, after), data=[message])
    with tf.control_dependencies([is_whole]):
        return [*values[:-1], tf.identity(values[-1])]


def _read_between_versions(
    version: tf.Variable, variables: Sequence[tf.Variable]
) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
    before = version.read_value()
    with tf.control_dependencies([before]):
        last = variables[-1].read_value()
    with tf.control_dependencies([last]):
        values = [*(variable.read_value() for variable in variables[:-1]), last]
    with tf.control_dependencies(values):
        return values, before, version.read_value()


def assign_together(
    version: tf.Variable,
    new_version: int,
    variables: Sequence[tf.Variable],
    values: Tensors,
    compiled: bool,
) -> None:
    """All or none: it is one call, which Ctrl-C cannot cut short.

    `new_version` is 2 more than the old one. If it is `compiled`, the variables get copies of the
    values, and must keep their shapes.
    """
    with tf.device(version.device):
        assign = _assigner(tuple(value.dtype for value in values), compiled)
        handles = [variable.handle for variable in variables]
        call_unchecked(
            assign, [version.handle, tf.constant(new_version, tf.int64), *handles, *values]
        )


@functools.cache
def _assigner(
    dtypes: tuple[tf.DType, ...], compiled: bool
) -> tf.types.experimental.ConcreteFunction:
    @unconverted
    def assign(
        version: tf.Tensor, new_version: tf.Tensor, handles: Tensors, values: Tensors
    ) -> None:
        steps = [
            (version, new_version - 1),
            *zip(handles, values, strict=True),
            (version, new_version),
        ]
        # Readers spin while the version is odd, and may hold every thread of the pool. So all the
        # inputs are awaited first, and one thread then runs the whole chain.
        previous = [new_version, *handles, *values]
        for handle, value in steps:
            # Auto-clustering would copy the values, and refuse those of another shape.
            with (
                tf.control_dependencies(previous),
                tf.xla.experimental.jit_scope(compile_ops=False),
            ):
                previous = [tf.raw_ops.AssignVariableOp(resource=handle, value=value)]

    handle = tf.TensorSpec(None, tf.resource)
    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    function = tf.function(assign, jit_compile=compiled)
    return function.get_concrete_function(
        handle, tf.TensorSpec([], tf.int64), [handle] * len(dtypes), specs
    )


def _foldable_choice(condition: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """One of two lists of tensors, without a copy. Converters fold it if the condition is constant.

    ONNX's keeps a tf.cond, and folds a Case only if that has state, which the assertion gives it.
    LiteRT's cannot read a Case that has been lowered, as tf.switch_case's would be.
    """

    def true_branch() -> Any:
        tf.raw_ops.Assert(condition=condition, data=[condition])
        return if_true

    branches = [lambda: if_false, true_branch]
    index = tf.cast(condition, tf.int32)
    return cond_v2.indexed_case(index, branches, lower_using_switch_merge=False)
