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

#include "cc/cpu/mining/edge_lists-inl.h"
#include "cc/cpu/mining/edge_matrix-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
class Edges {
  using Batch = MiningBatch<DistanceMetric<F, Core>>;
  // A round has about so many edges at most, which bounds the memory.
  static constexpr int64_t kRoundEdges = 1 << 20;
  // It has a multiple of so many anchors, which gives each of many threads a tile of them.
  static constexpr int64_t kRoundStep = kManyThreads * kTileRows;
  // Where more than this share of a round's pairs are edges, it is faster to visit all pairs.
  static constexpr double kMinDensity = 0.35;

 public:
  using Index = typename EdgeLists<F, Core>::Index;

  explicit Edges(const Batch& batch)
      : batch_(batch), totals_(batch), lists_(batch, totals_), matrix_(batch, totals_) {}

  // Makes the gradient. `mine(anchors)` must call Take for each of those anchors, and
  // `max_edges(anchor)` bounds the edges of one.
  template <class Mine, class Bound>
  void Run(Mine mine, Bound max_edges) {
    const int64_t size = batch_.size;
    density_ = 1.0 * max_edges(0) / size;
    for (Range round{0, 0}; round.end < size;) {
      // A bound says little about the density, so a matrix that rests on it is kept short.
      int64_t room = round.end == 0 && is_dense() ? 1 : kRoundEdges;
      for (round.begin = round.end; round.end < size && (room > 0 || round.size() % kRoundStep);) {
        room -= is_dense() ? size : max_edges(round.end);
        ++round.end;
      }
      const double pairs = 1.0 * round.size() * size;
      if (is_dense()) {
        matrix_.Start(round);
        mine(round);
        density_ = matrix_.count() / pairs;
        matrix_.Pull();
      } else {
        lists_.Start(round, max_edges);
        mine(round);
        density_ = lists_.count() / pairs;
        lists_.Pull(density_);
      }
    }
    const Partition parts(size, 256, 1);
    ParallelFor(batch_.pool, batch_.threads, parts.parts(),
                [&](int64_t i) HWY_ATTR { totals_.StoreGradients(parts[i]); });
  }

  // Turns an anchor's slopes that are not 0 into its edges. It clears them, and overwrites
  // `distances`. `samples` is working memory as long as a row.
  HWY_INLINE void Take(int64_t anchor, F* distances, F* slopes, F scale, Index* samples) {
    if (is_dense()) return matrix_.Take(anchor, distances, slopes, scale);
    lists_.Take(anchor, distances, slopes, scale, samples);
  }

 private:
  bool is_dense() const { return density_ >= kMinDensity; }

  const Batch& batch_;
  PullTotals<F, Core> totals_;
  EdgeLists<F, Core> lists_;
  EdgeMatrix<F, Core> matrix_;
  double density_ = 0;  // of the last round, which the next is expected to have too
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_EDGES_INL_H_
