"""The loop by which the stock forms bound their memory.

It uses only ops that ONNX and LiteRT have, and every shape in it is one that XLA can work out.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._tensors import ceil_div, maximum, size, with_shape
from tf_normops._types import Size, Tensors

# A nest of tensors.
State = TypeVar("State")


def _only_if(needed: tf.Tensor, loop: Callable[[], State], start: State, target: Target) -> State:
    """ONNX Runtime copies all that a loop reads even if it runs no turn, so it is guarded."""
    if not target.is_export and not target.under_xla:  # tf.vectorized_map batches a bare loop best
        return loop()
    result: State = tf.cond(needed, loop, lambda: start)
    return result


def loop_if_needed(
    condition: Callable[[State, tf.Tensor], tf.Tensor],
    body: Callable[[State, tf.Tensor], tuple[State, tf.Tensor]],
    start: tuple[State, tf.Tensor],
    target: Target,
) -> State:
    """The last value of the first variable of a loop that often has nothing to do."""

    def loop() -> State:
        result: State = tf.while_loop(condition, body, start, parallel_iterations=1)[0]
        return result

    return _only_if(condition(*start), loop, start[0], target)


class Block(NamedTuple):
    """`rows` of `total` rows, from `first` on. Past the end, the last row is repeated."""

    first: Size
    rows: Size
    total: Size

    def indices(self) -> tf.Tensor:
        return tf.minimum(self.first + tf.range(self.rows), self.total - 1)

    def take(self, tensor: tf.Tensor) -> tf.Tensor:
        if tf.is_tensor(self.first):
            return tf.gather(tensor, self.indices())
        if isinstance(self.rows, int) and self.rows == self.total:
            return tensor
        return tensor[: self.rows]

    def fill_repeats(self, values: tf.Tensor, filler: float) -> tf.Tensor:
        """`values`, which has one for each row, with `filler` for the rows that are repeats."""
        if not tf.is_tensor(self.first):
            return values
        return tf.where(self.first + tf.range(self.rows) < self.total, values, filler)


# From a block and the totals so far, to results with a row for each of its rows, and new totals.
Step = Callable[[Block, Tensors], tuple[Tensors, Tensors]]
# A stack of each result's blocks, and the totals.
_State = tuple[Tensors, Tensors]


def _shaped_like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """A loop's variables must keep their static shapes. A total may also be a TensorArray."""
    if isinstance(new, tf.TensorArray):
        return new
    return with_shape(new, old.shape)


def _start_of_a_stack(result: tf.Tensor, blocks: Size) -> tf.Tensor:
    stack = tf.pad(tf.expand_dims(result, 0), [[0, blocks - 1]] + [[0, 0]] * result.shape.rank)
    # A frozen graph forgets the sizes that padding keeps, and LiteRT's converter needs them.
    return tf.reshape(stack, [blocks, *(size(result, axis) for axis in range(result.shape.rank))])


def over_blocks(
    step: Step, total: Size, max_rows: Size, target: Target, differentiable: bool = False
) -> tuple[Tensors, Tensors]:
    """Runs `step` on equal blocks of `total` rows. Returns the joined results, and the totals.

    The first block is given no totals. XLA can take a gradient through it only if `differentiable`.
    """
    blocks = maximum(ceil_div(total, max_rows), 1)
    rows = ceil_div(total, blocks)
    # The first block is often the only one. It stays out of the loop, where XLA can fuse it with
    # its neighbours and other runtimes can prepare a matmul's constant operand.
    results, totals = step(Block(0, rows, total), [])
    if isinstance(blocks, int) and blocks == 1:
        return results, totals

    def next_block(state: _State, index: tf.Tensor) -> tuple[_State, tf.Tensor]:
        stacks, totals = state
        results, totals = step(Block(index * rows, rows, total), totals)
        stacks = [
            tf.tensor_scatter_nd_update(stack, index[None, None], result[None])
            for stack, result in zip(stacks, results, strict=True)
        ]
        return tf.nest.map_structure(_shaped_like, (stacks, list(totals)), state), index + 1

    state: _State = [_start_of_a_stack(result, blocks) for result in results], list(totals)

    def loop() -> _State:
        # With a condition that never changes, XLA knows the number of turns and need not wait for
        # the device. It drops a loop whose maximum is 0, but cannot differentiate one.
        turns = maximum(blocks - 1, int(differentiable))
        last: _State = tf.while_loop(
            lambda *_: needed if differentiable else True,
            next_block,
            (state, tf.constant(1)),
            parallel_iterations=1,
            maximum_iterations=turns,
        )[0]
        return last

    needed = blocks > 1
    unguarded = isinstance(blocks, int) or target.under_xla
    stacks, totals = loop() if unguarded else _only_if(needed, loop, state, target)

    def joined(stack: tf.Tensor) -> tf.Tensor:
        row_shape = [size(stack, axis) for axis in range(2, stack.shape.rank)]
        return tf.reshape(stack, [blocks * rows, *row_shape])[:total]

    return [joined(stack) for stack in stacks], totals
