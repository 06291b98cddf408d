"""Keras 3 layers. Importing tf_normops registers them, so saved models need no custom_objects."""

from tf_normops._ops.distance.pairwise_distance import pairwise_distance
from tf_normops._ops.loss.pairwise_logsumexp import pairwise_logsumexp
from tf_normops._ops.neighbors.nearest_neighbors import nearest_neighbors
from tf_normops.layers._base import register
from tf_normops.layers._centers import ArcFace, ClassCenters, CosFace
from tf_normops.layers._distance import CosineSimilarity, L2Distance, SquaredL2Distance
from tf_normops.layers._index import NearestNeighbors
from tf_normops.layers._info_nce import InfoNCE
from tf_normops.layers._keras_normalization import (
    GroupNormalization,
    LayerNormalization,
    RMSNormalization,
)
from tf_normops.layers._normalization import CrossChannelNormalization, L2Normalization

# No layer takes the same inputs as these, so a Lambda around them must be able to load.
register(pairwise_distance)
register(pairwise_logsumexp)
register(nearest_neighbors)

__all__ = [
    "ArcFace",
    "ClassCenters",
    "CosFace",
    "CosineSimilarity",
    "CrossChannelNormalization",
    "GroupNormalization",
    "InfoNCE",
    "L2Distance",
    "L2Normalization",
    "LayerNormalization",
    "NearestNeighbors",
    "RMSNormalization",
    "SquaredL2Distance",
]
