"""The records of ops that only the files of 0.2.0 hold, which cc/ops/retired.cc describes.

A loaded model needs them to be differentiated and batched.
"""

import dataclasses

from tf_normops._ops.loss.mining import MINING_LOSS
from tf_normops._ops.neighbors.search import SEARCH

dataclasses.replace(MINING_LOSS, name="MiningLoss", saves_gradients=False)
dataclasses.replace(SEARCH, name="Search", attrs=("exclude_self", "metric"))
