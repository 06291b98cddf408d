// Which triplets each loss takes from an anchor's row. A rule has
//
//   Count(classes)       what the sum of the terms is divided by;
//   MostUsed(positives)  how many of an anchor's distances its terms can depend on;
//   Mine(row)            the sum of the anchor's terms. It adds their derivatives to `row.slopes`.
#if defined(NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#undef NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#else
#define NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <vector>

#include "cc/cpu/mining/anchors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
struct Neighbor {
  F distance;
  int64_t sample;
};

template <class F>
struct TripletRow {
  std::vector<Neighbor<F>>& positives;  // in the order of the input; a rule may reorder them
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
  static int64_t MostUsed(int64_t) { return 2; }

  HWY_INLINE TripletTerms Mine(const TripletRow<F>& row) const {
    Neighbor<F> positive{0, -1};
    for (const Neighbor<F>& other : row.positives) {
      if (other.distance > positive.distance) positive = other;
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
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();
  // Up to here, a pass over the row for each positive is faster than placing each negative.
  static constexpr int64_t kFewPositives = 2 * L;

 public:
  static double Count(const Classes& classes) { return classes.positive_pairs; }
  static int64_t MostUsed(int64_t positives) { return 2 * positives; }

  HWY_INLINE TripletTerms Mine(const TripletRow<F>& row) {
    TripletTerms terms;
    Neighbor<F> farthest{0, -1};
    // A negative's sample may be -1, to be found only if the triplet counts.
    const auto add = [&](Neighbor<F> positive, Neighbor<F> negative) HWY_ATTR {
      if (negative.distance == kInfinity) {
        if (farthest.sample < 0) {
          farthest.distance = row.negatives.Farthest();
          farthest.sample = row.negatives.Find(farthest.distance);
        }
        negative = farthest;
      }
      const F term = row.margin + positive.distance - negative.distance;
      if (term <= 0) return;
      terms.sum += term;
      terms.margin_slope += 1;
      row.slopes[positive.sample] += 1;
      row.slopes[negative.sample < 0 ? row.negatives.Find(negative.distance) : negative.sample] -=
          1;
    };
    if (static_cast<int64_t>(row.positives.size()) <= kFewPositives) {
      for (const Neighbor<F>& positive : row.positives) {
        add(positive, {row.negatives.NearestBeyond(positive.distance), -1});
      }
      return terms;
    }
    FillGaps(row);
    Neighbor<F> beyond{kInfinity, -1};
    for (int64_t i = row.positives.size(); i > 0; --i) {
      if (gap_distances_[i] < beyond.distance) beyond = {gap_distances_[i], gap_samples_[i]};
      add(row.positives[i - 1], beyond);
    }
    return terms;
  }

 private:
  // Sorts the positives, and finds the nearest negative in each gap between them. Gap i holds the
  // negatives that are farther than i positives.
  HWY_NOINLINE void FillGaps(const TripletRow<F>& row) {
    std::sort(row.positives.begin(), row.positives.end(),
              [](const Neighbor<F>& a, const Neighbor<F>& b) { return a.distance < b.distance; });
    const int64_t count = row.positives.size();
    int64_t size = L;
    while (size <= count) size *= 2;
    boundaries_.assign(size, kInfinity);
    for (int64_t i = 0; i < count; ++i) boundaries_[i] = row.positives[i].distance;

    // A binary search in every lane. Its first steps need so few boundaries that a register holds
    // them.
    const hn::RebindToSigned<Tag<F>> di;
    HWY_ALIGN F coarse_boundaries[L];
    for (int64_t i = 0; i < L; ++i) coarse_boundaries[i] = boundaries_[(i + 1) * (size / L) - 1];
    const Vec<F> coarse = hn::Load(d, coarse_boundaries);
    const F* const distances = row.negatives.distances;
    const int64_t padded_size = row.negatives.padded_size;
    gaps_.resize(padded_size);
    const auto advance = [&](auto gap, int64_t step, Vec<F> boundary, int64_t i) HWY_ATTR {
      const auto passed = hn::RebindMask(di, hn::Lt(boundary, hn::Load(d, distances + i)));
      return hn::Add(gap, hn::IfThenElseZero(passed, hn::Set(di, step)));
    };
    for (int64_t i = 0; i < padded_size; i += L) {
      auto gap = hn::Zero(di);
      HWY_UNROLL(4)
      for (int64_t step = L / 2; step > 0; step /= 2) {
        const auto lanes = hn::IndicesFromVec(d, hn::Add(gap, hn::Set(di, step - 1)));
        gap = advance(gap, step, hn::TableLookupLanes(coarse, lanes), i);
      }
      hn::Store(hn::ShiftLeftSame(gap, hwy::FloorLog2(size / L)), di, gaps_.data() + i);
    }
    for (int64_t step = size / L / 2; step > 0; step /= 2) {
      for (int64_t i = 0; i < padded_size; i += L) {
        const auto gap = hn::Load(di, gaps_.data() + i);
        const Vec<F> boundary = hn::GatherIndex(d, boundaries_.data() + step - 1, gap);
        hn::Store(advance(gap, step, boundary, i), di, gaps_.data() + i);
      }
    }

    gap_distances_.assign(count + 1, kInfinity);
    gap_samples_.resize(count + 1);
    F* const nearest = gap_distances_.data();
    int64_t* const samples = gap_samples_.data();
    for (int64_t i = 0; i < padded_size; ++i) {
      const int64_t gap = gaps_[i];
      // By arithmetic, since a branch would be mispredicted several times for each gap.
      samples[gap] += (i - samples[gap]) & -int64_t{distances[i] < nearest[gap]};
      nearest[gap] = std::min(nearest[gap], distances[i]);
    }
  }

  std::vector<F> boundaries_, gap_distances_;
  std::vector<int64_t> gap_samples_;
  Scratch<hwy::MakeSigned<F>> gaps_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_TRIPLET_RULES_INL_H_
