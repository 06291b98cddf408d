"""Fused L2 normalisation and L2 distances for TensorFlow."""

from tf_normops import _gradients, _private_api, layers  # noqa: F401 (importing them registers them)
from tf_normops._distance import squared_l2_distance
from tf_normops._library import build_info
from tf_normops._normalize import cross_channel_norm, l2_normalize
from tf_normops._portable import portable
from tf_normops._version import __version__

__all__ = [
    "__version__",
    "build_info",
    "cross_channel_norm",
    "l2_normalize",
    "layers",
    "portable",
    "squared_l2_distance",
]
