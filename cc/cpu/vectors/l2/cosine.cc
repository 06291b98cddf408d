// cosine = sum(u * v) of the directions u and v of x and y, and its gradient.
#include "cc/core/cosine_rule.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/l2/cosine.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/driver/traverse-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Serves both passes, since they take the same sums: it has either `out`, or `dout` and gradients.
template <class T>
class CosineOp : public OpDefaults<T, 2> {
 public:
  using F = Compute<T>;
  using V = Vec<F>;
  enum Plane { kUnit, kInverse, kProjection, kLimit, kPerSide, kDout = 2 * kPerSide };
  static constexpr int kSums = 3;
  static constexpr int kFactors = kDout + 1;
  static constexpr int64_t kChainLength = 4;  // the errors of all three sums add up
  static constexpr bool kOptionalOutputs = true;

  CosineOp(const CosineRule<F>& rule, const CosineGradArgs& args, void* out)
      : rule_(rule),
        x_(static_cast<const T*>(args.x)),
        y_(static_cast<const T*>(args.y)),
        dout_(static_cast<const F*>(args.dout)),
        out_(static_cast<F*>(out)),
        dx_(static_cast<T*>(args.dx)),
        dy_(static_cast<T*>(args.dy)) {}

  std::array<const T*, 2> inputs() const { return {x_, y_}; }
  std::array<T*, 2> outputs() const { return {dx_, dy_}; }
  bool writes() const { return out_ == nullptr; }

  template <class At>
  HWY_INLINE Vecs<F, 3> Accumulate(At at, Vecs<F, 0>, V, Vecs<F, 3> sums) const {
    const V x = at.Load(x_), y = at.Load(y_);
    return {hn::MulAdd(x, x, sums[0]), hn::MulAdd(y, y, sums[1]), hn::MulAdd(x, y, sums[2])};
  }

  HWY_NOINLINE OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) const {
    const CosineRule<F> rule = rule_;
    const int64_t count = tile.vectors();
    // The cosine passes through the plane that dout will take.
#pragma omp simd
    for (int64_t v = 0; v < count; ++v) {
      StoreFactors(rule.FromSums(sums[0][v], sums[1][v], sums[2][v]), factors, v);
    }
    for (int64_t v = 0; v < count; ++v) {
      if (IsOutlier(factors[kUnit][v])) {
        StoreFactors(rule_.FromVectors(x_, y_, tile.first_vector + v), factors, v);
      }
    }
    if (writes()) {
      std::copy_n(dout_ + tile.first_vector, count, factors[kDout]);
    } else {
      std::copy_n(factors[kDout], count, out_ + tile.first_vector);
    }
    return nullptr;
  }

  template <class At>
  HWY_INLINE Vecs<F, 2> Evaluate(At at, Vecs<F, 0>, const Vecs<F, kFactors>& f) const {
    const V u = hn::Mul(hn::Mul(at.Load(x_), f[kUnit]), f[kInverse]);
    const V v = hn::Mul(hn::Mul(at.Load(y_), f[kPerSide + kUnit]), f[kPerSide + kInverse]);
    return {Gradient<0>(u, v, f), Gradient<kPerSide>(v, u, f)};
  }

 private:
  HWY_INLINE static void StoreFactors(typename CosineRule<F>::Side side, Planes<F> planes,
                                      int first, int64_t v) {
    planes[first + kUnit][v] = side.unit;
    planes[first + kInverse][v] = side.inverse;
    planes[first + kProjection][v] = side.projection;
    planes[first + kLimit][v] = side.limit;
  }
  HWY_INLINE static void StoreFactors(typename CosineRule<F>::Factors found, Planes<F> planes,
                                      int64_t v) {
    StoreFactors(found.x, planes, 0, v);
    StoreFactors(found.y, planes, kPerSide, v);
    planes[kDout][v] = found.cosine;
  }

  template <int kSide>
  HWY_INLINE static V Gradient(V own, V other, const Vecs<F, kFactors>& f) {
    const V g = hn::Mul(hn::NegMulAdd(own, f[kSide + kProjection], other), f[kDout]);
    const V gradient = hn::Mul(hn::Mul(g, f[kSide + kInverse]), f[kSide + kUnit]);
    const auto dropped =
        hn::And(hn::Ge(hn::Abs(gradient), f[kSide + kLimit]), hn::IsFinite(f[kDout]));
    return hn::IfThenZeroElse(dropped, gradient);
  }

  const CosineRule<F>& rule_;
  const T *x_, *y_;
  const F* dout_;
  F* out_;
  T *dx_, *dy_;
};

void CosinePass(const CosineGradArgs& args, void* out, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    const CosineRule<Compute<T>> rule(args);
    Traverse<T>(CosineOp<T>(rule, args, out), args.extents, pool);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {
HWY_EXPORT(CosinePass);
template <>
void Run(const CosineArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) return Run(IfEmpty(args));
  HWY_DYNAMIC_DISPATCH(CosinePass)({args, nullptr, nullptr, nullptr}, args.out, pool);
}
template <>
void Run(const CosineGradArgs& args, const ThreadPool& pool) {
  if (args.extents.size() > 0) HWY_DYNAMIC_DISPATCH(CosinePass)(args, nullptr, pool);
}
}  // namespace normops::cpu
#endif
