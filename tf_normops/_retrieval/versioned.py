"""Variables that a trace reads as of one moment, while another thread assigns them.

A graph reads its variables one by one, and neither XLA nor an export allows a lock. So they come
with a *version*, which is odd while they are being assigned (a sequence lock). A reader that finds
the same even version before and after has read no mixture. Any other reads again.

XLA needs no version, since it locks all the variables of a program together. It can only see the
steps of a plain assignment, which are made in the order given, and not those of a compiled one.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_normops._runtime.private_api import (
    call_unchecked,
    foldable_choice,
    tracing_for_xla,
    unconverted,
)
from tf_normops._runtime.scopes import is_export
from tf_normops._types import Tensors


def read_together(version: tf.Variable, variables: Sequence[tf.Variable]) -> Tensors:
    """In a trace. No value is copied, and none changes when its variable is assigned later."""

    def read() -> tuple[Tensors, tf.Tensor]:
        before = version.read_value()
        with tf.control_dependencies([before]):
            values = [variable.read_value() for variable in variables]
        with tf.control_dependencies(values):
            after = version.read_value()
        # The version only rises, so this fails both for an odd one and for two that differ.
        return values, tf.not_equal(before // 2 * 2, after)

    values, is_torn = read()
    if tracing_for_xla():
        return values
    again, _ = tf.while_loop(lambda _, torn: torn, lambda *_: read(), (values, is_torn))
    if not is_export():
        return list(again)
    # Once an export has frozen the variables, its converter should drop the loop and see constant
    # keys. The choice that lets it do so is a function call, which would slow one query elsewhere.
    return list(foldable_choice(is_torn, again, values))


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
            with tf.control_dependencies(previous):
                previous = [tf.raw_ops.AssignVariableOp(resource=handle, value=value)]

    handle = tf.TensorSpec(None, tf.resource)
    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    function = tf.function(assign, jit_compile=compiled)
    return function.get_concrete_function(
        handle, tf.TensorSpec([], tf.int64), [handle] * len(dtypes), specs
    )
