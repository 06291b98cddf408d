// The gradient of a triplet loss while it is being added up: the sum of the pulls on each sample.
#if defined(NORMOPS_CPU_MINING_PULL_TOTALS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_PULL_TOTALS_INL_H_
#undef NORMOPS_CPU_MINING_PULL_TOTALS_INL_H_
#else
#define NORMOPS_CPU_MINING_PULL_TOTALS_INL_H_
#endif

#include "cc/cpu/mining/anchors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
class PullTotals {
  using Batch = MiningBatch<DistanceMetric<F, Core>>;

 public:
  explicit PullTotals(const Batch& batch)
      : batch_(batch),
        row_vectors_(CeilDiv(batch.args.length, kLanes<F>)),
        totals_(batch.size * row_vectors_) {
    for (DoubleSum<F>& total : totals_) total.Clear();
  }

  // One sum for each SIMD vector of the sample's coordinates.
  DoubleSum<F>* Of(int64_t sample) { return totals_.data() + sample * row_vectors_; }

  HWY_NOINLINE void StoreGradients(Range samples) {
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      F* const dx = batch_.dx(sample);
      ForEachVec<F>(0, batch_.args.length, [&](auto at, int64_t c) HWY_ATTR {
        at.Store(Of(sample)[c / kLanes<F>].Lanes(), dx);
      });
      if constexpr (Core::kOnDirections) batch_.points.ThroughNormalization(sample, dx);
    }
  }

 private:
  const Batch& batch_;
  const int64_t row_vectors_;
  Scratch<DoubleSum<F>> totals_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_PULL_TOTALS_INL_H_
