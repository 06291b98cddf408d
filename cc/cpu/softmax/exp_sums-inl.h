// The denominators of a softmax.
#if defined(NORMOPS_CPU_SOFTMAX_EXP_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_EXP_SUMS_INL_H_
#undef NORMOPS_CPU_SOFTMAX_EXP_SUMS_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_EXP_SUMS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cc/cpu/base/exp-inl.h"
#include "cc/cpu/softmax/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// total * exp(peak), where the peak is the largest logit so far. It is finite even for an empty
// sum, so that subtracting it makes no NaN.
template <class F>
struct ExpSum {
  HWY_INLINE void Add(ExpSum other) {
    if (other.peak > peak) std::swap(*this, other);
    total += other.peak == peak || other.total == 0
                 ? other.total
                 : other.total * std::exp(double{other.peak} - peak);
  }

  F peak = std::numeric_limits<F>::lowest();
  double total = 0;
};

// For each query of a block, the sum of exp(logit + bias) over the keys.
template <class F>
class QuerySums {
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  explicit QuerySums(const Logits<F>& logits)
      : logits_(logits),
        grid_(logits.grid),
        peaks_(grid_.groups() * grid_.max_slots() * kSide),
        totals_(peaks_.size()) {}

  // Turns the square's products into exp(logit + bias - peak) and adds those. `peaks` gets the
  // peak of each query, which is that of its group of keys so far.
  HWY_NOINLINE void Add(const Square& square, F* HWY_RESTRICT values, F* HWY_RESTRICT peaks) {
    const int64_t stride = square.stride(), first = At(square.group, square.slot);
    const Range keys = square.keys;
    const bool starts = grid_.StartsGroup(square);
    for (int64_t q = 0; q < stride; q += L) {
      const auto queries = logits_.From(square.queries.begin + q);
      const V old_peak = starts ? hn::Set(d, ExpSum<F>().peak) : Load(&peaks_[first + q]);
      V peak = old_peak, total = hn::Zero(d);
      F* value = values + q;
      for (int64_t key = keys.begin; key < keys.end; ++key, value += stride) {
        const V logit = hn::Add(queries.Logit(Load(value), key), queries.Bias(key));
        Store(logit, value);
        peak = hn::Max(peak, logit);
      }
      value = values + q;
      for (int64_t key = keys.begin; key < keys.end; ++key, value += stride) {
        const V term = Exp<F>(hn::Sub(Load(value), peak));
        Store(term, value);
        total = hn::Add(total, term);
      }
      Store(peak, peaks + q);
      Store(peak, &peaks_[first + q]);
      HWY_ALIGN F shrinks[L], terms[L];
      Store(Exp<F>(hn::Sub(old_peak, peak)), shrinks);
      Store(total, terms);
      double* const totals = &totals_[first + q];
      for (int64_t i = 0; i < L; ++i) totals[i] = (starts ? 0 : totals[i] * shrinks[i]) + terms[i];
    }
  }

  // Of a slot's i-th query, once all squares of the block have been added.
  ExpSum<F> Total(int64_t slot, int64_t i) const {
    ExpSum<F> sum;
    for (int64_t group = 0; group < grid_.groups(); ++group) {
      sum.Add({peaks_[At(group, slot) + i], totals_[At(group, slot) + i]});
    }
    return sum;
  }

 private:
  int64_t At(int64_t group, int64_t slot) const {
    return (group * grid_.max_slots() + slot) * kSide;
  }

  const Logits<F>& logits_;
  const Grid& grid_;
  Scratch<F> peaks_;
  Scratch<double> totals_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_EXP_SUMS_INL_H_
