// x / sqrt(mean(x^2) + epsilon) = sqrt(n) * x / sqrt(sum(x^2) + n * epsilon), so RMS normalisation
// runs on the kernels of the L2 one, and has their range.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cc/core/moment_args.h"
#include "cc/cpu/backend.h"

namespace normops::cpu {
namespace {

template <class F>
void MultiplyByRootOfCount(const F* from, int64_t count, F* to) {
  const F root = std::sqrt(count);
#pragma omp simd
  for (int64_t c = 0; c < count; ++c) to[c] = from[c] * root;
}

// The result points into `scale`.
template <class F>
Normalization AsL2Normalization(const Standardization& args, std::vector<F>& scale) {
  const int64_t count = args.extents.axis;
  scale.resize(count);
  MultiplyByRootOfCount(static_cast<const F*>(args.scale), count, scale.data());
  const double epsilon = std::min(args.epsilon * count, std::numeric_limits<double>::max());
  return {args.dtype, args.extents, {epsilon, EpsilonMode::kAddSquared},
          args.x,     scale.data(), false};
}

}  // namespace

template <>
void Run(const RmsNormArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    std::vector<decltype(compute)> scale;
    Run(NormalizeArgs{AsL2Normalization(args, scale), args.y, nullptr}, pool);
  });
}

template <>
void Run(const RmsNormGradArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    std::vector<F> scale;
    F* const dscale = static_cast<F*>(args.dscale);
    Run(NormalizeGradArgs{AsL2Normalization(args, scale), args.dy, nullptr, args.dx, dscale}, pool);
    if (dscale != nullptr) MultiplyByRootOfCount(dscale, args.extents.axis, dscale);
  });
}

}  // namespace normops::cpu
