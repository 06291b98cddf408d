"""Metric-learning losses, with the arguments, defaults and values of TensorFlow Addons 0.23."""

from tf_normops.losses._classes import (
    ContrastiveLoss,
    LiftedStructLoss,
    TripletHardLoss,
    TripletSemiHardLoss,
)
from tf_normops.losses._functions import (
    contrastive_loss,
    lifted_struct_loss,
    triplet_hard_loss,
    triplet_semihard_loss,
)

__all__ = [
    "ContrastiveLoss",
    "LiftedStructLoss",
    "TripletHardLoss",
    "TripletSemiHardLoss",
    "contrastive_loss",
    "lifted_struct_loss",
    "triplet_hard_loss",
    "triplet_semihard_loss",
]
