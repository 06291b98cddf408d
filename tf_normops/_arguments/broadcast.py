"""Broadcasting of all axes but those that an op works along."""

from collections.abc import Sequence

import tensorflow as tf

from tf_normops._tensors import size


def broadcast_except(
    x: tf.Tensor, y: tf.Tensor, kept: Sequence[int | tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Broadcasts x and y against each other, but leaves each its own size along the kept axes."""
    if x.shape.rank is not None and y.shape.rank is not None and all(type(a) is int for a in kept):
        return _broadcast_known_ranks(x, y, kept)
    rank = tf.maximum(tf.rank(x), tf.rank(y))
    keeps = tf.reduce_any(tf.range(rank)[:, None] == tf.stack(kept) % tf.maximum(rank, 1), 1)

    def full_shape(side: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.ones([rank - tf.rank(side)], tf.int64), tf.shape(side, tf.int64)], 0)

    x_shape = full_shape(x)
    y_shape = full_shape(y)
    both = tf.where(x_shape == 1, y_shape, x_shape)
    x = tf.broadcast_to(x, tf.where(keeps, x_shape, both))
    y = tf.broadcast_to(y, tf.where(keeps, y_shape, both))
    return x, y


def _with_leading_axes(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    if tensor.shape.rank == rank:
        return tensor
    return tensor[(None,) * (rank - tensor.shape.rank)]


def _broadcast_known_ranks(
    x: tf.Tensor, y: tf.Tensor, kept: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The same, in a way that keeps static shapes and leaves alone a side that cannot grow."""
    rank = max(x.shape.rank, y.shape.rank)
    x = _with_leading_axes(x, rank)
    y = _with_leading_axes(y, rank)
    kept = [axis % rank for axis in kept]

    def grown(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        axes = [
            a
            for a in range(rank)
            if a not in kept and own.shape[a] in (1, None) and other.shape[a] != 1
        ]
        if not axes:
            return own
        sizes = [size(own, axis) for axis in range(rank)]
        for axis in axes:
            theirs = size(other, axis)
            certain = own.shape[axis] == 1 or other.shape[axis] is not None
            if certain:
                sizes[axis] = theirs
            else:
                sizes[axis] = tf.where(sizes[axis] == 1, theirs, sizes[axis])
        return tf.broadcast_to(own, sizes)

    return grown(x, y), grown(y, x)
