"""Pairwise distances and the semi-hard loss as they are written in stock TensorFlow."""

import tensorflow as tf


def expansion(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    squares = tf.reduce_sum(x * x, 1)[:, None] + tf.reduce_sum(y * y, 1)
    return tf.maximum(squares - 2 * tf.matmul(x, y, transpose_b=True), 0)


def cubic_semihard(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The semi-hard loss over all triples (anchor, positive, negative)."""
    same = labels[:, None] == labels
    positive = same & ~tf.eye(len(labels), dtype=tf.bool)
    distances = tf.sqrt(expansion(x, x) + tf.eye(len(labels)))
    beyond = ~same[:, None, :] & (distances[:, None, :] > distances[:, :, None])
    nearest_beyond = tf.reduce_min(tf.where(beyond, distances[:, None, :], 1e30), 2)
    farthest = tf.reduce_max(tf.where(same, 0.0, distances), 1, keepdims=True)
    losses = tf.nn.relu(
        1 + distances - tf.where(tf.reduce_any(beyond, 2), nearest_beyond, farthest)
    )
    return tf.reduce_sum(tf.where(positive, losses, 0)) / tf.reduce_sum(tf.cast(positive, x.dtype))
