// y = scale * x / d
#include "cc/cuda/normalization.cuh"

namespace normops::cuda {
namespace {

template <class T>
struct NormalizeOp : NormalizationOp<T, 1> {
  using F = Compute<T>;
  using Factors = typename NormalizeRule<F>::Forward;
  static constexpr int kSums = 1;

  explicit NormalizeOp(const NormalizeArgs& args)
      : NormalizationOp<T, 1>(args, args.y), norm(static_cast<F*>(args.norm)) {}

  NORMOPS_SHARED void Accumulate(Values<F, 1> x, F, F* sums) const { sums[0] += x[0] * x[0]; }

  NORMOPS_SHARED Factors Prepare(int64_t vector, const F* sums, bool leads) const {
    const Factors factors = this->rule.ForForward(sums[0]);
    if (leads) StoreNorm(vector, factors.norm);
    return factors;
  }

  NORMOPS_SHARED F Evaluate(Values<F, 1> x, F scale, Factors factors, Values<F, 1>& y) const {
    y[0] = factors.inverse < 0 ? x[0] : x[0] * factors.inverse * scale;
    return 0;
  }

  NORMOPS_SHARED F WriteCarefully(const RescaledVector& rescaled, int64_t i,
                                  int64_t channel) const {
    this->outputs[0][i] = T(F(rescaled.Unit(this->InputAt(0, i)) * this->OperandAt(channel)));
    return 0;
  }

  NORMOPS_SHARED F NormGradient(int64_t) const { return 0; }
  NORMOPS_SHARED void StoreNorm(int64_t vector, F value) const {
    if (norm != nullptr) norm[vector] = value;
  }

  F* norm;
};

template <class F>
__global__ void FillKernel(F* data, int64_t count, F value) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step)
    data[i] = value;
}

}  // namespace

Error Run(const NormalizeArgs& args, const Device& device) {
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    using F = Compute<T>;
    if (args.extents.size() > 0) return Traverse(NormalizeOp<T>(args), device);
    const int64_t norms = args.norm ? args.extents.vectors() : 0;
    Queue queue(device);
    queue.Launch(FillKernel<F>, CeilDiv(norms, kMaxThreads), kMaxThreads,
                 static_cast<F*>(args.norm), norms, static_cast<F>(args.epsilon.LeastNorm()));
    return queue.error();
  });
}

}  // namespace normops::cuda
