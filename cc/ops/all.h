// The list of signatures, for whatever registers something for each op.
#ifndef NORMOPS_OPS_ALL_H_
#define NORMOPS_OPS_ALL_H_

#include "cc/ops/distance.h"
#include "cc/ops/normalize.h"

#define NORMOPS_FOR_EACH_SIGNATURE(MACRO) \
  MACRO(L2Normalize)                      \
  MACRO(L2NormalizeGrad)                  \
  MACRO(CrossChannelNorm)                 \
  MACRO(CrossChannelNormGrad)             \
  MACRO(SquaredL2Distance)                \
  MACRO(SquaredL2DistanceGrad)

#endif  // NORMOPS_OPS_ALL_H_
