// What the mining losses ask of a back end. Buffers are as in pair_args.h.
#ifndef NORMOPS_CORE_MINING_ARGS_H_
#define NORMOPS_CORE_MINING_ARGS_H_

#include <cstdint>

#include "cc/core/metrics.h"
#include "cc/core/types.h"

namespace normops {

enum class MiningRule : int32_t { kSemiHard, kHard, kSoftHard, kLifted };

struct MiningInputs {
  DType dtype;
  MetricId metric;  // Euclidean for the lifted loss
  MiningRule rule;
  int64_t rows, length;
  const void* x;
  const int64_t* labels;
  const void* weights;  // compute; a sample of weight 0 is absent
  const void* margin;   // compute; one value
};

// The loss, and its gradients while the distances are at hand.
struct MiningArgs : MiningInputs {
  void* loss;  // compute; one value
  void* dx;    // optional, compute, like the next two
  void* dweights;
  void* dmargin;
  // If false, dx is not computed, and dmargin is set to NaN to say so.
  bool saves_gradients;
};

// Multiplies the gradients of MiningArgs by that of the loss. It computes them if none were saved.
struct MiningGradArgs : MiningInputs {
  const void* dloss;  // compute, like all but dx
  const void *saved_dx, *saved_dweights, *saved_dmargin;
  void *dx, *dweights, *dmargin;
};

}  // namespace normops

#endif  // NORMOPS_CORE_MINING_ARGS_H_
