"""The table of ops. A line here puts an op through tests/every_op, and into stored models."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import pytest
import tensorflow as tf
from harness import tensor
from reference import normal

import tf_normops
from tf_normops import layers, losses
from tf_normops._ops.arguments import COMPUTE_DTYPES
from tf_normops._ops.nearest_neighbors import ENCODE_KEYS, Keys, search
from tf_normops._ops.pairwise_distance import point_matrices


class Op(NamedTuple):
    function: Callable  # returns one tensor
    shapes: list[tuple[int, ...]]
    # The first of its results (0 for the value, 1 for the gradients) in which stock ops round.
    stock_ops_from: int = 2

    def inputs(self, dtype="float64", batch=(), seed=0):
        return [
            tensor(normal((*batch, *shape), dtype, seed + i), dtype)
            for i, shape in enumerate(self.shapes)
        ]


def _joined(outputs):
    return tf.concat([tf.reshape(tf.cast(item, outputs[0].dtype), [-1]) for item in outputs], 0)


def _search_with_codes(queries, keys):
    """What layers.NearestNeighbors does, as a function of its keys."""
    queries, keys = point_matrices("nearest_neighbors", ("queries", "keys"), queries, keys)
    centre = tf.zeros([2], COMPUTE_DTYPES[keys.dtype])
    (codes,) = ENCODE_KEYS(keys, centre, metric="euclidean")
    prepared = Keys(keys, tf.constant(4, tf.int64), tf.range(10, 15, dtype=tf.int64), codes, centre)
    return search(queries, prepared, 2, "euclidean", tf.constant([[10], [-1]], tf.int64))[0]


LABELS = [0, 1, 0, 2, 1, 0]

OPS = {
    "l2_normalize": Op(tf_normops.l2_normalize, [(3, 4)]),
    "l2_normalize of all": Op(lambda x: tf_normops.l2_normalize(x, None, 0.0), [(3, 2)]),
    "l2_normalize with norm": Op(
        lambda x: _joined(
            tf_normops.l2_normalize(x, [0, 2], 2.0, epsilon_mode="max_norm", return_norm=True)
        ),
        [(2, 3, 2)],
    ),
    "cross_channel_norm": Op(
        lambda x, s: tf_normops.cross_channel_norm(x, s, 1), [(2, 3, 2), (3,)]
    ),
    "cross_channel_norm shared": Op(tf_normops.cross_channel_norm, [(2, 3), ()]),
    "squared_l2_distance": Op(tf_normops.squared_l2_distance, [(3, 4), (3, 2, 2)]),
    "squared_l2_distance broadcast": Op(
        lambda x, y: _joined(tf_normops.squared_l2_distance(x, y, return_difference=True)),
        [(1, 4), (3, 4)],
    ),
    "l2_distance": Op(tf_normops.l2_distance, [(3, 4), (1, 4)]),
    "cosine_similarity": Op(
        lambda x, y: tf_normops.cosine_similarity(x, y, 1), [(2, 3, 2), (3, 1)], 1
    ),
    "pairwise_distance": Op(tf_normops.pairwise_distance, [(2, 2, 3), (3, 3)], 1),
    "pairwise_distance cosine": Op(
        lambda x: tf_normops.pairwise_distance(x, metric="cosine"), [(3, 10)]
    ),
    "nearest_neighbors": Op(
        lambda x, y: tf_normops.nearest_neighbors(x, y, 2)[0], [(2, 2), (5, 2)], 1
    ),
    "nearest_neighbors of themselves": Op(
        lambda x: tf_normops.nearest_neighbors(x, None, 2, "sqeuclidean")[0], [(4, 3)]
    ),
    "nearest_neighbors by product": Op(
        lambda x, y: tf_normops.nearest_neighbors(x, y, 2, "dot", exclude=[[0], [3]])[0],
        [(2, 2), (5, 2)],
        1,
    ),
    "nearest_neighbors of an index": Op(_search_with_codes, [(2, 2), (5, 2)], 1),
    "pairwise_logsumexp": Op(
        lambda x, y, bias: tf_normops.pairwise_logsumexp(
            x, y, 2.0, bias=bias, x_ids=[0, 1], y_ids=[1, 2, 3]
        ),
        [(2, 2), (3, 2), (3,)],
    ),
    "symmetric InfoNCE": Op(
        lambda x, y: losses.info_nce_loss(x, y, 0.5, symmetric=True), [(3, 2), (3, 2)], 0
    ),
    "semi-hard loss": Op(
        lambda x, margin: losses.triplet_semihard_loss(LABELS, x, margin + 1), [(6, 2), ()], 0
    ),
    "soft hard loss": Op(
        lambda x: losses.triplet_hard_loss(LABELS, x, soft=True, distance_metric="angular"),
        [(6, 3)],
    ),
    "lifted loss": Op(
        lambda x, weights: losses.lifted_struct_loss(LABELS, x, sample_weight=weights),
        [(6, 2), (6,)],
    ),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def model_of_every_layer():
    """Takes (batch, 4, 3) and gives (batch, 1)."""
    x = keras.Input((4, 3))
    left = layers.CrossChannelNormalization(scale_initializer=2.0)(keras.layers.Dense(5)(x))
    right = layers.CrossChannelNormalization(1, channel_shared=True)(keras.layers.Dense(5)(x))
    pair = [layers.L2Normalization()(left), layers.L2Normalization([1, 2], 0.5, "max_norm")(right)]
    cosines = keras.layers.Dense(1)(layers.CosineSimilarity()([left, right]))
    return keras.Model(x, layers.SquaredL2Distance()(pair) + layers.L2Distance()(pair) + cosines)


def custom_ops(concrete):
    """The types of our ops in a traced function, nested functions included."""
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {node.op for node in nodes if node.op.startswith("Normops>")}
