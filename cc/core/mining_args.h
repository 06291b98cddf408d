// What the mining losses ask of a back end. Buffers are as in pair_args.h.
#ifndef NORMOPS_CORE_MINING_ARGS_H_
#define NORMOPS_CORE_MINING_ARGS_H_

#include <cstdint>

#include "cc/core/metrics.h"
#include "cc/core/types.h"

namespace normops {

enum class MiningRule : int32_t { kSemiHard, kHard, kSoftHard, kLifted };

// The loss, and its gradients while the distances are at hand.
struct MiningArgs {
  DType dtype;
  MetricId metric;  // Euclidean for the lifted loss
  MiningRule rule;
  int64_t rows, length;
  const void* x;
  const int64_t* labels;
  const void* weights;  // compute; a sample of weight 0 is absent
  const void* margin;   // compute; one value
  void* loss;           // compute; one value
  void* dx;             // optional, compute, like the next two
  void* dweights;
  void* dmargin;
};

// Multiplies the gradients of MiningArgs by that of the loss.
struct MiningGradArgs {
  DType dtype;
  int64_t rows, length;
  const void* dloss;  // compute, like all but dx
  const void *saved_dx, *saved_dweights, *saved_dmargin;
  void *dx, *dweights, *dmargin;
};

}  // namespace normops

#endif  // NORMOPS_CORE_MINING_ARGS_H_
