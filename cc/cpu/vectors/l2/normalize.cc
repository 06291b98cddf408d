// y = scale * x / d
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/l2/normalize.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/l2/normalization-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class T, bool kScaled>
class NormalizeOp : public NormalizationOp<T, kScaled, false> {
  using Base = NormalizationOp<T, kScaled, false>;
  using Base::x_;

 public:
  using F = Compute<T>;
  using V = Vec<F>;
  using Scale = typename Base::Scale;
  static constexpr int kSums = 1;
  static constexpr int kFactors = 1;

  NormalizeOp(const NormalizeArgs& args, const F* scale) : Base(args, scale), args_(args) {}

  std::array<const T*, 1> inputs() const { return {x_}; }
  std::array<T*, 1> outputs() const { return {static_cast<T*>(args_.y)}; }

  template <class At>
  HWY_INLINE Vecs<F, 1> Accumulate(At at, Scale, V, Vecs<F, 1> sums) const {
    const V x = at.Load(x_);
    return {hn::MulAdd(x, x, sums[0])};
  }

  HWY_NOINLINE OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) const {
    const NormalizeRule<F> rule = this->rule_;
    F* const sum_then_norm = sums[0];
    F* const inverse = factors[0];
    const int64_t count = tile.vectors();
    hwy::MakeSigned<F> outlier_count = 0;
#pragma omp simd reduction(+ : outlier_count)
    for (int64_t v = 0; v < count; ++v) {
      const auto result = rule.ForForward(sum_then_norm[v]);
      inverse[v] = result.inverse;
      sum_then_norm[v] = result.norm;
      outlier_count += IsOutlier(result.inverse);
    }
    if (args_.norm) {
      std::copy_n(sum_then_norm, count, static_cast<F*>(args_.norm) + tile.first_vector);
    }
    return outlier_count > 0 ? MeasureOutliers(args_, tile, inverse) : nullptr;
  }

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, Scale scale, Vecs<F, 1> inverse) const {
    return {Base::Scaled(hn::Mul(at.Load(x_), inverse[0]), scale)};
  }

 private:
  const NormalizeArgs& args_;
};

void Normalize(const NormalizeArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype,
            [&](auto stored) { TraverseNormalization<NormalizeOp, decltype(stored)>(args, pool); });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {
HWY_EXPORT(Normalize);
template <>
void Run(const NormalizeArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) return Run(IfEmpty(args));
  HWY_DYNAMIC_DISPATCH(Normalize)(args, pool);
}
}  // namespace normops::cpu
#endif
