// The slow path of normalisation, for the rare vectors that NormalizeRule calls outliers.
//
// The fast path passes an outlier's input through to the output. So the input is still there
// afterwards, even when the two share a buffer. The entry points are kept out of line, so that they
// cost the fast path no registers.
#ifndef NORMOPS_CUDA_VECTORS_OUTLIERS_CUH_
#define NORMOPS_CUDA_VECTORS_OUTLIERS_CUH_

#include "cc/core/outlier.h"
#include "cc/core/rescaled_vector.h"
#include "cc/cuda/base/team.cuh"

namespace normops::cuda {

// The channels of one vector that a thread owns: `run` together, from `first` on, `step` apart.
struct Share {
  int64_t vector, first, end;
  int run, step;

  // Calls visit(element, channel, how many came before).
  template <class Visitor>
  NORMOPS_HOST_DEVICE void ForEach(const Extents& extents, Visitor visit) const {
    const int64_t offset = extents.VectorOffset(vector);
    int64_t index = 0;
#pragma unroll 1
    for (int64_t start = first; start < end; start += step) {
#pragma unroll 1
      for (int64_t c = start; c < start + run; ++c) visit(offset + c * extents.inner, c, index++);
    }
  }
};

// RescaledVector's team: the lanes that share a vector.
template <class Op>
struct LaneTeam {
  struct Larger {
    NORMOPS_HOST_DEVICE double operator()(double a, double b) const { return std::fmax(a, b); }
  };

  template <class Visitor>
  __device__ void ForEach(Visitor visit) const {
    share.ForEach(op.extents, [&](int64_t i, int64_t channel, int64_t) {
      visit(op.InputAt(0, i), op.InputAt(1, i), op.OperandAt(channel));
    });
  }
  __device__ double Max(double value) const { return Combined(value, Larger()); }
  __device__ double Sum(double value) const { return Combined(value, Plus()); }

  template <class Combiner>
  __device__ double Combined(double value, Combiner combine) const {
    Values<double, 1> values{{value}};
    Combine(values, lanes, combine);
    return values[0];
  }

  const Op& op;
  Share share;
  Team lanes;
};

// The whole block must call it. Threads without an outlier pass a share that is empty.
template <class Op>
__device__ __noinline__ RescaledVector MeasureOutlier(const Op& op, Share share, Team lanes,
                                                      bool is_outlier) {
  const RescaledVector rescaled(LaneTeam<Op>{op, share, lanes}, op.epsilon, op.overflow,
                                is_outlier ? op.NormGradient(share.vector) : 0);
  if (is_outlier && Rank(lanes) == 0) op.StoreNorm(share.vector, rescaled.norm());
  return rescaled;
}

// Which of a thread's `count` vectors, `step` apart, are outliers.
struct Outliers {
  uint32_t mask;
  int count, step;
};

// Writes the thread's share of each outlier; `share` is that of its first vector. The whole block
// must call it. Outliers are measured here, unless `measured` has them. Their terms of the sums
// over vectors are added to any `terms`, in the order of the share.
template <class Op>
__device__ __noinline__ void WriteOutliers(const Op& op, Outliers outliers, Share share, Team lanes,
                                           const RescaledVector* measured, typename Op::F* terms) {
  const int64_t end = share.end;
#pragma unroll 1
  for (int i = 0; i < outliers.count; ++i, share.vector += outliers.step) {
    const bool is_outlier = outliers.mask >> i & 1;
    if (measured != nullptr && !is_outlier) continue;
    share.end = is_outlier ? end : 0;
    const RescaledVector rescaled =
        measured ? measured[share.vector] : MeasureOutlier(op, share, lanes, is_outlier);
    share.ForEach(op.extents, [&](int64_t element, int64_t channel, int64_t index) {
      const auto term = op.WriteCarefully(rescaled, element, channel);
      if constexpr (Op::kSumsChannels) terms[index] += term;
    });
  }
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_OUTLIERS_CUH_
