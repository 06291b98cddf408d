// A round's edges where they are few: a list for each anchor.
#if defined(NORMOPS_CPU_MINING_EDGE_LISTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_EDGE_LISTS_INL_H_
#undef NORMOPS_CPU_MINING_EDGE_LISTS_INL_H_
#else
#define NORMOPS_CPU_MINING_EDGE_LISTS_INL_H_
#endif

#include <algorithm>
#include <utility>
#include <vector>

#include "cc/cpu/mining/pull_totals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
class EdgeLists {
  using Batch = MiningBatch<DistanceMetric<F, Core>>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // So many edges are summed in F.
  static constexpr int64_t kChainEdges = 64;

 public:
  using Index = hwy::MakeSigned<F>;

  EdgeLists(const Batch& batch, PullTotals<F, Core>& totals)
      : batch_(batch),
        totals_(totals),
        share_size_(RoundUp(std::max<int64_t>(CeilDiv(batch.size, kManyThreads), 64), kMaxLanes)),
        shares_(CeilDiv(batch.size, share_size_)) {}

  // `max_edges(anchor)` bounds the edges of one.
  template <class Bound>
  void Start(Range round, Bound max_edges) {
    round_ = round;
    cuts_.clear();
    int64_t room = 0;
    for (int64_t anchor = round.begin; anchor < round.end; ++anchor) {
      cuts_.insert(cuts_.end(), shares_ + 1, room);
      room += RoundUp(max_edges(anchor), L);
    }
    edges_.clear();  // so that growing copies nothing
    edges_.resize(room);
  }

  HWY_NOINLINE void Take(int64_t anchor, F* distances, F* slopes, F scale, Index* samples) {
    const hn::RebindToSigned<Tag<F>> di;
    int64_t* const cuts = Cuts(anchor);
    int64_t count = 0;
    for (int64_t share = 0; share < shares_; ++share) {
      // Both rows are compacted in place, which never gets ahead of the reading.
      for (int64_t i = Share(share).begin, end = Share(share).end; i < end; i += L) {
        const Vec<F> slope = Load(slopes + i);
        const auto used = hn::Ne(slope, hn::Zero(d));
        if (hn::AllFalse(d, used)) continue;
        Store(hn::Zero(d), slopes + i);
        Store(hn::IfThenElseZero(hn::FirstN(d, hn::CountTrue(d, used)), hn::Compress(slope, used)),
              slopes + count);
        Store(hn::Compress(Load(distances + i), used), distances + count);
        hn::StoreU(hn::Compress(hn::Iota(di, i), hn::RebindMask(di, used)), di, samples + count);
        count += hn::CountTrue(d, used);
      }
      cuts[share + 1] = cuts[0] + count;
    }
    assert(cuts[shares_] <=
           (anchor + 1 < round_.end ? Cuts(anchor + 1)[0] : int64_t(edges_.size())));
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) slopes[i] = slopes[i] * scale * Core::Slope(distances[i]);
    for (int64_t i = 0; i < count; i += L) {
      hn::StoreInterleaved2(hn::LoadU(di, samples + i), hn::BitCast(di, Load(slopes + i)), di,
                            &edges_[cuts[0] + i].sample);
      Store(hn::Zero(d), slopes + i);
    }
  }

  int64_t count() {
    int64_t edges = 0;
    for (int64_t anchor = round_.begin; anchor < round_.end; ++anchor) edges += List(anchor).size();
    return edges;
  }

  // `density` is the share of the round's pairs that are edges.
  void Pull(double density) {
    density_ = density;
    const RowBlocks blocks(round_, batch_.threads);
    ParallelFor(batch_.pool, batch_.threads, blocks.count(),
                [&](int64_t i) HWY_ATTR { PullOnAnchors(blocks[i]); });
    RunWorkers(batch_.pool, batch_.threads, shares_, [&](TaskQueue& queue) HWY_ATTR {
      for (Scratch<Edge> reversed; !queue.empty(); queue.pop()) {
        PullOnOtherEnds(queue.front(), reversed);
      }
    });
  }

 private:
  struct Edge {
    Index sample;
    F weight;
  };
  static constexpr int64_t kEdgesInALine = 64 / sizeof(Edge);

  // A *share* of the samples is one task's, when the edges pull on their other ends.
  Range Share(int64_t share) const {
    return {share * share_size_, std::min((share + 1) * share_size_, batch_.size)};
  }
  // An anchor's edges ascend by sample. This says where those of each share begin, and the last
  // end.
  int64_t* Cuts(int64_t anchor) { return &cuts_[(anchor - round_.begin) * (shares_ + 1)]; }
  Range List(int64_t anchor) { return {Cuts(anchor)[0], Cuts(anchor)[shares_]}; }

  void PullOnAnchors(Range anchors) {
    Range lists[kBlockAnchors];
    for (int64_t i = 0; i < anchors.size(); ++i) lists[i] = List(anchors.begin + i);
    PullByLists(anchors, lists, edges_.data(), {0, batch_.size});
  }

  HWY_NOINLINE void PullOnOtherEnds(int64_t share, Scratch<Edge>& reversed) {
    const Range owned = Share(share);
    const Edge* const edges = edges_.data();
    const auto for_each_edge = [&](auto visit) {
      for (int64_t anchor = round_.begin; anchor < round_.end; ++anchor) {
        const int64_t* const ahead = Cuts(std::min(anchor + 4, round_.end - 1)) + share;
        for (int64_t e = ahead[0]; e < ahead[1]; e += kEdgesInALine) Prefetch(edges, e);
        const int64_t* const cuts = Cuts(anchor) + share;
        for (int64_t e = cuts[0], end = cuts[1]; e < end; ++e) visit(anchor, edges[e]);
      }
    };
    // A counting sort by that end.
    std::vector<Range> lists(owned.size());
    for_each_edge([&](int64_t, Edge edge) { ++lists[edge.sample - owned.begin].end; });
    int64_t total = 0;
    for (Range& list : lists) total += std::exchange(list, {total, total}).end;
    reversed.resize(total);
    for_each_edge([&](Index anchor, Edge edge) {
      reversed[lists[edge.sample - owned.begin].end++] = {anchor, edge.weight};
    });
    PullByLists(owned, lists.data(), reversed.data(), round_);
  }

  // Adds the pulls on `samples`, each of which has a list of `edges` to some of `others`. All take
  // their edges to one window of the others in turn, so that those points are still in cache.
  HWY_NOINLINE void PullByLists(Range samples, Range* lists, const Edge* edges, Range others) {
    // So many of the others hold about half a chain of one sample's edges.
    const int64_t window =
        density_ * others.size() < kChainEdges ? others.size() : 0.5 * kChainEdges / density_;
    for (int64_t begin = others.begin; begin < others.end; begin += window) {
      for (int64_t i = 0; i < samples.size(); ++i) {
        const int64_t ahead = lists[i + 2 < samples.size() ? i + 2 : 0].begin;
        for (int64_t e = 0; e < kChainEdges * 3 / 4; e += kEdgesInALine) Prefetch(edges, ahead + e);
        for (int64_t count = kChainEdges; count == kChainEdges; lists[i].begin += count) {
          const Edge* const first = edges + lists[i].begin;
          const int64_t max_count = std::min(lists[i].size(), kChainEdges);
          for (count = 0; count < max_count && first[count].sample < begin + window;) ++count;
          if (count > 0) PullChain(samples.begin + i, first, count);
        }
      }
    }
  }

  HWY_INLINE void PullChain(int64_t sample, const Edge* edges, int64_t count) {
    constexpr int kWidest = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 4;
    const int64_t length = batch_.args.length;
    const F* const points = batch_.points.row(0);
    DoubleSum<F>* const totals = totals_.Of(sample);
    const auto add = [&](auto width, auto at) HWY_ATTR {
      constexpr int kWidth = decltype(width)::value;
      auto sums = Vecs<F, kWidth>::Zero(), own = sums;
      HWY_UNROLL(8)
      for (int k = 0; k < kWidth; ++k) own[k] = at.Load(points + sample * length + k * L);
      for (int64_t e = 0; e < count; ++e) {
        const F* const other = points + edges[e].sample * length;
        const Vec<F> weight = hn::Set(d, edges[e].weight);
        HWY_UNROLL(8)
        for (int k = 0; k < kWidth; ++k) {
          sums[k] = hn::MulAdd(weight, hn::Sub(own[k], at.Load(other + k * L)), sums[k]);
        }
      }
      HWY_UNROLL(8)
      for (int k = 0; k < kWidth; ++k) totals[at.offset / L + k].Add(sums[k]);
    };
    int64_t c = 0;
    for (; c + kWidest * L <= length; c += kWidest * L) {
      add(std::integral_constant<int, kWidest>(), Whole{c});
    }
    for (; c + 2 * L <= length; c += 2 * L) add(std::integral_constant<int, 2>(), Whole{c});
    for (; c < length; c += L) add(std::integral_constant<int, 1>(), Partial{c, length - c});
  }

  const Batch& batch_;
  PullTotals<F, Core>& totals_;
  const int64_t share_size_, shares_;
  Range round_{0, 0};
  double density_ = 0;
  Scratch<Edge> edges_;
  std::vector<int64_t> cuts_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_EDGE_LISTS_INL_H_
