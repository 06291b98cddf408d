// The gradient of a triplet loss. A triplet touches two distances, so that is a list of *edges*,
// and takes no second pass over the pairs.
//
// An edge pulls on both of its ends. Once a *round* of anchors has been mined, each sample's pulls
// are added by one thread, in the order of the other ends, so that no sum depends on the threads.
#if defined(NORMOPS_CPU_MINING_EDGES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_EDGES_INL_H_
#undef NORMOPS_CPU_MINING_EDGES_INL_H_
#else
#define NORMOPS_CPU_MINING_EDGES_INL_H_
#endif

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "cc/cpu/mining/anchors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
class Edges {
  using Batch = MiningBatch<DistanceMetric<F, Core>>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // A round has about so many edges at most, which bounds the memory.
  static constexpr int64_t kRoundEdges = 1 << 20;
  // It has a multiple of so many anchors, which gives each of many threads a tile of them.
  static constexpr int64_t kRoundStep = kManyThreads * kTileRows;
  // So many edges are summed in F.
  static constexpr int64_t kChainEdges = 64;
  // Where more than this share of a round's pairs are edges, it is faster to visit all pairs.
  static constexpr double kLeastDensity = 0.35;

 public:
  using Index = hwy::MakeSigned<F>;

  explicit Edges(const Batch& batch)
      : batch_(batch),
        row_vectors_(CeilDiv(batch.args.length, L)),
        share_size_(RoundUp(std::max<int64_t>(CeilDiv(batch.size, kManyThreads), 64), kMaxLanes)),
        shares_(CeilDiv(batch.size, share_size_)),
        pulls_(batch.size * row_vectors_) {
    for (DoubleSum<F>& pull : pulls_) pull.Clear();
  }

  // The anchors that come next. `most_edges(anchor)` bounds the edges of one.
  template <class Bound>
  Range StartRound(Bound most_edges) {
    cuts_.clear();
    int64_t room = 0;
    for (round_.begin = round_.end;
         round_.end < batch_.size && (room < kRoundEdges || round_.size() % kRoundStep != 0);) {
      cuts_.insert(cuts_.end(), shares_ + 1, room);
      room += most_edges(round_.end++);
    }
    edges_.resize(room);
    return round_;
  }

  // Turns an anchor's slopes that are not 0 into its edges. It clears them, and spoils `distances`.
  // `samples` is working memory as long as a row.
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
    Edge* const edges = edges_.data() + cuts[0];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      edges[i].sample = samples[i];
      edges[i].weight = slopes[i] * scale * Core::Slope(distances[i]);
      slopes[i] = 0;
    }
  }

  // Adds the round's pulls. After the last round, it stores the gradient.
  void FinishRound() {
    std::vector<Range> lists;
    int64_t edges = 0;
    for (int64_t anchor = round_.begin; anchor < round_.end; ++anchor) {
      edges += lists.emplace_back(Range{Cuts(anchor)[0], Cuts(anchor)[shares_]}).size();
    }
    density_ = 1.0 * edges / round_.size() / batch_.size;
    const Partition parts(round_.size(),
                          std::clamp<int64_t>(round_.size() / batch_.threads, 1, kBlockAnchors), 1);
    ParallelFor(batch_.pool, batch_.threads, parts.parts(), [&](int64_t i) HWY_ATTR {
      const Range anchors{round_.begin + parts.begin(i), round_.begin + parts.begin(i + 1)};
      PullOnAnchors(anchors, &lists[parts.begin(i)]);
    });
    RunWorkers(batch_.pool, batch_.threads, shares_, [&](TaskQueue& queue) HWY_ATTR {
      for (Scratch<Edge> reversed; !queue.empty(); queue.pop()) {
        PullOnOtherEnds(queue.front(), reversed);
      }
    });
  }

 private:
  struct Edge {
    int32_t sample;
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

  HWY_NOINLINE void PullOnAnchors(Range anchors, Range* lists) {
    const Range all{0, batch_.size};
    if (density_ < kLeastDensity) return PullByLists(anchors, lists, edges_.data(), all);
    PullByMatrix(anchors, all, [&](F* weights, int64_t stride) {
      for (int64_t i = 0; i < anchors.size(); ++i, weights += stride) {
        for (int64_t e = lists[i].begin; e < lists[i].end; ++e)
          weights[edges_[e].sample] = edges_[e].weight;
      }
    });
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
    if (density_ < kLeastDensity) {  // a counting sort by that end
      std::vector<Range> lists(owned.size());
      for_each_edge([&](int64_t, Edge edge) { ++lists[edge.sample - owned.begin].end; });
      int64_t total = 0;
      for (Range& list : lists) total += std::exchange(list, {total, total}).end;
      reversed.resize(total);
      for_each_edge([&](int32_t anchor, Edge edge) {
        reversed[lists[edge.sample - owned.begin].end++] = {anchor, edge.weight};
      });
      PullByLists(owned, lists.data(), reversed.data(), round_);
    } else {
      PullByMatrix(owned, round_, [&](F* weights, int64_t stride) {
        for_each_edge([=, first = round_.begin](int64_t anchor, Edge edge) {
          weights[(edge.sample - owned.begin) * stride + anchor - first] = edge.weight;
        });
      });
    }
    for (int64_t i = owned.begin; round_.end == batch_.size && i < owned.end; ++i) StoreGradient(i);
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
          const int64_t most = std::min(lists[i].size(), kChainEdges);
          for (count = 0; count < most && first[count].sample < begin + window;) ++count;
          if (count > 0) PullChain(samples.begin + i, first, count);
        }
      }
    }
  }

  // The same through a matrix of all their weights, which fill(matrix, stride) puts the edges in.
  template <class Fill>
  HWY_INLINE void PullByMatrix(Range samples, Range others, Fill fill) {
    const int64_t length = batch_.args.length, stride = others.size() + kMaxLanes;
    Scratch<F> weights(samples.size() * stride, 0), pulls(kPullRows * length);
    fill(weights.data(), stride);
    const auto puller = std::make_unique<Puller<F>>();
    ForEachBlock(samples, kPullRows, batch_.pool, [&](Range rows) HWY_ATTR {
      const PullBlock<F> block{batch_.points.row(rows.begin),
                               batch_.points.row(others.begin),
                               &weights[(rows.begin - samples.begin) * stride],
                               rows.size(),
                               others.size(),
                               length,
                               stride,
                               pulls.data()};
      for (int64_t column = 0; column < length; column += kPullColumns) puller->Run(block, column);
      for (int64_t i = 0; i < rows.size(); ++i) {
        ForEachVec<F>(i * length, length, [&](auto at, int64_t c) HWY_ATTR {
          pulls_[(rows.begin + i) * row_vectors_ + c / L].Add(at.Load(pulls.data()));
        });
      }
    });
  }

  HWY_INLINE void PullChain(int64_t sample, const Edge* edges, int64_t count) {
    constexpr int kWidest = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 8 : 4;
    const int64_t length = batch_.args.length;
    const F* const points = batch_.points.row(0);
    DoubleSum<F>* const totals = pulls_.data() + sample * row_vectors_;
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
    for (; c + kWidest * L <= length; c += kWidest * L)
      add(std::integral_constant<int, kWidest>(), Whole{c});
    for (; c + 2 * L <= length; c += 2 * L) add(std::integral_constant<int, 2>(), Whole{c});
    for (; c < length; c += L) add(std::integral_constant<int, 1>(), Partial{c, length - c});
  }

  HWY_INLINE void StoreGradient(int64_t sample) {
    const int64_t length = batch_.args.length;
    F* const dx = batch_.dx(sample);
    ForEachVec<F>(0, length, [&](auto at, int64_t c) HWY_ATTR {
      at.Store(pulls_[sample * row_vectors_ + c / L].Lanes(), dx);
    });
    if constexpr (Core::kOnDirections) batch_.points.ThroughNormalization(sample, dx);
  }

  const Batch& batch_;
  const int64_t row_vectors_, share_size_, shares_;
  Scratch<DoubleSum<F>> pulls_;  // on each sample
  Range round_{0, 0};
  double density_ = 0;
  Scratch<Edge> edges_;  // of the round
  std::vector<int64_t> cuts_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_EDGES_INL_H_
