"""Pairwise distances and the batch-hard loss as they are written in stock TensorFlow."""

import tensorflow as tf


def expansion(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    squares = tf.reduce_sum(x * x, 1)[:, None] + tf.reduce_sum(y * y, 1)
    return tf.maximum(squares - 2 * tf.matmul(x, y, transpose_b=True), 0)


def own_distances(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.maximum(expansion(x, x), 1e-12))


def batch_hard(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    labels = tf.reshape(labels, [-1])
    same, distances = labels[:, None] == labels, own_distances(x)
    farthest = tf.reduce_max(tf.where(same, distances, 0.0), 1)
    return tf.reduce_mean(
        tf.nn.relu(1 + farthest - tf.reduce_min(tf.where(same, 1e30, distances), 1))
    )
