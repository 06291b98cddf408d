// Nearest neighbours: the reducer that keeps the k best of each query.
#include "cc/core/nearest.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/pairs/neighbors.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class Metric>
class NeighborWorker {
  using F = typename Metric::F;
  static constexpr Tag<F> d{};

 public:
  NeighborWorker(const NearestParts<F>& nearest, const ThreadPool& pool)
      : nearest_(nearest), pool_(pool), blocks_(nearest.args) {}

  void Run(const PairTask& task) {
    task_ = task;
    blocks_.LoadQueries(task);
    for (int64_t query = 0; query < task.queries.size(); ++query) {
      Heap(query).Clear();
      beyond_[query] = blocks_.metric.ScoreBeyond(Heap(query).bound());
    }
    ForEachBlock(task.keys, BlockKeys<F>(nearest_.args.length), pool_,
                 [&](Range keys) HWY_ATTR { blocks_.Sweep(keys, *this); });
  }

  HWY_INLINE void operator()(const PairTile<F>& tile) {
    for (int64_t row = 0, rows = tile.rows; row < rows; ++row) {
      const Vec<F> limit = hn::Set(d, beyond_[tile.query + row]);
      const auto far =
          hn::And(hn::Ge(tile.Scores(row, 0), limit), hn::Ge(tile.Scores(row, kLanes<F>), limit));
      if (HWY_UNLIKELY(!hn::AllTrue(d, far))) OfferRow(tile, row);
    }
  }

 private:
  Nearest<F> Heap(int64_t query) const {
    return nearest_.At(task_.part, task_.queries.begin + query);
  }

  // Keys come in ascending order, so a tie with the heap's bound loses.
  HWY_NOINLINE void OfferRow(const PairTile<F>& tile, int64_t row) {
    const int64_t query = tile.query + row;
    const int64_t own_key = nearest_.args.exclude_self ? task_.queries.begin + query : -1;
    const Nearest<F> heap = Heap(query);
    for (int64_t column = 0; column < tile.columns; column += kLanes<F>) {
      const auto near = hn::AndNot(hn::Ge(tile.Scores(row, column), hn::Set(d, beyond_[query])),
                                   tile.Inside(column));
      if (hn::AllFalse(d, near)) continue;
      F distances[kLanes<F>];
      Store(blocks_.metric.Distances(tile, row, column), distances);
      ForEachLane<F>(near, [&](int64_t lane) HWY_ATTR {
        const int64_t key = tile.keys->first() + tile.key + column + lane;
        if (key != own_key) heap.Offer(distances[lane], key);
      });
    }
    beyond_[query] = blocks_.metric.ScoreBeyond(heap.bound());
  }

  const NearestParts<F>& nearest_;
  const ThreadPool& pool_;
  BlockPair<Metric> blocks_;
  PairTask task_;
  F beyond_[kMaxBlockQueries];  // for each query, the score from which on a key cannot get in
};

template <class F>
void NeighborsIn(const NeighborArgs& args, const ThreadPool& pool) {
  // Few and long parts, since each must fill its heaps anew.
  const PairPlan<F> plan(args, 256 * args.k, 2, pool);
  NearestParts<F> nearest{args, plan.parts};
  Scratch<F> spare_distances(nearest.spare_size());
  Scratch<int64_t> spare_indices(nearest.spare_size());
  nearest.spare_distances = spare_distances.data();
  nearest.spare_indices = spare_indices.data();

  VisitMetric(args.metric, [&](auto core) {
    using Worker = NeighborWorker<DistanceMetric<F, decltype(core)>>;
    ForEachTask(args, plan, pool, [&]() HWY_ATTR { return Worker(nearest, pool); });
  });

  const Partition queries(args.x_rows, CeilDiv(4096, args.k), 1);
  ParallelFor(pool, plan.threads, queries.parts(), [&](int64_t part) {
    for (int64_t query = queries.begin(part); query < queries.begin(part + 1); ++query)
      nearest.Finish(query);
  });
}

void Neighbors(const NeighborArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) { NeighborsIn<decltype(compute)>(args, pool); });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Neighbors);
template <>
void Run(const NeighborArgs& args, const ThreadPool& pool) {
  assert(args.batch == 1 && 1 <= args.k && args.k <= args.y_rows - args.exclude_self);
  if (args.has_pairs()) HWY_DYNAMIC_DISPATCH(Neighbors)(args, pool);
}

}  // namespace normops::cpu
#endif
