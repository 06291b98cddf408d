// With u = x / d and g = dy * scale:
//   dx = (g - u * sum(g * u)) / d + dnorm * u,  dscale = the sum over vectors of dy * u
#include "cc/cuda/vectors/fill.cuh"
#include "cc/cuda/vectors/normalization.cuh"

namespace normops::cuda {
namespace {

template <class T, bool kScaleGradient>
struct NormalizeGradOp : NormalizationOp<T, 2> {
  using F = Compute<T>;
  using Factors = typename NormalizeRule<F>::Backward;
  static constexpr int kSums = 3;
  static constexpr bool kSumsChannels = kScaleGradient;

  explicit NormalizeGradOp(const NormalizeGradArgs& args)
      : NormalizationOp<T, 2>(args, args.dx), dnorm(static_cast<const F*>(args.dnorm)) {
    this->inputs[1] = static_cast<const T*>(args.dy);
    this->operand_gradient = static_cast<F*>(args.dscale);
  }

  NORMOPS_HOST_DEVICE void Accumulate(Values<F, 2> inputs, F scale, F* sums) const {
    const F x = inputs[0], g = inputs[1] * scale;
    sums[0] += x * x;
    sums[1] += g * x;
    sums[2] += std::fabs(g);
  }

  NORMOPS_HOST_DEVICE Factors Prepare(int64_t vector, const F* sums, bool) const {
    return this->rule.ForBackward(sums[0], sums[1], sums[2], NormGradient(vector));
  }

  NORMOPS_HOST_DEVICE F Evaluate(Values<F, 2> inputs, F scale, Factors factors,
                                 Values<F, 1>& dx) const {
    const F x = inputs[0], dy = inputs[1];
    const bool is_outlier = IsOutlier(factors.inverse);
    dx[0] = is_outlier ? dy : (dy * scale - x * factors.projection) * factors.inverse;
    return is_outlier ? 0 : dy * (x * factors.inverse);
  }

  NORMOPS_HOST_DEVICE F WriteCarefully(const RescaledVector& rescaled, int64_t i,
                                       int64_t channel) const {
    const double x = this->InputAt(0, i), dy = this->InputAt(1, i);
    if (T* dx = this->outputs[0]) dx[i] = T(F(rescaled.Gradient(x, dy, this->OperandAt(channel))));
    return dy * rescaled.Unit(x);
  }

  NORMOPS_HOST_DEVICE F NormGradient(int64_t vector) const { return dnorm ? dnorm[vector] : 0; }
  NORMOPS_HOST_DEVICE void StoreNorm(int64_t, F) const {}

  const F* dnorm;
};

}  // namespace

template <>
Error Run(const NormalizeGradArgs& args, const Device& device) {
  if (args.extents.size() == 0) return Run(IfEmpty(args), device);
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    return args.dscale ? Traverse(NormalizeGradOp<T, true>(args), device)
                       : Traverse(NormalizeGradOp<T, false>(args), device);
  });
}

}  // namespace normops::cuda
