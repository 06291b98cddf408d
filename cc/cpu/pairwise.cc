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
  const auto keep = [&](int64_t, int64_t query, int64_t first, int64_t keys,
                        const Strips<F>& strips, int64_t r) HWY_ATTR {
    F* const out = static_cast<F*>(args.out);
    ForEachVec<F>(query * args.y_rows + first, keys, [&](auto at, int64_t key) HWY_ATTR {
      // The same place in the next strip: rows this short are over before the hardware notices.
      Prefetch(out, at.offset + kTileRows * args.y_rows);
      at.Store(strips.Distances(r, key), out);
    });
  };
  ForEachDistance(args, PointPlan<F>(args, 1, 12, pool.threads), pool, keep);
}

template <class F>
void NeighborsIn(const NeighborArgs& args, const ThreadPool& pool) {
  // Few and long parts, since each must fill its heaps anew.
  const PointPlan<F> plan(args, 256 * args.k, 2, pool.threads);
  NearestParts<F> nearest{args, plan.parts};
  std::vector<F> spare_distances(nearest.spare_size());
  std::vector<int64_t> spare_indices(nearest.spare_size());
  nearest.spare_distances = spare_distances.data();
  nearest.spare_indices = spare_indices.data();

  const auto select = [&](int64_t part, int64_t query, int64_t first, int64_t keys,
                          const Strips<F>& strips, int64_t r) HWY_ATTR {
    const Tag<F> d;
    const Nearest<F> heap = nearest.At(part, query);
    if (first == part * plan.part_keys) heap.Clear();
    // Keys come in ascending order, so a tie with the bound loses.
    Vec<F> beyond = hn::Set(d, strips.SquareBeyond(heap.bound()));
    for (int64_t key = 0; key < keys; key += kLanes<F>) {
      if (HWY_LIKELY(hn::AllTrue(d, hn::Ge(strips.Squares(r, key), beyond)))) continue;
      F distances[kLanes<F>];
      Store(strips.Distances(r, key), distances);
      for (int64_t lane = 0; lane < std::min(kLanes<F>, keys - key); ++lane) {
        const int64_t index = first + key + lane;
        if (distances[lane] >= heap.bound() || (args.exclude_self && index == query)) continue;
        heap.Offer(distances[lane], index);
      }
      beyond = hn::Set(d, strips.SquareBeyond(heap.bound()));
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
