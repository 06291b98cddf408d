// A block of points, made ready for the tile loop of point_tiles-inl.h.
#if defined(NORMOPS_CPU_POINTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_POINTS_INL_H_
#undef NORMOPS_CPU_POINTS_INL_H_
#else
#define NORMOPS_CPU_POINTS_INL_H_
#endif

#include <algorithm>

#include "cc/core/pair_rules.h"
#include "cc/cpu/scratch.h"
#include "cc/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// sum((a - b)^2), or sum(a^2) without `kSubtract`.
template <bool kSubtract, class F>
HWY_INLINE F SumOfSquares(const F* a, const F* b, int64_t length) {
  constexpr int64_t L = kLanes<F>;
  const auto add = [&](auto at, Vec<F> sum) HWY_ATTR {
    const Vec<F> v = kSubtract ? hn::Sub(at.Load(a), at.Load(b)) : at.Load(a);
    return hn::MulAdd(v, v, sum);
  };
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

// Consecutive rows of x or y in the compute type. For the cosine metric they have unit length,
// since 1 - cosine is half their squared distance, and that form does not cancel.
template <class F>
class Points {
 public:
  Points(const PointSets& sets, const void* source, bool with_squares)
      : sets_(sets), source_(source), length_(sets.length), with_squares_(with_squares) {}

  HWY_NOINLINE void Load(int64_t first, int64_t count) {
    if (first == first_ && count == count_) return;
    const bool cosine = sets_.metric == Metric::kCosine;
    first_ = first;
    count_ = count;
    rows_ = static_cast<const F*>(source_);
    if (cosine || SizeOf(sets_.dtype) != sizeof(F)) {
      copy_.resize(count * length_);
      rows_ = copy_.data();
      VisitType(sets_.dtype, [&](auto stored) HWY_ATTR {
        using T = decltype(stored);
        if constexpr (std::is_same_v<Compute<T>, F>) {
          Convert(static_cast<const T*>(source_) + first * length_, count * length_, copy_.data());
        }
      });
    } else {
      rows_ += first * length_;
    }
    if (!cosine && !with_squares_) return;
    squares_.resize(count + 2 * kMaxLanes);
    for (int64_t i = 0; i < count; ++i) {
      squares_[i] = SumOfSquares<false>(row(i), row(i), length_);
      if (cosine) Normalize(i);
    }
    std::fill(squares_.begin() + count, squares_.end(), squares_[count - 1]);
  }

  // to[c * kWidth + i] = row(first + i)[c], for kWidth rows.
  template <int64_t kWidth>
  void Transpose(int64_t first, F* HWY_RESTRICT to) const {
    const hn::Full128<F> d;
    constexpr int kSide = hn::MaxLanes(d);
    constexpr int64_t kChunk = 64;  // coordinates at a time, so that `to` is written in cache
    const int64_t whole = length_ - length_ % kSide;
    for (int64_t begin = 0; begin < whole; begin += kChunk) {
      for (int64_t i = 0; i < kWidth; i += kSide) {
        const F* from[kSide];
        HWY_UNROLL(4)
        for (int r = 0; r < kSide; ++r) from[r] = row(first + i + r);
        for (int64_t c = begin; c < std::min(begin + kChunk, whole); c += kSide) {
          const auto store = [&](int column, auto v)
                                 HWY_ATTR { hn::StoreU(v, d, to + (c + column) * kWidth + i); };
          const auto top = hn::LoadU(d, from[0] + c), middle = hn::LoadU(d, from[kSide / 2] + c);
          const auto left = hn::InterleaveLower(d, top, middle);
          const auto right = hn::InterleaveUpper(d, top, middle);
          if constexpr (kSide == 2) {
            store(0, left);
            store(1, right);
          } else {
            const auto second = hn::LoadU(d, from[1] + c), bottom = hn::LoadU(d, from[3] + c);
            const auto odd_left = hn::InterleaveLower(d, second, bottom);
            const auto odd_right = hn::InterleaveUpper(d, second, bottom);
            store(0, hn::InterleaveLower(d, left, odd_left));
            store(1, hn::InterleaveUpper(d, left, odd_left));
            store(2, hn::InterleaveLower(d, right, odd_right));
            store(3, hn::InterleaveUpper(d, right, odd_right));
          }
        }
      }
    }
    for (int64_t c = whole; c < length_; ++c) {
      for (int64_t i = 0; i < kWidth; ++i) to[c * kWidth + i] = row(first + i)[c];
    }
  }

  int64_t count() const { return count_; }
  // Past the end, both repeat the last row.
  const F* row(int64_t i) const { return rows_ + std::min(i, count_ - 1) * length_; }
  const F* squares() const { return squares_.data(); }

 private:
  void Normalize(int64_t i) {
    F* const values = copy_.data() + i * length_;
    Direction<F> direction{1, 1 / std::sqrt(squares_[i]), squares_[i], false};
    if (OutOfRange(squares_[i], LeastTrustedSquare<F>(length_))) {
      direction = RescaledDirection<F>(Strided<F>{values, 1}, length_, 0);
    }
    const Vec<F> unit = hn::Set(Tag<F>(), direction.unit),
                 inverse = hn::Set(Tag<F>(), direction.inverse);
    ForEachVec<F>(0, length_, [&](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Mul(hn::Mul(at.Load(values), unit), inverse), values);
    });
    squares_[i] = SumOfSquares<false>(values, values, length_);
  }

  const PointSets& sets_;
  const void* const source_;
  const int64_t length_;
  const bool with_squares_;
  int64_t first_ = 0, count_ = 0;
  const F* rows_ = nullptr;
  Scratch<F> copy_, squares_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_POINTS_INL_H_
