"""Fused normalisation, distances, losses and exact search for TensorFlow."""

from tf_normops import callbacks, layers, losses
from tf_normops._arguments import ANY
from tf_normops._fusion.fuse import fuse
from tf_normops._ops import retired as _retired  # noqa: F401
from tf_normops._ops.distance.cosine_similarity import cosine_similarity
from tf_normops._ops.distance.pairwise_distance import pairwise_distance
from tf_normops._ops.distance.row_distance import l2_distance, squared_l2_distance
from tf_normops._ops.loss.pairwise_logsumexp import pairwise_logsumexp
from tf_normops._ops.neighbors.nearest_neighbors import nearest_neighbors
from tf_normops._ops.neighbors.neighbors_within import neighbors_within
from tf_normops._ops.normalization.batch_norm import batch_norm
from tf_normops._ops.normalization.cross_channel_norm import cross_channel_norm
from tf_normops._ops.normalization.group_norm import group_norm
from tf_normops._ops.normalization.l2_normalize import l2_normalize
from tf_normops._ops.normalization.layer_norm import layer_norm, rms_norm
from tf_normops._retrieval.batches import class_balanced_batches
from tf_normops._retrieval.scores import retrieval_scores
from tf_normops._runtime import trace_cache as _trace_cache  # noqa: F401
from tf_normops._runtime.library import build_info
from tf_normops._runtime.scopes import for_device, portable
from tf_normops._version import __version__

__all__ = [
    "ANY",
    "__version__",
    "batch_norm",
    "build_info",
    "callbacks",
    "class_balanced_batches",
    "cosine_similarity",
    "cross_channel_norm",
    "for_device",
    "fuse",
    "group_norm",
    "l2_distance",
    "l2_normalize",
    "layer_norm",
    "layers",
    "losses",
    "nearest_neighbors",
    "neighbors_within",
    "pairwise_distance",
    "pairwise_logsumexp",
    "portable",
    "retrieval_scores",
    "rms_norm",
    "squared_l2_distance",
]
