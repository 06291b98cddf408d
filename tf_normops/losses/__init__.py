"""Metric-learning losses. Importing tf_normops registers them with Keras."""

from tf_normops.losses._addons import register_as_addons
from tf_normops.losses._base import register
from tf_normops.losses._center_classes import ArcFaceLoss, CosFaceLoss
from tf_normops.losses._center_losses import arcface_loss, cosface_loss
from tf_normops.losses._classes import (
    ContrastiveLoss,
    InfoNCELoss,
    LiftedStructLoss,
    SupConLoss,
    TripletHardLoss,
    TripletSemiHardLoss,
)
from tf_normops.losses._info_nce import info_nce_loss
from tf_normops.losses._margin_losses import (
    contrastive_loss,
    lifted_struct_loss,
    triplet_hard_loss,
    triplet_semihard_loss,
)
from tf_normops.losses._supcon import supcon_loss

register(supcon_loss)
for _class in (ContrastiveLoss, LiftedStructLoss, TripletHardLoss, TripletSemiHardLoss):
    register(_class._function)
    register_as_addons(_class)

__all__ = [
    "ArcFaceLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "InfoNCELoss",
    "LiftedStructLoss",
    "SupConLoss",
    "TripletHardLoss",
    "TripletSemiHardLoss",
    "arcface_loss",
    "contrastive_loss",
    "cosface_loss",
    "info_nce_loss",
    "lifted_struct_loss",
    "supcon_loss",
    "triplet_hard_loss",
    "triplet_semihard_loss",
]
