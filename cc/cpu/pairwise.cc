// Pairwise distances, which keep all that the tile loop gives, and nearest neighbours, which
// select.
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
  const auto keep_all = [&](PointTiles<F>& tiles, PointBlocks blocks) HWY_ATTR {
    const int64_t stride = args.y_rows;
    F* const corner = static_cast<F*>(args.out) + blocks.first_query * stride + blocks.first_key;
    tiles.Sweep([&]() HWY_ATTR {
      F* out = corner + tiles.query() * stride + tiles.key();
      for (int64_t r = 0, rows = tiles.rows(), keys = tiles.keys(); r < rows; ++r, out += stride) {
        // The tile below: runs this short are over before the hardware notices.
        Prefetch(out, kTileRows * stride);
        if (HWY_LIKELY(keys == 2 * kLanes<F>)) {
          Store(tiles.Distances(r, 0), out);
          Store(tiles.Distances(r, kLanes<F>), out + kLanes<F>);
        } else {
          ForEachVec<F>(0, keys, [&](auto at, int64_t column) HWY_ATTR {
            at.Store(tiles.Distances(r, column), out);
          });
        }
      }
    });
  };
  ForEachBlock(args, PointPlan<F>(args, 1, 12, pool.threads), pool, keep_all);
}

// Offers a heap the keys of one row of the current tile whose squares are not `beyond`. Keys come
// in ascending order, so a tie with its bound loses.
template <class F>
HWY_NOINLINE void OfferRow(const PointTiles<F>& tiles, int64_t row, F beyond, int64_t first_key,
                           int64_t excluded, Nearest<F> heap) {
  const Tag<F> d;
  for (int64_t column = 0; column < tiles.keys(); column += kLanes<F>) {
    const auto near = hn::AndNot(hn::Ge(tiles.Squares(row, column), hn::Set(d, beyond)),
                                 hn::FirstN(d, std::min(kLanes<F>, tiles.keys() - column)));
    if (hn::AllFalse(d, near)) continue;
    F distances[kLanes<F>];
    Store(tiles.Distances(row, column), distances);
    for (uint64_t lanes = hn::BitsFromMask(d, near); lanes != 0; lanes &= lanes - 1) {
      const int64_t lane = hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes);
      const int64_t key = first_key + column + lane;
      if (key != excluded) heap.Offer(distances[lane], key);
    }
  }
}

template <class F>
void NeighborsIn(const NeighborArgs& args, const ThreadPool& pool) {
  // Few and long parts, since each must fill its heaps anew.
  const PointPlan<F> plan(args, 256 * args.k, 2, pool.threads);
  NearestParts<F> nearest{args, plan.parts};
  Scratch<F> spare_distances(nearest.spare_size());
  Scratch<int64_t> spare_indices(nearest.spare_size());
  nearest.spare_distances = spare_distances.data();
  nearest.spare_indices = spare_indices.data();

  const auto select = [&](PointTiles<F>& tiles, PointBlocks blocks) HWY_ATTR {
    const Tag<F> d;
    const auto heap = [&](int64_t q) { return nearest.At(blocks.part, blocks.first_query + q); };
    F beyond[kMaxBlockQueries];
    for (int64_t q = 0; q < blocks.queries; ++q) {
      if (blocks.first_key == blocks.part * plan.part_keys) heap(q).Clear();
      beyond[q] = tiles.SquareBeyond(heap(q).bound());
    }
    tiles.Sweep([&]() HWY_ATTR {
      for (int64_t r = 0, rows = tiles.rows(), q = tiles.query(); r < rows; ++r, ++q) {
        const Vec<F> limit = hn::Set(d, beyond[q]);
        const auto far =
            hn::And(hn::Ge(tiles.Squares(r, 0), limit), hn::Ge(tiles.Squares(r, kLanes<F>), limit));
        if (HWY_LIKELY(hn::AllTrue(d, far))) continue;
        OfferRow(tiles, r, beyond[q], blocks.first_key + tiles.key(),
                 args.exclude_self ? blocks.first_query + q : -1, heap(q));
        beyond[q] = tiles.SquareBeyond(heap(q).bound());
      }
    });
  };
  ForEachBlock(args, plan, pool, select);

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
