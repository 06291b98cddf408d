// The triplet losses: a rule picks triplets from each anchor's row, and those give edges.
#if defined(NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#undef NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#else
#define NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#endif

#include <memory>
#include <vector>

#include "cc/cpu/mining/edges-inl.h"
#include "cc/cpu/mining/triplet_rules-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core, class Rule>
class TripletLoss {
  using Metric = DistanceMetric<F, Core>;

 public:
  explicit TripletLoss(MiningBatch<Metric>& batch)
      : batch_(batch), count_(Rule::Count(batch.classes)) {}

  void Run() {
    const auto mine = [&](Range anchors) HWY_ATTR {
      ForEachAnchorBlock(batch_, anchors, [&]() HWY_ATTR { return Worker(*this); });
    };
    if (batch_.args.dx == nullptr) return mine({0, batch_.size});
    edges_ = std::make_unique<Edges<F, Core>>(batch_);
    const auto max_edges = [&](int64_t anchor) {
      return Rule::MaxUsed(batch_.classes.class_of[anchor].size() - 1);
    };
    edges_->Run(mine, max_edges);
  }

 private:
  class Worker {
   public:
    explicit Worker(TripletLoss& loss)
        : loss_(loss),
          batch_(loss.batch_),
          rows_(batch_),
          distances_(rows_.stride()),
          samples_(rows_.stride()),
          slopes_(rows_.stride()),
          working_(rows_.stride()) {}

    HWY_NOINLINE void Run(Range anchors) {
      rows_.Measure(anchors);
      F* const distances = distances_.data();
      int32_t* const samples = samples_.data();
      for (int64_t anchor = anchors.begin; anchor < anchors.end; ++anchor) {
        int64_t positives = 0;
        const Negatives<F> negatives = rows_.Split(anchor, [&](int64_t sample, F distance) {
          distances[positives] = distance;
          samples[positives] = sample;
          positives += sample != anchor;
        });
        Store(hn::Set(Tag<F>(), distances[0]), distances + positives);
        const TripletTerms terms =
            rule_.Mine({distances, samples, positives, negatives, batch_.margin, slopes_.data()});
        const double scale = batch_.weight(anchor) / loss_.count_;
        batch_.terms[anchor] = terms.sum / loss_.count_;
        batch_.margin_slopes[anchor] = terms.margin_slope * scale;
        if (!loss_.edges_) continue;
        F* const row = rows_.row(anchor);
        for (int64_t i = 0; i < positives; ++i) row[samples[i]] = distances[i];
        loss_.edges_->Take(anchor, row, slopes_.data(), scale, working_.data());
      }
    }

   private:
    TripletLoss& loss_;
    MiningBatch<Metric>& batch_;
    AnchorRows<Metric> rows_;
    Rule rule_;
    Scratch<F> distances_;  // of the anchor's positives, like the next
    Scratch<int32_t> samples_;
    std::vector<F> slopes_;
    Scratch<typename Edges<F, Core>::Index> working_;
  };

  MiningBatch<Metric>& batch_;
  const double count_;
  std::unique_ptr<Edges<F, Core>> edges_;  // if there is a gradient
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
