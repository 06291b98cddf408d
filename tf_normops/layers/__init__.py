"""Keras 3 layers. Importing tf_normops registers them, so saved models need no custom_objects."""

from tf_normops.layers._distance import SquaredL2Distance
from tf_normops.layers._normalization import CrossChannelNormalization, L2Normalization

__all__ = ["CrossChannelNormalization", "L2Normalization", "SquaredL2Distance"]
