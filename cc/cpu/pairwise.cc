// Pairwise distances, which keep all that the tile loop gives, and nearest neighbours, which
// select.
#include <cstring>

#include "cc/core/nearest.h"
#include "cc/core/pair_rules.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/pairwise.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/point_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
void PairwiseIn(const PairwiseArgs& args, const ThreadPool& pool) {
  ForEachDistance(args, PointPlan<F>(args, 1, pool.threads), pool,
                  [&](int64_t, int64_t query, int64_t key, const F* distances, int64_t count) {
                    std::copy_n(distances, count,
                                static_cast<F*>(args.out) + query * args.y_rows + key);
                  });
}

template <class F>
void NeighborsIn(const NeighborArgs& args, const ThreadPool& pool) {
  // A part much shorter than this would spend its time filling heaps.
  const PointPlan<F> plan(args, 256 * args.k, pool.threads);
  NearestParts<F> nearest{args, plan.parts};
  std::vector<F> spare_distances(nearest.spare_size());
  std::vector<int64_t> spare_indices(nearest.spare_size());
  nearest.spare_distances = spare_distances.data();
  nearest.spare_indices = spare_indices.data();

  const auto select = [&](int64_t part, int64_t query, int64_t first, const F* distances,
                          int64_t count) HWY_ATTR {
    const Tag<F> d;
    const Nearest<F> heap = nearest.At(part, query);
    if (first == part * plan.part_keys) heap.Clear();
    for (int64_t i = 0; i < count; i += kLanes<F>) {
      // Keys come in ascending order, so a tie with the bound loses.
      if (HWY_LIKELY(hn::AllTrue(d, hn::Ge(Load(distances + i), hn::Set(d, heap.bound())))))
        continue;
      for (int64_t j = i; j < std::min(i + kLanes<F>, count); ++j) {
        if (!args.exclude_self || first + j != query) heap.Offer(distances[j], first + j);
      }
    }
  };
  ForEachDistance(args, plan, pool, select);

  const Partition queries(args.x_rows, CeilDiv(4096, args.k), 1);
  ParallelFor(pool, plan.threads, queries.parts(), [&](int64_t part) {
    for (int64_t query = queries.begin(part); query < queries.begin(part + 1); ++query)
      nearest.Finish(query);
  });
}

void Pairwise(const PairwiseArgs& args, const ThreadPool& pool) {
  args.dtype == DType::kFloat64 ? PairwiseIn<double>(args, pool) : PairwiseIn<float>(args, pool);
}

void Neighbors(const NeighborArgs& args, const ThreadPool& pool) {
  args.dtype == DType::kFloat64 ? NeighborsIn<double>(args, pool) : NeighborsIn<float>(args, pool);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Pairwise);
void Run(const PairwiseArgs& args, const ThreadPool& pool) {
  if (args.has_pairs()) HWY_DYNAMIC_DISPATCH(Pairwise)(args, pool);
}

HWY_EXPORT(Neighbors);
void Run(const NeighborArgs& args, const ThreadPool& pool) {
  if (args.has_pairs()) HWY_DYNAMIC_DISPATCH(Neighbors)(args, pool);
}

}  // namespace normops::cpu
#endif
