"""Fused L2 normalisation and L2 distances for TensorFlow."""

# Importing these registers gradients, batching rules and Keras objects.
from tf_normops import _gradients, _pairwise_gradients, _private_api, layers, losses  # noqa: F401
from tf_normops._distance import l2_distance, squared_l2_distance
from tf_normops._library import build_info
from tf_normops._normalize import cross_channel_norm, l2_normalize
from tf_normops._pairwise import nearest_neighbors, pairwise_distance
from tf_normops._portable import portable
from tf_normops._similarity import cosine_similarity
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
