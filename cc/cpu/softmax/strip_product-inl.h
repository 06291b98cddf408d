// The register-blocked loop of a StripProduct.
#if defined(NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_INL_H_
#undef NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_INL_H_
#endif

#include <algorithm>
#include <cassert>

#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/softmax/strip_product.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// The sums of a tile take 24 of 32 registers, or 12 of 16.
constexpr int kStripTileRows = 6;
constexpr int kMaxStripVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

// A few rows of the product, from `first` on. Rows past the last repeat it, and are not stored.
template <class Term, int kVectors, class F>
HWY_INLINE void MultiplyTile(const StripProduct<F>& product, int64_t first) {
  constexpr Tag<F> d;
  constexpr int64_t L = kLanes<F>;
  const int64_t rows = product.rows - first, stride = product.out_stride;
  F* const out = product.out + first * stride;
  Vec<F> sums[kStripTileRows][kVectors];
  const F* left[kStripTileRows];
  HWY_UNROLL(6)
  for (int r = 0; r < kStripTileRows; ++r) {
    left[r] = product.left.data + (first + std::min<int64_t>(r, rows - 1)) * product.left.row_step;
    HWY_UNROLL(4)
    for (int k = 0; k < kVectors; ++k) {
      sums[r][k] = hn::Zero(d);
      Prefetch(out, r * stride + k * L);
    }
  }
  const F* strip = product.strip;
  const int64_t step = product.left.column_step;
  HWY_UNROLL(2)
  for (int64_t i = 0, end = product.depth * step; i < end; i += step, strip += kVectors * L) {
    Vec<F> right[kVectors];
    HWY_UNROLL(4)
    for (int k = 0; k < kVectors; ++k) right[k] = hn::Load(d, strip + k * L);
    HWY_UNROLL(6)
    for (int r = 0; r < kStripTileRows; ++r) {
      const Vec<F> factor = hn::Set(d, left[r][i]);
      HWY_UNROLL(4)
      for (int k = 0; k < kVectors; ++k) sums[r][k] = Term::AddTo(sums[r][k], factor, right[k]);
    }
  }
  const auto store = [&, add = product.add](auto at, Vec<F> sum)
                         HWY_ATTR { at.Store(add ? hn::Add(at.Load(out), sum) : sum, out); };
  const int64_t last_lanes = product.columns - (kVectors - 1) * L;
  HWY_UNROLL(6)
  for (int r = 0; r < kStripTileRows; ++r) {
    if (r >= rows) return;
    HWY_UNROLL(4)
    for (int k = 0; k < kVectors; ++k) {
      if (k < kVectors - 1 || last_lanes == L) {
        store(Whole{r * stride + k * L}, sums[r][k]);
      } else {
        store(Partial{r * stride + k * L, last_lanes}, sums[r][k]);
      }
    }
  }
}

// Term::AddTo(sum, a, b) adds the product of two elements.
template <class Term, class F, int kVectors = kMaxStripVectors>
HWY_NOINLINE void MultiplyStrip(const StripProduct<F>& product) {
  assert(0 < product.columns && product.columns <= kVectors * kLanes<F>);
  if constexpr (kVectors > 1) {
    if (product.columns <= (kVectors - 1) * kLanes<F>) {
      return MultiplyStrip<Term, F, kVectors - 1>(product);
    }
  }
  for (int64_t first = 0; first < product.rows; first += kStripTileRows) {
    MultiplyTile<Term, kVectors>(product, first);
  }
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_INL_H_
