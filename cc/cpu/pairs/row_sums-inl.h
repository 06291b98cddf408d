// Sums over the coordinates of one pair of points, with the lanes along the row.
#if defined(NORMOPS_CPU_PAIRS_ROW_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_ROW_SUMS_INL_H_
#undef NORMOPS_CPU_PAIRS_ROW_SUMS_INL_H_
#else
#define NORMOPS_CPU_PAIRS_ROW_SUMS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// What a coordinate adds to the sum of a pair.
struct Product {
  template <class V>
  HWY_INLINE static V AddTo(V sum, V x, V y) {
    return hn::MulAdd(x, y, sum);
  }
};
struct SquaredDifference {
  template <class V>
  HWY_INLINE static V AddTo(V sum, V x, V y) {
    return hn::MulAdd(hn::Sub(x, y), hn::Sub(x, y), sum);
  }
};

// The most roundings that a term of RowSum goes through: its own product, a chain of 17 additions,
// one that joins the two chains, four across the lanes, and the return from double.
constexpr int kRowSumRoundings = 1 + 17 + 1 + 4 + 1;

template <class Term, class F>
HWY_INLINE F RowSum(const F* x, const F* y, int64_t length) {
  constexpr int64_t L = kLanes<F>;
  const auto add = [&](auto at, Vec<F> sum)
                       HWY_ATTR { return Term::AddTo(sum, at.Load(x), at.Load(y)); };
  double total = 0;
  for (int64_t c = 0; c < length;) {
    const int64_t end = std::min(c + 32 * L, length);
    Vec<F> even = hn::Zero(Tag<F>()), odd = even;
    for (; c + 2 * L <= end; c += 2 * L) {
      even = add(Whole{c}, even);
      odd = add(Whole{c + L}, odd);
    }
    for (; c < end; c += L) even = add(Partial{c, end - c}, even);
    total += hn::ReduceSum(Tag<F>(), hn::Add(even, odd));
  }
  return total;
}

// By value and not by bits, since a row that a mask has blanked holds zeros of both signs.
template <class F>
HWY_INLINE bool RowsAreEqual(const F* x, const F* y, int64_t length) {
  auto equal = hn::FirstN(Tag<F>(), kLanes<F>);
  ForEachVec<F>(0, length, [&](auto at, int64_t) HWY_ATTR {
    equal = hn::And(equal, hn::Eq(at.Load(x), at.Load(y)));
  });
  return hn::AllTrue(Tag<F>(), equal);
}

template <class F>
HWY_INLINE bool RowIsZero(const F* x, int64_t length) {
  auto is_zero = hn::FirstN(Tag<F>(), kLanes<F>);
  ForEachVec<F>(0, length, [&](auto at, int64_t) HWY_ATTR {
    is_zero = hn::And(is_zero, hn::Eq(at.Load(x), hn::Zero(Tag<F>())));
  });
  return hn::AllTrue(Tag<F>(), is_zero);
}

// Calls visit(lane) for each lane that is set, in ascending order.
template <class F, class Visitor>
HWY_INLINE void ForEachLane(hn::Mask<Tag<F>> mask, Visitor visit) {
  for (uint64_t lanes = hn::BitsFromMask(Tag<F>(), mask); lanes != 0; lanes &= lanes - 1) {
    visit(static_cast<int64_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes)));
  }
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_ROW_SUMS_INL_H_
