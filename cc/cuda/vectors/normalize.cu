// y = scale * x / d
#include "cc/cuda/vectors/fill.cuh"
#include "cc/cuda/vectors/normalization.cuh"

namespace normops::cuda {
namespace {

template <class T>
struct NormalizeOp : NormalizationOp<T, 1> {
  using F = Compute<T>;
  using Factors = typename NormalizeRule<F>::Forward;
  static constexpr int kSums = 1;

  explicit NormalizeOp(const NormalizeArgs& args)
      : NormalizationOp<T, 1>(args, args.y), norm(static_cast<F*>(args.norm)) {}

  NORMOPS_HOST_DEVICE void Accumulate(Values<F, 1> x, F, F* sums) const { sums[0] += x[0] * x[0]; }

  NORMOPS_HOST_DEVICE Factors Prepare(int64_t vector, const F* sums, bool leads) const {
    const Factors factors = this->rule.ForForward(sums[0]);
    if (leads) StoreNorm(vector, factors.norm);
    return factors;
  }

  NORMOPS_HOST_DEVICE F Evaluate(Values<F, 1> x, F scale, Factors factors, Values<F, 1>& y) const {
    y[0] = IsOutlier(factors.inverse) ? x[0] : x[0] * factors.inverse * scale;
    return 0;
  }

  NORMOPS_HOST_DEVICE F WriteCarefully(const RescaledVector& rescaled, int64_t i,
                                       int64_t channel) const {
    this->outputs[0][i] = T(F(rescaled.Unit(this->InputAt(0, i)) * this->OperandAt(channel)));
    return 0;
  }

  NORMOPS_HOST_DEVICE F NormGradient(int64_t) const { return 0; }
  NORMOPS_HOST_DEVICE void StoreNorm(int64_t vector, F value) const {
    if (norm != nullptr) norm[vector] = value;
  }

  F* norm;
};

}  // namespace

template <>
Error Run(const NormalizeArgs& args, const Device& device) {
  if (args.extents.size() == 0) return Run(IfEmpty(args), device);
  return VisitType(args.dtype, [&](auto stored) {
    return Traverse(NormalizeOp<decltype(stored)>(args), device);
  });
}

}  // namespace normops::cuda
