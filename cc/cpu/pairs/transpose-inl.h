// Transposition, by squares of 128-bit vectors.
#if defined(NORMOPS_CPU_PAIRS_TRANSPOSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_TRANSPOSE_INL_H_
#undef NORMOPS_CPU_PAIRS_TRANSPOSE_INL_H_
#else
#define NORMOPS_CPU_PAIRS_TRANSPOSE_INL_H_
#endif

#include "cc/cpu/base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Transposes a square of 128-bit vectors: load(r) gives row r, and store(c, vector) takes column c.
template <class F, class LoadRow, class StoreColumn>
HWY_INLINE void TransposeSquare(LoadRow load, StoreColumn store) {
  const hn::Full128<F> d;
  constexpr int kSide = hn::MaxLanes(d);
  const auto top = load(0), middle = load(kSide / 2);
  const auto left = hn::InterleaveLower(d, top, middle),
             right = hn::InterleaveUpper(d, top, middle);
  if constexpr (kSide == 2) {
    store(0, left);
    store(1, right);
  } else {
    const auto second = load(1), bottom = load(3);
    const auto odd_left = hn::InterleaveLower(d, second, bottom);
    const auto odd_right = hn::InterleaveUpper(d, second, bottom);
    store(0, hn::InterleaveLower(d, left, odd_left));
    store(1, hn::InterleaveUpper(d, left, odd_left));
    store(2, hn::InterleaveLower(d, right, odd_right));
    store(3, hn::InterleaveUpper(d, right, odd_right));
  }
}

// to[c][r] = from[r][c]
template <class F>
HWY_NOINLINE void Transpose(const F* from, int64_t from_stride, int64_t rows, int64_t columns,
                            F* HWY_RESTRICT to, int64_t to_stride) {
  const hn::Full128<F> d;
  constexpr int64_t kSide = hn::MaxLanes(d);
  const int64_t whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  for (int64_t c = 0; c < whole_columns; c += kSide) {
    for (int64_t r = 0; r < whole_rows; r += kSide) {
      Prefetch(to, (c + kSide + r / kSide % kSide) * to_stride + r);
      TransposeSquare<F>(
          [&](int i) HWY_ATTR { return hn::LoadU(d, from + (r + i) * from_stride + c); },
          [&](int i, auto v) HWY_ATTR { hn::StoreU(v, d, to + (c + i) * to_stride + r); });
    }
  }
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_TRANSPOSE_INL_H_
