"""The table of ops. A line here puts an op through tests/every_op, and into stored models."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import keras
import pytest
import tensorflow as tf
from harness import tensor
from reference import normal

import tf_normops
from tf_normops import layers, losses
from tf_normops._arguments import Exclusions, float_tensor, point_matrices
from tf_normops._ops.neighbors.columns import Columns
from tf_normops._ops.neighbors.search import ENCODE_KEYS, search
from tf_normops._tensors import COMPUTE_DTYPES


class Op(NamedTuple):
    call: Callable  # from the float inputs, and the extras as keywords, to one tensor
    shapes: list[tuple[int, ...]]
    # The first of its results (0 for the value, 1 for the gradients) in which stock ops round.
    stock_ops_from: int = 2
    extras: Mapping[str, list] = MappingProxyType({})  # inputs without a gradient, such as labels
    batched: tuple[int | str, ...] = (0,)  # the inputs whose first axis is the batch
    ulps: int = 2  # by which XLA may round those stock ops differently; more for a long chain
    # Whether a GPU takes another form of it. The others trace to the same kernels on both devices.
    rerouted: bool = False
    coarse_under_tf32: bool = False  # as docs/numerics.md allows of some
    # Whether it only gives other options to an op that the table has already. The sweeps that take
    # seconds for each case then leave it to `make stress`.
    is_variant: bool = False
    # Some sweeps are so long that a few ops stand for all. These are the ones that take this op.
    sampled_by: tuple[str, ...] = ()

    @property
    def function(self):
        return lambda *inputs: self.call(*inputs, **self.extras)

    def inputs(self, dtype="float64", batch=(), seed=0):
        return [
            tensor(normal((*batch, *shape), dtype, seed + i), dtype)
            for i, shape in enumerate(self.shapes)
        ]


def _joined(outputs):
    return tf.concat([tf.reshape(tf.cast(item, outputs[0].dtype), [-1]) for item in outputs], 0)


def _search_with_codes(queries, keys, exclude, ids):
    queries, keys = point_matrices("nearest_neighbors", ("queries", "keys"), queries, keys)
    centre = tf.zeros([2], COMPUTE_DTYPES[keys.dtype])
    (codes,) = ENCODE_KEYS(keys, centre, metric="euclidean")
    exclude, ids = (tf.cast(item, tf.int64) for item in (exclude, ids))
    prepared = Columns(keys, ids, codes=codes, centre=centre, used=tf.constant(4, tf.int64))
    return search(queries, prepared, 2, "euclidean", Exclusions(exclude))[0]


def _hard_negatives(stacked, ids):
    stacked = float_tensor("InfoNCELoss", "y_pred", stacked)
    return losses.InfoNCELoss(0.5, dtype=COMPUTE_DTYPES[stacked.dtype].name)(ids, stacked)


def _above_one(value):
    return value * value + 1


def _loss_of_labels(loss, *shapes, stock_ops_from=0, batched=(), length=2, **fields):
    """`loss` takes the labels, embeddings of shape (6, length), and inputs of these shapes."""
    return Op(
        lambda *inputs, labels: loss(labels, *inputs),
        [(6, length), *shapes],
        stock_ops_from,
        {"labels": [0, 1, 0, 2, 1, 0]},
        (0, "labels", *batched),
        rerouted=True,
        **fields,
    )


OPS = {
    "l2_normalize": Op(tf_normops.l2_normalize, [(3, 4)], sampled_by=("third order",)),
    "l2_normalize of all": Op(
        lambda x: tf_normops.l2_normalize(x, None, 0.0), [(3, 2)], is_variant=True
    ),
    "l2_normalize with norm": Op(
        lambda x: _joined(
            tf_normops.l2_normalize(x, [0, 2], 2.0, epsilon_mode="max_norm", return_norm=True)
        ),
        [(2, 3, 2)],
    ),
    "cross_channel_norm": Op(
        lambda x, s: tf_normops.cross_channel_norm(x, s, 1), [(2, 3, 2), (3,)]
    ),
    "cross_channel_norm shared": Op(tf_normops.cross_channel_norm, [(2, 3), ()], is_variant=True),
    "layer_norm": Op(
        tf_normops.layer_norm, [(3, 4), (4,), (4,)], rerouted=True, sampled_by=("third order",)
    ),
    "rms_norm": Op(
        lambda x, s: tf_normops.rms_norm(x, s, [1, 2]), [(3, 2, 2), (2, 2)], rerouted=True
    ),
    "group_norm": Op(
        lambda x, *weights: tf_normops.group_norm(x, 2, *weights),
        [(3, 2, 4), (4,), (4,)],
        rerouted=True,
        sampled_by=("third order", "crossing XLA"),
    ),
    "group_norm with an activation": Op(
        lambda x, *weights: tf_normops.group_norm(x, 2, *weights, 1, activation="hard_silu"),
        [(3, 4, 2), (4,), (4,)],
        rerouted=True,
        is_variant=True,
    ),
    "batch_norm": Op(
        lambda *inputs: tf_normops.batch_norm(*inputs, activation="silu"),
        [(3, 2, 3), (3,), (3,)],
        rerouted=True,
        sampled_by=("crossing XLA",),
    ),
    "batch_norm by given moments": Op(
        lambda x, scale, offset, mean, spread: tf_normops.batch_norm(
            x, scale, offset, 1, moments=(mean, _above_one(spread)), activation="relu"
        ),
        [(3, 2, 2), *[(2,)] * 4],
        1,
        rerouted=True,
    ),
    "squared_l2_distance": Op(tf_normops.squared_l2_distance, [(3, 4), (3, 2, 2)], batched=(0, 1)),
    "squared_l2_distance broadcast": Op(
        lambda x, y: tf.concat(tf_normops.squared_l2_distance(x, y, return_difference=True), 1),
        [(1, 4), (3, 4)],
        batched=(1,),
    ),
    "l2_distance": Op(tf_normops.l2_distance, [(3, 4), (1, 4)]),
    "cosine_similarity": Op(
        lambda x, y: tf_normops.cosine_similarity(x, y, 1), [(2, 3, 2), (3, 1)], 1
    ),
    "pairwise_distance": Op(
        tf_normops.pairwise_distance, [(2, 2, 3), (3, 3)], 1, sampled_by=("third order",)
    ),
    "pairwise_distance cosine": Op(
        lambda x: tf_normops.pairwise_distance(x, metric="cosine"), [(3, 10)]
    ),
    "nearest_neighbors": Op(
        lambda x, y: tf_normops.nearest_neighbors(x, y, 2)[0],
        [(2, 2), (5, 2)],
        1,
        rerouted=True,
        sampled_by=("empty batch",),
    ),
    "nearest_neighbors of themselves": Op(
        lambda x: tf_normops.nearest_neighbors(x, None, 2, "sqeuclidean")[0],
        [(4, 3)],
        rerouted=True,
        is_variant=True,
    ),
    "nearest_neighbors of themselves by product": Op(
        lambda x: tf_normops.nearest_neighbors(x, None, 2, "dot")[0],
        [(4, 2)],
        1,
        rerouted=True,
        is_variant=True,
    ),
    "nearest_neighbors by product": Op(
        lambda x, y, exclude: tf_normops.nearest_neighbors(x, y, 2, "dot", exclude=exclude)[0],
        [(2, 2), (5, 2)],
        1,
        {"exclude": [[0], [3]]},
        (0, "exclude"),
        rerouted=True,
        is_variant=True,
        sampled_by=("crossing XLA",),
    ),
    "nearest_neighbors of an index": Op(
        _search_with_codes,
        [(2, 2), (5, 2)],
        1,
        {"exclude": [[10], [-1]], "ids": [10, 11, 12, 13, 14]},
        (0, "exclude"),
        rerouted=True,
    ),
    "pairwise_logsumexp": Op(
        lambda x, y, bias, **ids: tf_normops.pairwise_logsumexp(x, y, 2.0, bias=bias, **ids),
        [(2, 2), (3, 2), (3,)],
        extras={"x_ids": [0, 1], "y_ids": [1, 2, 3]},
        batched=(0, "x_ids"),
        rerouted=True,
        coarse_under_tf32=True,
        sampled_by=("third order",),
    ),
    "InfoNCE": Op(
        lambda x, y, t, **extras: losses.info_nce_loss(x, y, _above_one(t), **extras),
        [(4, 2), (4, 2), ()],
        0,
        {
            "candidate_ids": [5.0, 6.0, 5.0, 7.0],
            "sampling_probability": [0.5, 0.25, 0.5, 0.125],
            "sample_weight": [1.0, 2.0, 3.0, 0.0],
        },
        (0, 1, "candidate_ids", "sampling_probability", "sample_weight"),
        ulps=16,
        rerouted=True,
        coarse_under_tf32=True,
    ),
    "symmetric InfoNCE": Op(
        lambda x, y: losses.info_nce_loss(x, y, 0.5, symmetric=True),
        [(3, 2), (3, 2)],
        0,
        batched=(0, 1),
        rerouted=True,
        coarse_under_tf32=True,
        sampled_by=("crossing XLA",),
    ),
    "hard negatives of InfoNCE": Op(
        _hard_negatives,
        [(3, 3, 2)],
        0,
        {"ids": [[1, 2], [2, -1], [3, 4]]},
        (0, "ids"),
        ulps=16,
        rerouted=True,
        coarse_under_tf32=True,
        is_variant=True,
    ),
    "SupCon": _loss_of_labels(
        lambda y, x, t: losses.supcon_loss(y, x, _above_one(t)),
        (),
        ulps=16,
        coarse_under_tf32=True,
        sampled_by=("empty batch",),
    ),
    "ArcFace": _loss_of_labels(
        lambda y, x, c, margin: losses.arcface_loss(y, x, c, 2.0, margin / 4 + 0.5),
        (3, 2),
        (),
        ulps=16,
        coarse_under_tf32=True,
        is_variant=True,
    ),
    "CosFace": _loss_of_labels(
        lambda y, x, c, scale: losses.cosface_loss(y, x, c, _above_one(scale)),
        (3, 2),
        (),
        ulps=16,
        coarse_under_tf32=True,
    ),
    "semi-hard loss": _loss_of_labels(
        lambda y, x, margin: losses.triplet_semihard_loss(y, x, margin + 1),
        (),
        sampled_by=("crossing XLA", "empty batch"),
    ),
    "soft hard loss": _loss_of_labels(
        lambda y, x: losses.triplet_hard_loss(y, x, soft=True, distance_metric="angular"),
        stock_ops_from=2,
        length=3,
        sampled_by=("empty batch",),
    ),
    "lifted loss": _loss_of_labels(
        lambda y, x, weights: losses.lifted_struct_loss(y, x, sample_weight=weights),
        (6,),
        stock_ops_from=2,
        batched=(1,),
        coarse_under_tf32=True,
    ),
    "contrastive loss": Op(
        lambda x, y, similar: losses.contrastive_loss(similar, tf_normops.l2_distance(x, y), 3.0),
        [(3, 2), (3, 2)],
        0,
        {"similar": [1, 0, 0]},
        (0, 1, "similar"),
    ),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def long_sweep(ops, is_quick=lambda op: not op.is_variant):
    """Parametrises a test by `op`. Those that are not quick are left to `make stress`."""
    cases = [
        pytest.param(op, id=name, marks=[] if is_quick(op) else [pytest.mark.slow])
        for name, op in ops.items()
    ]
    return pytest.mark.parametrize("op", cases)


def sample(sweep):
    """Parametrises a test by the ops that stand for all in this sweep."""
    chosen = {name: op for name, op in OPS.items() if sweep in op.sampled_by}
    assert chosen
    return pytest.mark.parametrize("op", chosen.values(), ids=chosen)


REROUTED = {name: op for name, op in OPS.items() if op.rerouted}


def _distinct_forms():
    """A rerouted op's stock form is mostly its GPU route again, so `make stress` takes that."""
    for name, op in OPS.items():
        yield pytest.param(op, "kernel", marks=pytest.mark.kernels, id=f"kernel-{name}")
        marks = [pytest.mark.slow] if op.rerouted else []
        yield pytest.param(op, "stock", marks=marks, id=f"stock-{name}")
        if op.rerouted:
            marks = [pytest.mark.slow] if op.is_variant else []
            yield pytest.param(op, "GPU route", marks=marks, id=f"GPU route-{name}")


every_op_and_form = pytest.mark.parametrize(
    ("op", "form"), list(_distinct_forms()), indirect=["form"]
)


def model_of_every_layer():
    """Takes (batch, 4, 3) and gives (batch, 1)."""
    x = keras.Input((4, 3))
    left = layers.CrossChannelNormalization(scale_initializer=2.0)(keras.layers.Dense(5)(x))
    right = layers.CrossChannelNormalization(1, channel_shared=True)(keras.layers.Dense(5)(x))
    left = layers.GroupNormalization(1)(layers.LayerNormalization()(left))
    right = layers.RMSNormalization(1)(right)
    pair = [layers.L2Normalization()(left), layers.L2Normalization([1, 2], 0.5, "max_norm")(right)]
    cosines = keras.layers.Dense(1)(layers.CosineSimilarity()([left, right]))
    return keras.Model(x, layers.SquaredL2Distance()(pair) + layers.L2Distance()(pair) + cosines)


def custom_ops(concrete):
    """The types of our ops in a traced function, nested functions included."""
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {node.op for node in nodes if node.op.startswith("Normops>")}
