// cosine = sum(u * v) of the directions u and v of x and y, and its gradient.
#include "cc/core/cosine_rule.h"
#include "cc/cuda/vectors/fill.cuh"
#include "cc/cuda/vectors/traverse.cuh"

namespace normops::cuda {
namespace {

// Serves both passes, since they take the same sums: it has either `out`, or `dout` and gradients.
template <class T>
struct CosineOp : OpBase<T, 2, 2, T> {
  using F = Compute<T>;
  using Side = typename CosineRule<F>::Side;
  struct Factors {
    Side x, y;
    F dout;
  };
  static constexpr int kSums = 3;

  CosineOp(const CosineGradArgs& args, void* cosines)
      : rule(args), dout(static_cast<const F*>(args.dout)), out(static_cast<F*>(cosines)) {
    this->extents = args.extents;
    this->inputs[0] = static_cast<const T*>(args.x);
    this->inputs[1] = static_cast<const T*>(args.y);
    this->outputs[0] = static_cast<T*>(args.dx);
    this->outputs[1] = static_cast<T*>(args.dy);
  }

  NORMOPS_HOST_DEVICE void Accumulate(Values<F, 2> inputs, F, F* sums) const {
    sums[0] += inputs[0] * inputs[0];
    sums[1] += inputs[1] * inputs[1];
    sums[2] += inputs[0] * inputs[1];
  }

  NORMOPS_HOST_DEVICE Factors Prepare(int64_t vector, const F* sums, bool leads) const {
    auto found = rule.FromSums(sums[0], sums[1], sums[2]);
    if (IsOutlier(found.x.unit) && (leads || dout)) {
      found = CosineRule<F>(rule).FromVectors(this->inputs[0], this->inputs[1], vector);
    }
    if (leads && out) out[vector] = found.cosine;
    return {found.x, found.y, dout ? dout[vector] : 0};
  }

  NORMOPS_HOST_DEVICE F Evaluate(Values<F, 2> inputs, F, const Factors& f,
                                 Values<F, 2>& gradients) const {
    const F u = inputs[0] * f.x.unit * f.x.inverse, v = inputs[1] * f.y.unit * f.y.inverse;
    gradients = {{Gradient(u, v, f.x, f.dout), Gradient(v, u, f.y, f.dout)}};
    return 0;
  }

  NORMOPS_HOST_DEVICE static F Gradient(F own, F other, Side side, F dout) {
    const F gradient = (other - own * side.projection) * dout * side.inverse * side.unit;
    return std::fabs(gradient) >= side.limit && std::isfinite(dout) ? 0 : gradient;
  }

  CosineRule<F> rule;
  const F* dout;
  F* out;
};

Error CosinePass(const CosineGradArgs& args, void* out, const Device& device) {
  return VisitType(args.dtype, [&](auto stored) {
    return Traverse(CosineOp<decltype(stored)>(args, out), device);
  });
}

}  // namespace

template <>
Error Run(const CosineArgs& args, const Device& device) {
  if (args.extents.size() == 0) return Run(IfEmpty(args), device);
  return CosinePass({args, nullptr, nullptr, nullptr}, args.out, device);
}

template <>
Error Run(const CosineGradArgs& args, const Device& device) {
  return args.extents.size() == 0 ? nullptr : CosinePass(args, nullptr, device);
}

}  // namespace normops::cuda
