"""What a user would write in place of our losses and search, to time ours against."""

from collections.abc import Callable

import tensorflow as tf

from tf_normops._tensors import size


def logits(x: tf.Tensor, y: tf.Tensor, scale: float) -> tf.Tensor:
    scaled = tf.math.l2_normalize(x, 1) * scale
    unit = tf.math.l2_normalize(y, 1)
    return tf.cast(tf.matmul(scaled, unit, transpose_b=True), tf.float32)


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def info_nce(x: tf.Tensor, y: tf.Tensor, symmetric: bool = False) -> tf.Tensor:
    all_pairs = logits(x, y, 1 / 0.07)
    right = tf.range(size(x))
    rows = cross_entropy(right, all_pairs)
    if symmetric:
        return (rows + cross_entropy(right, tf.transpose(all_pairs))) / 2
    return rows


def supcon(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    own = tf.equal(tf.range(size(x))[:, None], tf.range(size(x)))
    positive = tf.cast((tf.equal(labels[:, None], labels)) & ~own, x.dtype)
    targets = positive / tf.reduce_sum(positive, 1, keepdims=True)
    return tf.nn.softmax_cross_entropy_with_logits(targets, tf.where(own, -1e9, logits(x, x, 10.0)))


def class_softmax(labels: tf.Tensor, x: tf.Tensor, centers: tf.Tensor) -> tf.Tensor:
    """ArcFace or CosFace without the margin, which costs a little more."""
    return cross_entropy(labels, logits(x, centers, 64.0))


def squared_distances(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    squares = tf.reduce_sum(x * x, 1)[:, None] + tf.reduce_sum(y * y, 1)
    return tf.maximum(squares - 2 * tf.matmul(x, y, transpose_b=True), 0)


def own_distances(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.maximum(squared_distances(x, x), 1e-12))


def batch_hard(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    same = tf.equal(labels[:, None], labels)
    distances = own_distances(x)
    farthest = tf.reduce_max(tf.where(same, distances, 0.0), 1)
    nearest = tf.reduce_min(tf.where(same, 1e30, distances), 1)
    return tf.reduce_mean(tf.nn.relu(1 + farthest - nearest))


def lifted(labels: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    same = tf.equal(labels[:, None], labels)
    distances = own_distances(x)
    positive = tf.cast(same, x.dtype) - tf.eye(size(x))
    exp_sums = tf.reduce_sum(tf.where(same, 0.0, tf.exp(1 - distances)), 1)
    excess = tf.nn.relu(tf.math.log(exp_sums[:, None] + exp_sums) + distances) * positive
    return tf.reduce_sum(excess**2) / (2 * tf.reduce_sum(positive))


def contrastive(similar: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    distances = tf.sqrt(tf.reduce_sum(tf.square(x - y), 1) + 1e-12)
    return tf.where(similar > 0, distances, tf.nn.relu(1 - distances)) ** 2


def top_products(queries: tf.Tensor, keys: tf.Tensor, k: int = 10) -> tuple[tf.Tensor, ...]:
    return tuple(tf.math.top_k(tf.matmul(queries, keys, transpose_b=True), k))


def with_gradients(loss: Callable[..., tf.Tensor]) -> Callable[..., list[tf.Tensor]]:
    """To be traced. It gives the mean loss's gradient for each float input, and then that mean."""

    def step(*inputs: tf.Tensor) -> list[tf.Tensor]:
        floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
        mean = tf.reduce_mean(loss(*inputs))
        return [*map(tf.convert_to_tensor, tf.gradients(mean, floats)), mean]

    return step
