// Which triplets each loss takes from an anchor's row. A rule has
//
//   Count(classes)       what the sum of the terms is divided by;
//   MaxUsed(positives)   how many of an anchor's distances its terms can depend on;
//   Mine(row)            the sum of the anchor's terms. It adds their derivatives to `row.slopes`.
#if defined(NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#undef NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#else
#define NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cc/cpu/mining/buckets-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
struct TripletRow {
  // The positives, in the order of the input. The distances go on to a whole SIMD vector.
  const F* distances;
  const int32_t* samples;
  int64_t positives;
  Negatives<F> negatives;
  F margin;
  F* slopes;  // by the distance of each sample
};

struct TripletTerms {
  double sum = 0, margin_slope = 0;
};

// The farthest positive against the nearest negative.
template <class F, bool kSoft>
struct HardRule {
  static double Count(const Classes& classes) { return classes.size(); }
  static int64_t MaxUsed(int64_t) { return 2; }

  HWY_INLINE TripletTerms Mine(const TripletRow<F>& row) const {
    Neighbor<F> positive{0, -1};
    for (int64_t i = 0; i < row.positives; ++i) {
      if (row.distances[i] > positive.distance) positive = {row.distances[i], row.samples[i]};
    }
    const F nearest = row.negatives.Nearest(), gap = positive.distance - nearest;
    const F term =
        kSoft ? std::max<F>(gap, 0) + std::log1p(std::exp(-std::fabs(gap))) : gap + row.margin;
    if (term <= 0) return {};
    const F slope = kSoft ? 1 / (1 + std::exp(-gap)) : 1;
    if (positive.sample >= 0) row.slopes[positive.sample] += slope;
    row.slopes[row.negatives.Find(nearest)] -= slope;
    return {term, kSoft ? 0.0 : 1.0};
  }
};

// Each positive against the nearest negative beyond it, or else the farthest.
template <class F>
class SemiHardRule {
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();
  // Up to here, a pass over the row for each positive is faster than filling buckets.
  static constexpr int64_t kFewPositives = kLanes<F>;

 public:
  static double Count(const Classes& classes) { return classes.positive_pairs; }
  static int64_t MaxUsed(int64_t positives) { return 2 * positives; }

  HWY_NOINLINE TripletTerms Mine(const TripletRow<F> row) {
    // Each positive's negative. Its sample may be -1, to be found only if the triplet counts.
    answers_.resize(row.positives);
    if (row.positives <= kFewPositives) {
      for (int64_t i = 0; i < row.positives; ++i) {
        answers_[i] = {row.negatives.NearestBeyond(row.distances[i]), -1};
      }
    } else {
      buckets_.Fill(row.negatives, row.distances, row.positives);
      buckets_.Answer(row.distances, row.positives, answers_.data());
    }
    Neighbor<F> farthest{0, -1};
    double sum = 0;
    int64_t counted = 0;
    for (int64_t i = 0; i < row.positives; ++i) {
      Neighbor<F> negative = answers_[i];
      if (HWY_UNLIKELY(negative.distance == kInfinity)) {
        if (farthest.sample < 0) {
          farthest.distance = row.negatives.Farthest();
          farthest.sample = row.negatives.Find(farthest.distance);
        }
        negative = farthest;
      }
      const F term = row.margin + row.distances[i] - negative.distance;
      if (term <= 0) continue;
      if (negative.sample < 0) negative.sample = row.negatives.Find(negative.distance);
      sum += term;
      ++counted;
      row.slopes[row.samples[i]] += 1;
      row.slopes[negative.sample] -= 1;
    }
    return {sum, static_cast<double>(counted)};
  }

 private:
  NegativeBuckets<F> buckets_;
  Scratch<Neighbor<F>> answers_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
