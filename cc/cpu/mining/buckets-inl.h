// Finds the nearest negative beyond each of many positives, in a few steps for each.
//
// The negatives that lie among the positives are dealt into *buckets* of equal width by distance,
// as in a counting sort. The answer for a positive is then in its own bucket or in the next one
// that is not empty, and those two usually fit one SIMD vector. Where many negatives crowd into a
// bucket, the search only takes more vectors, and never more than the whole row has.
#if defined(NORMOPS_CPU_MINING_BUCKETS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_BUCKETS_INL_H_
#undef NORMOPS_CPU_MINING_BUCKETS_INL_H_
#else
#define NORMOPS_CPU_MINING_BUCKETS_INL_H_
#endif

#include <algorithm>
#include <utility>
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
class NegativeBuckets {
  using Index = hwy::MakeSigned<F>;
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr hn::RebindToSigned<Tag<F>> di{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr F kInfinity = Negatives<F>::kInfinity;

 public:
  // `positives` has `count` distances, and repeats one of them up to a whole SIMD vector.
  HWY_NOINLINE void Fill(const Negatives<F>& negatives, const F* positives, int64_t count) {
    const auto [lowest, highest] = Extremes(positives, count);
    int64_t kept = Keep(negatives, lowest, highest);
    const auto [low, high] = Extremes(kept_distances_.data(), kept);
    // Of the negatives beyond all positives, only the nearest can be an answer.
    if (const F beyond = negatives.NearestBeyond(highest); beyond < kInfinity) {
      kept_distances_[kept] = beyond;
      kept_samples_[kept++] = negatives.Find(beyond);
    }
    // Buckets take time to make, which a few positives would not repay.
    last_bucket_ = std::min(kept / kMeanLoad, count * 32 / L);
    low_ = low < high ? low : 0;
    inverse_width_ = low < high ? std::min(last_bucket_ / (high - low), hwy::HighestValue<F>()) : 0;
    Sort(kept);
  }

  // Finds the negative of each positive. Among equal negatives it is the first sample, and
  // its distance is infinite if there is none.
  HWY_NOINLINE void Answer(const F* positives, int64_t count, Neighbor<F>* HWY_RESTRICT answers) {
    const F* const distances = distances_.data();
    const int32_t *const starts = starts_.data(), *const reaches = reaches_.data();
    buckets_.resize(RoundUp(count, L));
    for (int64_t i = 0; i < count; i += L) {
      hn::Store(BucketOf(Load(positives + i)), di, &buckets_[i]);
    }
    const V none = hn::Set(d, kInfinity);
    for (int64_t i = 0; i < count; ++i) {
      const V floor = hn::Set(d, positives[i]);
      const auto answer_from = [&](int64_t place) HWY_ATTR {
        const V all = Load(distances + place),
                beyond = hn::IfThenElse(hn::Gt(all, floor), all, none);
        const V lowest = hn::MinOfLanes(d, beyond);
        return Neighbor<F>{hn::GetLane(lowest),
                           samples_[place + hn::FindKnownFirstTrue(d, hn::Eq(beyond, lowest))]};
      };
      const int64_t begin = starts[buckets_[i]], end = reaches[buckets_[i]];
      Neighbor<F> answer = answer_from(begin);
      for (int64_t place = begin + L; HWY_UNLIKELY(place < end); place += L) {
        const Neighbor<F> other = answer_from(place);
        if (other.distance < answer.distance) answer = other;
      }
      answers[i] = answer;
    }
  }

 private:
  // Most buckets are nearly empty, but those at the peak of a bell curve hold three times the mean.
  static constexpr int64_t kMeanLoad = L >= 16 ? 2 : 1;

  HWY_INLINE static std::pair<F, F> Extremes(const F* values, int64_t count) {
    V lowest = hn::Set(d, kInfinity), highest = hn::Zero(d);
    for (int64_t i = 0; i < count; i += L) {
      lowest = hn::Min(lowest, Load(values + i));
      highest = hn::Max(highest, Load(values + i));
    }
    return {hn::ReduceMin(d, lowest), hn::ReduceMax(d, highest)};
  }

  // Lists the negatives in (lowest, highest], and pads the list by repeating its first.
  HWY_INLINE int64_t Keep(const Negatives<F>& negatives, F lowest, F highest) {
    kept_distances_.resize(negatives.padded_size + 2 * L);
    kept_samples_.resize(kept_distances_.size());
    F* const distances = kept_distances_.data();
    Index* const samples = kept_samples_.data();
    int64_t kept = 0;
    for (int64_t i = 0; i < negatives.padded_size; i += L) {
      const V row = Load(negatives.distances + i);
      const auto among = hn::And(hn::Gt(row, hn::Set(d, lowest)), hn::Le(row, hn::Set(d, highest)));
      Store(hn::Compress(row, among), distances + kept);
      hn::StoreU(hn::Compress(hn::Iota(di, i), hn::RebindMask(di, among)), di, samples + kept);
      kept += hn::CountTrue(d, among);
    }
    Store(hn::Set(d, kept > 0 ? distances[0] : 0), distances + kept);
    return kept;
  }

  // It never falls as the distance grows. A NaN, as from inf * 0, lands in the last bucket.
  HWY_INLINE auto BucketOf(V distances) const {
    const V place = hn::Mul(hn::Sub(distances, hn::Set(d, low_)), hn::Set(d, inverse_width_));
    const V last = hn::Set(d, last_bucket_);
    const auto bucket = hn::ConvertInRangeTo(
        di, hn::ZeroIfNegative(hn::IfThenElse(hn::Lt(place, last), place, last)));
    return hn::Min(bucket, hn::Set(di, last_bucket_));  // F may have rounded `last` up
  }

  // By bucket, and within one by sample.
  HWY_INLINE void Sort(int64_t count) {
    buckets_.resize(RoundUp(count, L));
    for (int64_t i = 0; i < count; i += L) {
      hn::Store(BucketOf(Load(&kept_distances_[i])), di, &buckets_[i]);
    }
    ranks_.resize(count);
    starts_.assign(last_bucket_ + 1, 0);
    reaches_.resize(last_bucket_ + 1);
    distances_.resize(count + L);
    samples_.resize(count + L);
    const Index* HWY_RESTRICT const buckets = buckets_.data();
    int32_t* HWY_RESTRICT const ranks = ranks_.data();
    int32_t* HWY_RESTRICT const starts = starts_.data();
    for (int64_t i = 0; i < count; ++i) ranks[i] = starts[buckets[i]]++;
    for (int32_t bucket = last_bucket_, end = count, reach = count; bucket >= 0; --bucket) {
      const int32_t size = starts[bucket];
      reaches_[bucket] = reach;
      reach = size > 0 ? end : reach;
      starts[bucket] = end -= size;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = starts[buckets[i]] + ranks[i];
      distances_[place] = kept_distances_[i];
      samples_[place] = kept_samples_[i];
    }
    Store(hn::Set(d, kInfinity), &distances_[count]);
    std::fill_n(&samples_[count], L, 0);
  }

  F low_ = 0, inverse_width_ = 0;
  int64_t last_bucket_ = 0;
  Scratch<F> kept_distances_, distances_;  // the second of each is sorted
  Scratch<Index> kept_samples_, samples_;
  Scratch<Index> buckets_;
  Scratch<int32_t> ranks_;  // of each kept negative, within its bucket
  // For each bucket: where it begins, and where the next one that is not empty ends.
  std::vector<int32_t> starts_, reaches_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_BUCKETS_INL_H_
