// The exponential and the logarithm, as far as a softmax needs them.
#if defined(NORMOPS_CPU_BASE_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_BASE_EXP_INL_H_
#undef NORMOPS_CPU_BASE_EXP_INL_H_
#else
#define NORMOPS_CPU_BASE_EXP_INL_H_
#endif

#include <limits>

#include "cc/cpu/base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// exp(x) for x up to about 80, within a few units in the last place. It is exactly 1 at 0, and 0
// where it would be subnormal. A NaN gets through.
template <class F>
HWY_INLINE Vec<F> Exp(Vec<F> x) {
  const Tag<F> d;
  using Limits = std::numeric_limits<F>;
  constexpr int kMantissaBits = Limits::digits - 1, kDegree = sizeof(F) == 4 ? 6 : 12;
  // ln 2 in two parts. The first is so short that its product with n is exact.
  constexpr double kLn2High = sizeof(F) == 4 ? 0x1.63p-1 : 0x1.62e42feep-1;
  constexpr double kLn2Low = 0.693147180559945309417232121458L - kLn2High;

  // x = n ln 2 + r. Adding this rounds n, and leaves it in the low bits as a biased exponent.
  const Vec<F> rounder =
      hn::Set(d, 1.5 * (uint64_t{1} << kMantissaBits) + Limits::max_exponent - 1);
  const Vec<F> biased = hn::MulAdd(x, hn::Set(d, 1.4426950408889634), rounder);
  const Vec<F> n = hn::Sub(biased, rounder);
  const Vec<F> r = hn::NegMulAdd(n, hn::Set(d, kLn2Low), hn::NegMulAdd(n, hn::Set(d, kLn2High), x));

  // Taylor's series. |r| is at most 0.35, so the first term left out is a rounding error.
  double coefficient = 1;
  HWY_UNROLL(12)
  for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Vec<F> series = hn::Set(d, coefficient);
  HWY_UNROLL(12)
  for (int k = kDegree; k > 0; --k) {
    coefficient *= k;
    series = hn::MulAdd(series, r, hn::Set(d, k > 2 ? coefficient : 1));
  }
  const auto power =
      hn::ShiftLeft<kMantissaBits>(hn::BitCast(hn::RebindToUnsigned<Tag<F>>(), biased));
  const auto underflows = hn::Lt(x, hn::Set(d, Limits::min_exponent * 0.6931471805599453));
  return hn::IfThenZeroElse(underflows, hn::Mul(series, hn::BitCast(d, power)));
}

// log(1 + x) for x in [0, 1], as the series of 2 atanh(z) with z = x / (2 + x), at most a third.
template <class F>
HWY_INLINE Vec<F> Log1pOfFraction(Vec<F> x) {
  const Tag<F> d;
  const Vec<F> z = hn::Div(x, hn::Add(x, hn::Set(d, 2))), square = hn::Mul(z, z);
  Vec<F> series = hn::Zero(d);
  HWY_UNROLL(16)
  for (int k = sizeof(F) == 4 ? 13 : 31; k > 0; k -= 2) {
    series = hn::MulAdd(series, square, hn::Set(d, 2.0 / k));
  }
  return hn::Mul(series, z);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_BASE_EXP_INL_H_
