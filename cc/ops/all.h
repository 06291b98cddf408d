// The list of signatures, for whatever registers something for each op.
#ifndef NORMOPS_OPS_ALL_H_
#define NORMOPS_OPS_ALL_H_

#include "cc/ops/distance.h"
#include "cc/ops/normalize.h"
#include "cc/ops/pairwise.h"
#include "cc/ops/similarity.h"

#define NORMOPS_FOR_EACH_SIGNATURE(MACRO) \
  MACRO(L2Normalize)                      \
  MACRO(L2NormalizeGrad)                  \
  MACRO(CrossChannelNorm)                 \
  MACRO(CrossChannelNormGrad)             \
  MACRO(SquaredL2Distance)                \
  MACRO(SquaredL2DistanceGrad)            \
  MACRO(L2Distance)                       \
  MACRO(CosineSimilarity)                 \
  MACRO(CosineSimilarityGrad)             \
  MACRO(PairwiseDistance)                 \
  MACRO(PairwisePull)                     \
  MACRO(NearestNeighbors)

#endif  // NORMOPS_OPS_ALL_H_
