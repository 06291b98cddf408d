// What the forward and the gradient op of normalisation have in common.
#ifndef NORMOPS_CUDA_VECTORS_NORMALIZATION_CUH_
#define NORMOPS_CUDA_VECTORS_NORMALIZATION_CUH_

#include "cc/core/normalize_rule.h"
#include "cc/cuda/vectors/traverse.cuh"

namespace normops::cuda {

// The scale is the operand; without one it is 1.
template <class T, int kInputs>
struct NormalizationOp : OpBase<T, kInputs, 1, Compute<T>> {
  static constexpr bool kHasOutliers = true;

  NormalizationOp(const Normalization& args, void* output)
      : rule(args), epsilon(args.epsilon), overflow(OverflowThreshold(args.dtype)) {
    this->extents = args.extents;
    this->inputs[0] = static_cast<const T*>(args.x);
    this->outputs[0] = static_cast<T*>(output);
    this->operand = static_cast<const Compute<T>*>(args.scale);
    this->shared_operand = args.shared_scale;
    this->absent_operand = 1;
  }

  NormalizeRule<Compute<T>> rule;
  Epsilon epsilon;
  double overflow;
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_NORMALIZATION_CUH_
