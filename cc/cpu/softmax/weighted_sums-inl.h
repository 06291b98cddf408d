// Weighted sums of a few points: a small matrix product, with the lanes along the coordinates.
#if defined(NORMOPS_CPU_SOFTMAX_WEIGHTED_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_WEIGHTED_SUMS_INL_H_
#undef NORMOPS_CPU_SOFTMAX_WEIGHTED_SUMS_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_WEIGHTED_SUMS_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "cc/cpu/pairs/tile_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A matrix that may be read either way round. Its storage covers whole tiles of rows.
template <class F>
struct Weights {
  Weights Transposed() const { return {data, column_step, row_step}; }

  const F* data;
  int64_t row_step, column_step;
};

// A copy of some points in *strips* of a few SIMD vectors' worth of coordinates. A strip is
// contiguous, and so stays in the first-level cache while all rows of the weights pass over it.
template <class F>
class Summands {
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // The sums of a tile take 24 of 32 registers, or 12 of 16.
  static constexpr int kWidest = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

 public:
  HWY_NOINLINE void Load(const F* points, int64_t count, int64_t length) {
    count_ = count;
    length_ = length;
    strips_.resize(count * RoundUp(length, L));
    for (int64_t i = 0; i < count; ++i) {
      ForEachStrip([&](auto width, int64_t c) HWY_ATTR {
        F* const to = strips_.data() + c * count + i * width * L;
        ForEachVec<F>(i * length + c, std::min(width * L, length - c),
                      [&](auto at, int64_t k) HWY_ATTR { Store(at.Load(points), to + k); });
      });
    }
  }

  // Point r of `out` becomes the sum of weights[r][i] times point i, plus, if `add`, what it was.
  HWY_NOINLINE void Sum(Weights<F> weights, int64_t rows, bool add, F* out) const {
    ForEachStrip([&](auto width, int64_t c) HWY_ATTR {
      for (int64_t r = 0; r < rows; r += kTileRows) {
        SumTile<decltype(width)::value>(weights, {r, std::min(r + kTileRows, rows)}, c, add, out);
      }
    });
  }

 private:
  // Calls visit(its SIMD vectors, its first coordinate).
  template <class Visitor>
  HWY_INLINE void ForEachStrip(Visitor visit) const {
    const int64_t end = RoundUp(length_, L);
    int64_t c = 0;
    for (; c + kWidest * L <= end; c += kWidest * L)
      visit(std::integral_constant<int, kWidest>(), c);
    for (; c + 2 * L <= end; c += 2 * L) visit(std::integral_constant<int, 2>(), c);
    if (c < end) visit(std::integral_constant<int, 1>(), c);
  }

  template <int kWidth>
  HWY_NOINLINE void SumTile(Weights<F> weights, Range rows, int64_t c, bool add, F* out) const {
    out += rows.begin * length_ + c;
    Vec<F> sums[kTileRows][kWidth];
    const F* row_weights[kTileRows];
    HWY_UNROLL(6)
    for (int r = 0; r < kTileRows; ++r) {
      row_weights[r] = weights.data + (rows.begin + r) * weights.row_step;
      HWY_UNROLL(4)
      for (int k = 0; k < kWidth; ++k) {
        sums[r][k] = hn::Zero(d);
        Prefetch(out, r * length_ + k * L);
      }
    }
    const F* strip = strips_.data() + c * count_;
    HWY_UNROLL(2)
    for (int64_t i = 0, end = count_ * weights.column_step; i < end;
         i += weights.column_step, strip += kWidth * L) {
      Vec<F> point[kWidth];
      HWY_UNROLL(4)
      for (int k = 0; k < kWidth; ++k) point[k] = hn::Load(d, strip + k * L);
      HWY_UNROLL(6)
      for (int r = 0; r < kTileRows; ++r) {
        const Vec<F> weight = hn::Set(d, row_weights[r][i]);
        HWY_UNROLL(4)
        for (int k = 0; k < kWidth; ++k) sums[r][k] = hn::MulAdd(weight, point[k], sums[r][k]);
      }
    }
    const auto store = [&](auto at, Vec<F> sum)
                           HWY_ATTR { at.Store(add ? hn::Add(at.Load(out), sum) : sum, out); };
    const int64_t length = length_, last_lanes = length - c - (kWidth - 1) * L;
    HWY_UNROLL(6)
    for (int r = 0; r < kTileRows; ++r) {
      if (r >= rows.size()) return;
      HWY_UNROLL(4)
      for (int k = 0; k < kWidth; ++k) {
        if (k < kWidth - 1 || last_lanes >= L) {
          store(Whole{r * length + k * L}, sums[r][k]);
        } else {
          store(Partial{r * length + k * L, last_lanes}, sums[r][k]);
        }
      }
    }
  }

  int64_t count_ = 0, length_ = 0;
  Scratch<F> strips_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_WEIGHTED_SUMS_INL_H_
