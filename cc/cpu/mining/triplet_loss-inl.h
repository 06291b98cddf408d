// The triplet losses. A triplet's gradient touches two distances, so the gradient is a list of
// *edges*, and takes no second pass over the pairs.
//
// An edge pulls on both of its ends. Its anchor's thread adds the one pull at once. The other is
// added afterwards by the thread that owns that sample, in the order of the anchors, so that no sum
// depends on the threads.
#if defined(NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#undef NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#else
#define NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
#endif

#include <algorithm>
#include <vector>

#include "cc/cpu/mining/triplet_rules-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core, class Rule>
class TripletLoss {
  using Metric = DistanceMetric<F, Core>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // The anchors are taken in rounds of at most this many edges, which bounds the memory.
  static constexpr int64_t kRoundEdges = 1 << 20;

 public:
  explicit TripletLoss(MiningBatch<Metric>& batch)
      : batch_(batch),
        count_(Rule::Count(batch.classes)),
        row_vectors_(batch.args.dx ? CeilDiv(batch.args.length, L) : 0),
        pulls_(batch.size * row_vectors_),
        edges_of_(batch.size) {}

  void Run() {
    for (DoubleSum<F>& pull : pulls_) pull.Clear();
    for (Range round{0, 0}; round.begin < batch_.size; round.begin = round.end) {
      int64_t edges = 0;
      while (round.end < batch_.size &&
             (edges < kRoundEdges || round.size() % kBlockAnchors != 0)) {
        edges_of_[round.end] = {edges, edges};
        edges += Rule::MostUsed(batch_.classes.class_of[round.end++].size() - 1);
      }
      edges_.resize(edges);
      ForEachAnchorBlock(batch_, round, [&]() HWY_ATTR { return Worker(*this); });
      if (batch_.args.dx) PullOnOtherEnds(round);
    }
  }

 private:
  struct Edge {
    int32_t sample;
    F weight;
  };

  class Worker {
   public:
    explicit Worker(TripletLoss& loss)
        : loss_(loss), batch_(loss.batch_), rows_(batch_), slopes_(rows_.stride()) {}

    HWY_NOINLINE void Run(Range anchors) {
      rows_.Measure(anchors);
      for (int64_t anchor = anchors.begin; anchor < anchors.end; ++anchor) {
        positives_.clear();
        const Negatives<F> negatives = rows_.Split(anchor, [&](int64_t sample, F distance) {
          if (sample != anchor) positives_.push_back({distance, sample});
        });
        const TripletTerms terms =
            rule_.Mine({positives_, negatives, batch_.margin, slopes_.data()});
        const double scale = batch_.weight(anchor) / loss_.count_;
        batch_.terms[anchor] = terms.sum / loss_.count_;
        batch_.margin_slopes[anchor] = terms.margin_slope * scale;
        if (batch_.args.dx && terms.sum != 0) TakeEdges(anchor, scale);
      }
    }

   private:
    // Turns the slopes that are not 0 into edges, in ascending order, and clears them.
    HWY_INLINE void TakeEdges(int64_t anchor, F scale) {
      F* const distances = rows_.row(anchor);
      for (const Neighbor<F>& positive : positives_) distances[positive.sample] = positive.distance;
      Range& edges = loss_.edges_of_[anchor];
      for (int64_t i = 0; i < batch_.size; i += L) {
        ForEachLane<F>(hn::Ne(Load(&slopes_[i]), hn::Zero(d)), [&](int64_t lane) HWY_ATTR {
          const int32_t sample = i + lane;
          loss_.edges_[edges.end++] = {sample,
                                       slopes_[sample] * scale * Core::Slope(distances[sample])};
          slopes_[sample] = 0;
        });
      }
      assert(edges.size() <= Rule::MostUsed(positives_.size()));
      loss_.Pull(anchor, loss_.edges_.data() + edges.begin, edges.size());
    }

    TripletLoss& loss_;
    MiningBatch<Metric>& batch_;
    AnchorRows<Metric> rows_;
    Rule rule_;
    std::vector<Neighbor<F>> positives_;
    std::vector<F> slopes_;
  };

  // Adds the pulls of these edges' samples on `sample`.
  HWY_NOINLINE void Pull(int64_t sample, const Edge* edges, int64_t count) {
    constexpr int64_t kChainEdges = 64;
    const int64_t length = batch_.args.length;
    const F *const points = batch_.points.row(0), *const own = points + sample * length;
    DoubleSum<F>* const totals = pulls_.data() + sample * row_vectors_;
    const auto add = [&](auto width, int64_t c, Range chain, auto at) HWY_ATTR {
      constexpr int kWidth = decltype(width)::value;
      auto sums = Vecs<F, kWidth>::Zero();
      for (int64_t e = chain.begin; e < chain.end; ++e) {
        const F* const other = points + edges[e].sample * length;
        HWY_UNROLL(4)
        for (int k = 0; k < kWidth; ++k) {
          const Vec<F> difference = hn::Sub(at.Load(own + k * L), at.Load(other + k * L));
          sums[k] = hn::MulAdd(hn::Set(d, edges[e].weight), difference, sums[k]);
        }
      }
      HWY_UNROLL(4)
      for (int k = 0; k < kWidth; ++k) totals[c / L + k].Add(sums[k]);
    };
    for (int64_t first = 0; first < count; first += kChainEdges) {
      const Range chain{first, std::min(first + kChainEdges, count)};
      int64_t c = 0;
      for (; c + 4 * L <= length; c += 4 * L)
        add(std::integral_constant<int, 4>(), c, chain, Whole{c});
      for (; c < length; c += L)
        add(std::integral_constant<int, 1>(), c, chain, Partial{c, length - c});
    }
  }

  // A task owns a range of samples. It sorts the round's edges that end there by their end.
  void PullOnOtherEnds(Range round) {
    const int64_t tasks = std::clamp<int64_t>(edges_.size() / (16 << 10), batch_.threads, 64);
    const Partition owners(batch_.size, CeilDiv(batch_.size, tasks), 1);
    ParallelFor(batch_.pool, batch_.threads, owners.parts(), [&](int64_t part) HWY_ATTR {
      const Range owned = owners[part];
      const auto for_each_edge = [&](auto visit) {
        for (int64_t anchor = round.begin; anchor < round.end; ++anchor) {
          const Edge* edge = edges_.data() + edges_of_[anchor].begin;
          const Edge* const end = edges_.data() + edges_of_[anchor].end;
          edge = std::partition_point(edge, end,
                                      [&](const Edge& e) { return e.sample < owned.begin; });
          for (; edge < end && edge->sample < owned.end; ++edge) visit(anchor, *edge);
        }
      };
      std::vector<int64_t> ends(owned.size() + 1);
      for_each_edge([&](int64_t, Edge edge) { ++ends[edge.sample - owned.begin + 1]; });
      std::partial_sum(ends.begin(), ends.end(), ends.begin());
      Scratch<Edge> reversed(ends.back());
      for_each_edge([&](int32_t anchor, Edge edge) {
        reversed[ends[edge.sample - owned.begin]++] = {anchor, edge.weight};
      });
      for (int64_t i = 0, begin = 0; i < owned.size(); begin = ends[i++]) {
        Pull(owned.begin + i, reversed.data() + begin, ends[i] - begin);
        if (round.end == batch_.size) StoreGradient(owned.begin + i);
      }
    });
  }

  HWY_INLINE void StoreGradient(int64_t sample) {
    const int64_t length = batch_.args.length;
    F* const dx = batch_.dx(sample);
    ForEachVec<F>(0, length, [&](auto at, int64_t c) HWY_ATTR {
      at.Store(pulls_[sample * row_vectors_ + c / L].Lanes(), dx);
    });
    if constexpr (Core::kOnDirections) batch_.points.ThroughNormalization(sample, dx);
  }

  MiningBatch<Metric>& batch_;
  const double count_;
  const int64_t row_vectors_;
  Scratch<DoubleSum<F>> pulls_;  // on each sample
  Scratch<Edge> edges_;          // of this round
  std::vector<Range> edges_of_;  // each anchor's, in edges_
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_TRIPLET_LOSS_INL_H_
