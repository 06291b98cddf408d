// With u = (x - mean) / sqrt(variance + epsilon) along each vector, and g = dy * scale:
//   y = u * scale + offset
//   dx = (g - mean(g) - u * mean(g * u)) / sqrt(variance + epsilon)
//   dscale and doffset are the sums over vectors of dy * u and of dy
// The gradient measures x again, which costs less than saving and reading the moments would.
#include <utility>
#include <vector>

#include "cc/core/moment_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/vectors/moments/moment_rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/moments/layer_norm.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/driver/traverse-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// With d = x - pivot, u = d * inverse + bias. Only the gradient has the last two of each, and
// its sum of g * d includes the gain of moment_rule.h.
enum Sum { kSumD, kSumDD, kSumG, kSumGD };
enum Factor { kPivot, kInverse, kBias, kMeanG, kMeanGU };

// What the op and its gradient have in common.
template <class T, int kOperands, int kTerms>
class StandardizingOp : public OpDefaults<T, 1, kOperands, kTerms> {
 public:
  using F = Compute<T>;
  static constexpr bool kPivots = true;
  static constexpr int64_t kChainLength = 16;

  void ChoosePivots(const Tile& tile, F* pivots) const {
    const MomentRule<T> rule = rule_;
    const T* const first = x_ + tile.offset;
    const int64_t slab_size = extents_.slab();
    if (tile.columns == 1) {
      for (int64_t s = 0; s < tile.slabs; ++s) pivots[s] = rule.Pivot(first + s * slab_size);
      return;
    }
    const int64_t columns = tile.columns;
    for (int64_t s = 0; s < tile.slabs; ++s) {
#pragma omp simd
      for (int64_t c = 0; c < columns; ++c) {
        pivots[s * columns + c] = rule.Pivot(first + s * slab_size + c);
      }
    }
  }

 protected:
  explicit StandardizingOp(const Standardization& args)
      : rule_({args.extents.axis, args.extents.inner, 1}, args.epsilon),
        extents_(args.extents),
        x_(static_cast<const T*>(args.x)),
        scale_(static_cast<const F*>(args.scale)) {}

  // Sets the three factors, and then calls on_outlier(v, offset of the vector, moments). A vector
  // is an outlier too if overflowed(v).
  template <class Overflowed, class OnOutlier>
  HWY_INLINE void Measure(const Tile& tile, Planes<F> sums, Planes<F> factors,
                          Overflowed overflowed, OnOutlier on_outlier) const {
    const MomentRule<T> rule = rule_;
    const int64_t count = tile.vectors();
    hwy::MakeSigned<F> outlier_count = 0;
#pragma omp simd reduction(+ : outlier_count)
    for (int64_t v = 0; v < count; ++v) {
      const Moments<F> moments = rule.FromSums(factors[kPivot][v], sums[kSumD][v], sums[kSumDD][v]);
      factors[kInverse][v] = moments.inverse;
      factors[kBias][v] = moments.bias();
      outlier_count += IsOutlier(moments.inverse) | overflowed(v);
    }
    if (outlier_count == 0) return;
    for (int64_t v = 0; v < count; ++v) {
      if (!IsOutlier(factors[kInverse][v]) && !overflowed(v)) continue;
      const int64_t offset = extents_.VectorOffset(tile.first_vector + v);
      const Moments<F> moments = rule_.FromValues(x_ + offset);
      factors[kPivot][v] = moments.pivot;
      factors[kInverse][v] = moments.inverse;
      factors[kBias][v] = moments.bias();
      on_outlier(v, offset, moments);
    }
  }

  template <class At, class Factors>
  HWY_INLINE Vec<F> Standardized(At at, const Factors& f) const {
    return hn::MulAdd(hn::Sub(at.Load(x_), f[kPivot]), f[kInverse], f[kBias]);
  }

  MomentRule<T> rule_;
  Extents extents_;
  const T* x_;
  const F* scale_;
};

template <class T>
class LayerNormOp : public StandardizingOp<T, 2, 0> {
 public:
  using F = Compute<T>;
  using V = Vec<F>;
  static constexpr int kSums = 2;
  static constexpr int kFactors = 3;

  explicit LayerNormOp(const LayerNormArgs& args)
      : LayerNormOp::StandardizingOp(args),
        offset_(static_cast<const F*>(args.offset)),
        y_(static_cast<T*>(args.y)) {}

  std::array<const T*, 1> inputs() const { return {this->x_}; }
  std::array<T*, 1> outputs() const { return {y_}; }
  std::array<const F*, 2> ChannelOperands(const Tile& tile) const {
    return {this->scale_ + tile.first_channel, offset_ + tile.first_channel};
  }

  template <class At>
  HWY_INLINE Vecs<F, 2> Accumulate(At at, Vecs<F, 2>, V pivot, Vecs<F, 2> sums) const {
    const V d = hn::Sub(at.Load(this->x_), pivot);
    return {hn::Add(d, sums[kSumD]), hn::MulAdd(d, d, sums[kSumDD])};
  }

  HWY_NOINLINE OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) const {
    this->Measure(tile, sums, factors, [](int64_t) { return false; }, [](auto...) {});
    return nullptr;
  }

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, Vecs<F, 2> channel, const Vecs<F, 3>& factors) const {
    const V scale = channel[0], offset = channel[1];
    return {hn::MulAdd(this->Standardized(at, factors), scale, offset)};
  }

 private:
  const F* offset_;
  T* y_;
};

template <class T>
class LayerNormGradOp : public StandardizingOp<T, 1, 2> {
 public:
  using F = Compute<T>;
  using V = Vec<F>;
  static constexpr int kSums = 4;
  static constexpr int kFactors = 5;

  explicit LayerNormGradOp(const LayerNormGradArgs& args)
      : LayerNormGradOp::StandardizingOp(args), args_(args), dy_(static_cast<const T*>(args.dy)) {}

  std::array<const T*, 2> inputs() const { return {this->x_, dy_}; }
  std::array<T*, 1> outputs() const { return {static_cast<T*>(args_.dx)}; }
  std::array<const F*, 1> ChannelOperands(const Tile& tile) const {
    return {this->scale_ + tile.first_channel};
  }
  ChannelOutput channel_output() const {
    return {{args_.dscale, args_.doffset}, ComputeType(args_.dtype)};
  }

  template <class At>
  HWY_INLINE Vecs<F, 4> Accumulate(At at, Vecs<F, 1> scale, V pivot, Vecs<F, 4> sums) const {
    const V d = hn::Sub(at.Load(this->x_), pivot);
    const V g = hn::Mul(at.Load(dy_), scale[0]);
    const V gain = hn::Set(Tag<F>(), this->rule_.gain());
    return {hn::Add(d, sums[kSumD]), hn::MulAdd(d, d, sums[kSumDD]), hn::Add(g, sums[kSumG]),
            hn::MulAdd(g, hn::Mul(d, gain), sums[kSumGD])};
  }

  HWY_NOINLINE OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) const {
    std::vector<std::pair<int64_t, Wide<F>>> outlier_sums;
    const MomentRule<T> rule = this->rule_;
    const auto overflowed = [&](int64_t v) {
      return rule.ProductsOverflowed(sums[kSumG][v], sums[kSumGD][v]);
    };
    const auto sum_again = [&](int64_t v, int64_t offset, const Moments<F>& moments) {
      outlier_sums.emplace_back(v, SumGU(offset, moments));
    };
    this->Measure(tile, sums, factors, overflowed, sum_again);
    const F weight = rule.weight();
    const int64_t count = tile.vectors();
#pragma omp simd
    for (int64_t v = 0; v < count; ++v) {
      const F sum_gu =
          rule.SumDyU(sums[kSumG][v], sums[kSumGD][v], factors[kInverse][v], factors[kBias][v]);
      factors[kMeanG][v] = sums[kSumG][v] * weight;
      factors[kMeanGU][v] = sum_gu * weight;
    }
    for (const auto& [v, sum_gu] : outlier_sums) factors[kMeanGU][v] = sum_gu * weight;
    return nullptr;
  }

  template <class At>
  HWY_INLINE Vecs<F, 3> Evaluate(At at, Vecs<F, 1> scale, const Vecs<F, 5>& factors) const {
    const V u = this->Standardized(at, factors);
    const V dy = at.Load(dy_);
    const V centered_g = hn::MulSub(dy, scale[0], factors[kMeanG]);
    const V dx = hn::Mul(hn::NegMulAdd(u, factors[kMeanGU], centered_g), factors[kInverse]);
    return {dx, hn::Mul(dy, u), dy};
  }

 private:
  // Of an outlier.
  Wide<F> SumGU(int64_t offset, const Moments<F>& moments) const {
    Wide<F> sum = 0;
    for (int64_t c = 0; c < args_.extents.axis; ++c) {
      const int64_t i = offset + c * args_.extents.inner;
      sum += moments.Standardized(Widened(this->x_[i])) * Widened(dy_[i]) * this->scale_[c];
    }
    return sum;
  }

  const LayerNormGradArgs& args_;
  const T* dy_;
};

void LayerNorm(const LayerNormArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    Traverse<T>(LayerNormOp<T>(args), args.extents, pool);
  });
}

void LayerNormGrad(const LayerNormGradArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    Traverse<T>(LayerNormGradOp<T>(args), args.extents, pool);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(LayerNorm);
template <>
void Run(const LayerNormArgs& args, const ThreadPool& pool) {
  if (args.extents.size() > 0) HWY_DYNAMIC_DISPATCH(LayerNorm)(args, pool);
}

HWY_EXPORT(LayerNormGrad);
template <>
void Run(const LayerNormGradArgs& args, const ThreadPool& pool) {
  if (args.extents.size() > 0) return HWY_DYNAMIC_DISPATCH(LayerNormGrad)(args, pool);
  for (const Fill& fill : IfEmpty(args)) Run(fill);
}

}  // namespace normops::cpu
#endif
