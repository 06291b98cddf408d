"""Fused L2 normalisation and L2 distances for TensorFlow."""

from tf_normops import layers, losses
from tf_normops._ops.cosine_similarity import cosine_similarity
from tf_normops._ops.cross_channel_norm import cross_channel_norm
from tf_normops._ops.l2_normalize import l2_normalize
from tf_normops._ops.nearest_neighbors import nearest_neighbors
from tf_normops._ops.pairwise_distance import pairwise_distance
from tf_normops._ops.row_distance import l2_distance, squared_l2_distance
from tf_normops._runtime.library import build_info
from tf_normops._runtime.portable import portable
from tf_normops._version import __version__

__all__ = [
    "__version__",
    "build_info",
    "cosine_similarity",
    "cross_channel_norm",
    "l2_distance",
    "l2_normalize",
    "layers",
    "losses",
    "nearest_neighbors",
    "pairwise_distance",
    "portable",
    "squared_l2_distance",
]
