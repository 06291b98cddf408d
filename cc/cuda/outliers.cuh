// The slow path of normalisation, for the rare vectors that NormalizeRule calls outliers.
//
// The fast path passes an outlier's input through to the output. So the input is still there
// afterwards, even when the two share a buffer. These functions are kept out of line and take their
// arguments by value, so that they cost the fast path no registers.
#ifndef NORMOPS_CUDA_OUTLIERS_CUH_
#define NORMOPS_CUDA_OUTLIERS_CUH_

#include "cc/core/rescaled_vector.h"
#include "cc/cuda/team.cuh"

namespace normops::cuda {

// The channels of one vector that a thread owns: `run` together, from `first` on, `step` apart.
struct Share {
  int64_t vector, first, end;
  int run, step;

  // Calls visit(element, channel, how many came before).
  template <class Visitor>
  NORMOPS_SHARED void ForEach(const Extents& extents, Visitor visit) const {
    const int64_t offset = extents.VectorOffset(vector);
    int64_t index = 0;
    for (int64_t start = first; start < end; start += step) {
      for (int64_t c = start; c < start + run; ++c) visit(offset + c * extents.inner, c, index++);
    }
  }
};

// RescaledVector's team: the lanes that share a vector.
template <class Op>
struct LaneTeam {
  struct Larger {
    NORMOPS_SHARED double operator()(double a, double b) const { return std::fmax(a, b); }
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
__device__ __noinline__ RescaledVector MeasureOutlier(const Op op, Share share, Team lanes,
                                                      bool is_outlier) {
  const RescaledVector rescaled(LaneTeam<Op>{op, share, lanes}, op.epsilon, op.overflow,
                                is_outlier ? op.NormGradient(share.vector) : 0);
  if (is_outlier && Rank(lanes) == 0) op.StoreNorm(share.vector, rescaled.norm());
  return rescaled;
}

// Adds the channel terms to `terms`, in the order of the share.
template <class Op>
__device__ __noinline__ void WriteOutlier(const Op op, Share share, const RescaledVector rescaled,
                                          Compute<typename Op::T>* terms) {
  share.ForEach(op.extents, [&](int64_t i, int64_t channel, int64_t index) {
    terms[index] += op.WriteCarefully(rescaled, i, channel);
  });
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_OUTLIERS_CUH_
