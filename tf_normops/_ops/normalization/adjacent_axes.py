"""The kernels normalise over adjacent axes. Others are moved together first."""

from collections.abc import Callable

import tensorflow as tf

from tf_normops._types import Tensors


def over_adjacent_axes(
    function: str,
    normalize: Callable[[tf.Tensor, int, str | None], Tensors],
    x: tf.Tensor,
    axes: list[int],
    name: str | None,
) -> Tensors:
    """The results of `normalize(x, the first of the axes, name)`, which have the rank of x."""
    if _are_adjacent(axes):
        return normalize(x, axes[0] if axes else 0, name)
    with tf.name_scope(name or function):
        order = _order_with_axes_last(function, x, axes)
        moved = normalize(tf.transpose(x, order), -len(axes), None)
        back = tf.math.invert_permutation(order)
        outputs = [tf.transpose(output, back) for output in moved]
        outputs[0].set_shape(x.shape)
        return outputs


def _are_adjacent(axes: list[int]) -> bool:
    """Whether ascending axes follow one another, whatever the rank."""
    if len(axes) < 2:
        return True
    have_both_signs = axes[0] < 0 <= axes[-1]
    return axes[-1] - axes[0] == len(axes) - 1 and not have_both_signs


def _order_with_axes_last(function: str, x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    if x.shape.rank is not None:
        return tf.constant([i for i in range(x.shape.rank) if i not in axes] + axes)
    rank = tf.rank(x)
    last = tf.sort(tf.stack([axis + rank if axis < 0 else axis for axis in axes]))
    first = tf.raw_ops.ListDiff(x=tf.range(rank), y=last).out
    valid = tf.debugging.Assert(
        tf.size(first) + len(axes) == rank,
        [f"{function}: axis is {axes}, but must name distinct axes of x with shape", tf.shape(x)],
        summarize=-1,
    )
    with tf.control_dependencies([valid]):
        return tf.concat([first, last], 0)
