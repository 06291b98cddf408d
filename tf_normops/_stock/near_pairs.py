"""Takes by differences the pairs that a mask picks, in stock ops and bounded memory.

Each round takes some of the rows that have such pairs left, and the next few pairs of each. So the
time follows the number of pairs, while every shape is one that XLA can work out.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_normops._runtime.targets import Target
from tf_normops._stock.blocks import loop_if_needed
from tf_normops._tensors import maximum, minimum, size, with_shape
from tf_normops._types import Tensors

# Entries of the mask that a round looks through. It takes about as many differences.
_ROUND = 2**18


class _Round(NamedTuple):
    """R rows by K pairs. Where a row has fewer left, other pairs fill its places."""

    rows: tf.Tensor  # of x
    columns: tf.Tensor
    others: tf.Tensor  # the rows of y
    picked: tf.Tensor  # 1 for a pair of the mask, and 0 for filling
    differences: tf.Tensor

    def entries(self) -> tf.Tensor:
        return tf.stack([self.rows[:, None] + tf.zeros_like(self.columns), self.columns], -1)


def _matrix(stack: tf.Tensor) -> tf.Tensor:
    if stack.shape.rank == 2:
        return stack
    return tf.reshape(stack, [size(stack) * size(stack, 1), size(stack, 2)])


def _shaped_like(tensor: tf.Tensor, model: tf.Tensor) -> tf.Tensor:
    if model.shape.rank != tensor.shape.rank:
        tensor = tf.reshape(tensor, tf.shape(model))
    return with_shape(tensor, model.shape)


def _in_rounds(
    x: tf.Tensor,
    y: tf.Tensor,
    mask: tf.Tensor,
    update: Callable[[_Round, Tensors], Tensors],
    start: Tensors,
    target: Target,
) -> Tensors:
    set_rows = maximum(size(x, -2), 1)
    width = size(mask, -1)
    x, y, mask = map(_matrix, (x, y, mask))
    pairs = minimum(width // maximum(size(x, 1), 1) + 1, width)
    height = minimum(_ROUND // maximum(pairs * size(x, 1), maximum(width, 1)) + 1, size(x))
    # XLA compiles even a round that never runs, and refuses to put rows into an empty tensor.
    height *= minimum(minimum(size(x, 1), width), 1)

    # A row's cursor is the first column that it has not been through.
    def one_round(totals: Tensors, cursors: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        rows = tf.math.top_k(tf.cast(cursors < width, tf.float32), height).indices
        left = tf.gather(mask, rows) & (tf.range(width) >= tf.gather(cursors, rows)[:, None])
        picked, columns = tf.math.top_k(tf.cast(left, tf.float32), pairs)  # the first of a tie
        others = columns + (rows // set_rows * width)[:, None]
        differences = tf.gather(x, rows)[:, None] - tf.gather(y, others)
        after = update(_Round(rows, columns, others, picked, differences), totals)
        moved = tf.where(tf.reduce_min(picked, 1) > 0, tf.reduce_max(columns, 1) + 1, width)
        return (
            [with_shape(new, old.shape) for new, old in zip(after, totals, strict=True)],
            with_shape(tf.tensor_scatter_nd_update(cursors, rows[:, None], moved), cursors.shape),
        )

    def any_left(_: Tensors, cursors: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(cursors < width, tf.int32)) > 0

    cursors = tf.where(tf.reduce_any(mask, 1) & (height > 0), 0, width)
    matrices: Tensors = [_matrix(stack) for stack in start]
    ends = loop_if_needed(any_left, one_round, (matrices, cursors), target)
    return [_shaped_like(*pair) for pair in zip(ends, start, strict=True)]


@functools.cache
def traced(function: Callable[..., Any], specs: tuple[tf.TensorSpec, ...], target: Target) -> Any:
    return tf.function(lambda *inputs: function(*inputs, target=target), specs, autograph=False)


def _as_a_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """An eager loop would copy its totals in every round."""

    @functools.wraps(function)
    def run(*inputs: tf.Tensor, target: Target) -> Any:
        if not tf.executing_eagerly():
            return function(*inputs, target=target)
        specs = tuple(tf.TensorSpec([None] * tensor.ndim, tensor.dtype) for tensor in inputs)
        return traced(function, specs, target)(*inputs)

    return run


@_as_a_graph
def with_exact_squares(
    x: tf.Tensor, y: tf.Tensor, squares: tf.Tensor, mask: tf.Tensor, *, target: Target
) -> tf.Tensor:
    """The squared distances, with those of the mask made exact."""

    def update(pairs: _Round, totals: Tensors) -> Tensors:
        exact = tf.reduce_sum(pairs.differences * pairs.differences, -1)
        return [tf.tensor_scatter_nd_update(totals[0], pairs.entries(), exact)]

    return _in_rounds(x, y, mask, update, [squares], target)[0]


@_as_a_graph
def near_pulls(
    x: tf.Tensor,
    y: tf.Tensor,
    weights: tf.Tensor,
    mask: tf.Tensor,
    dx: tf.Tensor,
    dy: tf.Tensor,
    *,
    target: Target,
) -> Tensors:
    """Adds to dx and dy the pulls that the pairs of the mask give them."""

    def update(pairs: _Round, totals: Tensors) -> Tensors:
        found = tf.gather_nd(_matrix(weights), pairs.entries())
        pulls = tf.where(pairs.picked > 0, found, 0)[..., None] * pairs.differences
        return [
            tf.tensor_scatter_nd_add(totals[0], pairs.rows[:, None], tf.reduce_sum(pulls, 1)),
            tf.tensor_scatter_nd_add(totals[1], pairs.others[..., None], -pulls),
        ]

    return _in_rounds(x, y, mask, update, [dx, dy], target)
