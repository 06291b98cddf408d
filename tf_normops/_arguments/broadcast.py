"""Broadcasting of all axes but those that an op works along."""

from typing import Any

import tensorflow as tf

from tf_normops._tensors import size


def broadcast_except(x: tf.Tensor, y: tf.Tensor, kept: list[Any]) -> tuple[tf.Tensor, tf.Tensor]:
    """Broadcasts x and y against each other, but leaves each its own size along the kept axes."""
    if x.shape.rank is not None and y.shape.rank is not None and all(type(a) is int for a in kept):
        return _broadcast_known_ranks(x, y, kept)
    rank = tf.maximum(tf.rank(x), tf.rank(y))
    keeps = tf.reduce_any(tf.range(rank)[:, None] == tf.stack(kept) % tf.maximum(rank, 1), 1)
    own = [
        tf.concat([tf.ones([rank - tf.rank(t)], tf.int64), tf.shape(t, tf.int64)], 0)
        for t in (x, y)
    ]
    both = tf.where(own[0] == 1, own[1], own[0])
    return tf.broadcast_to(x, tf.where(keeps, own[0], both)), tf.broadcast_to(
        y, tf.where(keeps, own[1], both)
    )


def _broadcast_known_ranks(
    x: tf.Tensor, y: tf.Tensor, kept: list[int]
) -> tuple[tf.Tensor, tf.Tensor]:
    """The same, in a way that keeps static shapes and leaves alone a side that cannot grow."""
    rank = max(x.shape.rank, y.shape.rank)
    x, y = (t[(None,) * (rank - t.shape.rank)] if t.shape.rank < rank else t for t in (x, y))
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
            sizes[axis] = theirs if certain else tf.where(sizes[axis] == 1, theirs, sizes[axis])
        return tf.broadcast_to(own, sizes)

    return grown(x, y), grown(y, x)
