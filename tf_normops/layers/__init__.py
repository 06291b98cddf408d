"""Keras 3 layers. Importing tf_normops registers them, so saved models need no custom_objects."""

from tf_normops.layers._distance import CosineSimilarity, L2Distance, SquaredL2Distance
from tf_normops.layers._normalization import CrossChannelNormalization, L2Normalization

__all__ = [
    "CosineSimilarity",
    "CrossChannelNormalization",
    "L2Distance",
    "L2Normalization",
    "SquaredL2Distance",
]
