// With u = x / d and g = dy * scale:
//   dx = (g - u * sum(g * u)) / d + dnorm * u,  dscale = the sum over vectors of dy * u
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/l2/normalize_grad.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/l2/normalization-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class T, bool kScaled>
class NormalizeGradOp : public NormalizationOp<T, kScaled, kScaled> {
  using Base = NormalizationOp<T, kScaled, kScaled>;
  using Base::x_;

 public:
  using F = Compute<T>;
  using V = Vec<F>;
  using Scale = typename Base::Scale;
  static constexpr int kSums = 3;
  static constexpr int kFactors = 2;
  static constexpr bool kOptionalOutputs = kScaled;

  NormalizeGradOp(const NormalizeGradArgs& args, const F* scale)
      : Base(args, scale), args_(args), dy_(static_cast<const T*>(args.dy)) {}

  std::array<const T*, 2> inputs() const { return {x_, dy_}; }
  std::array<T*, 1> outputs() const { return {static_cast<T*>(args_.dx)}; }
  ChannelOutput channel_output() const {
    return {{args_.dscale}, ComputeType(args_.dtype), args_.shared_scale};
  }

  template <class At>
  HWY_INLINE Vecs<F, 3> Accumulate(At at, Scale scale, V, Vecs<F, 3> sums) const {
    const V x = at.Load(x_), g = Base::Scaled(at.Load(dy_), scale);
    return {hn::MulAdd(x, x, sums[0]), hn::MulAdd(g, x, sums[1]), hn::Add(hn::Abs(g), sums[2])};
  }

  HWY_NOINLINE OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) const {
    const NormalizeRule<F> rule = this->rule_;
    const F *const xx = sums[0], *const gx = sums[1], *const abs_g = sums[2];
    F *const inverse = factors[0], *const projection = factors[1];
    const int64_t count = tile.vectors();
    static constexpr F kZeros[kMaxTileVectors] = {};
    const F* const dnorm =
        args_.dnorm ? static_cast<const F*>(args_.dnorm) + tile.first_vector : kZeros;
    hwy::MakeSigned<F> outlier_count = 0;
#pragma omp simd reduction(+ : outlier_count)
    for (int64_t v = 0; v < count; ++v) {
      const auto result = rule.ForBackward(xx[v], gx[v], abs_g[v], dnorm[v]);
      inverse[v] = result.inverse;
      projection[v] = result.projection;
      outlier_count += IsOutlier(result.inverse);
    }
    return outlier_count > 0 ? MeasureOutliers(args_, tile, inverse) : nullptr;
  }

  template <class At>
  HWY_INLINE typename Base::Result Evaluate(At at, Scale scale, const Vecs<F, 2>& factors) const {
    const V x = at.Load(x_), dy = at.Load(dy_), inverse = factors[0], projection = factors[1];
    const V dx = hn::Mul(hn::NegMulAdd(x, projection, Base::Scaled(dy, scale)), inverse);
    if constexpr (kScaled) {
      return {dx, hn::Mul(dy, hn::Mul(x, inverse))};
    } else {
      return {dx};
    }
  }

 private:
  const NormalizeGradArgs& args_;
  const T* dy_;
};

void NormalizeGrad(const NormalizeGradArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    TraverseNormalization<NormalizeGradOp, decltype(stored)>(args, pool);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {
HWY_EXPORT(NormalizeGrad);
template <>
void Run(const NormalizeGradArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) return Run(IfEmpty(args));
  HWY_DYNAMIC_DISPATCH(NormalizeGrad)(args, pool);
}
}  // namespace normops::cpu
#endif
