#include "cc/cpu/vectors/driver/plan.h"

#include "cc/cpu/base/thread_pool.h"

namespace normops::cpu {
namespace {

// Strided tiles are as wide as still leaves this many: long runs of memory matter more to speed
// than the level of cache that the tile fits.
constexpr int64_t kMinColumnTiles = 4;
constexpr int64_t kMinColumnRunBytes = 512;
// A longer axis has enough segments to occupy the threads by itself.
constexpr int64_t kTallAxis = 4096;
// Enough work to be worth a task.
constexpr int64_t kTaskElements = 16 << 10;
constexpr int64_t kMaxBundles = 256;
// Each bundle keeps its own sums over vectors: this holds them to a small part of the input.
constexpr int64_t kMinSummedVectors = 64;

int64_t ColumnLimit(Extents extents, Plan::Work work) {
  const int64_t widest = kMaxTileColumns - kMaxLanes;
  if (extents.axis > kTallAxis) return widest;
  return std::clamp(extents.vectors() / kMinColumnTiles, kMinColumnRunBytes / work.element_bytes,
                    widest);
}

}  // namespace

Plan::Plan(Extents extents, Work work, int pool_threads) : extents(extents) {
  assert(extents.size() > 0 && pool_threads > 0);
  const int64_t run = extents.inner == 1 ? extents.axis : extents.inner;
  layout = run < kMinRun ? Layout::kPacked : extents.inner == 1 ? Layout::kRows : Layout::kColumns;

  const int64_t column_limit = layout == Layout::kColumns ? ColumnLimit(extents, work) : kMinRun;
  columns_ = Partition(extents.inner, column_limit, kMaxLanes);
  const int64_t width = columns_.max_size();
  // A segment leaves up to three partial sums for each column. These lengths keep them under 5 %.
  const int64_t min_limit = work.element_bytes == 2 ? 256 : 128;
  segments =
      Partition(extents.axis, std::max((kMaxSegment - kMaxLanes) / width, min_limit), kMaxLanes);

  const int64_t capacity =
      layout == Layout::kPacked ? kPackedElements : kRowTileBytes / work.element_bytes;
  tile_slabs_ = columns_.parts() > 1
                    ? 1
                    : std::clamp<int64_t>(capacity / extents.slab(), 1, kMaxTileVectors / width);
  // Whole SIMD vectors of slabs; for very short ones, whole pairs of them.
  const int64_t slab_step = tile_slabs_ > 8 * kMaxLanes ? 2 * kMaxLanes : kMaxLanes;
  if (tile_slabs_ > slab_step) tile_slabs_ -= tile_slabs_ % slab_step;
  tiles = CeilDiv(extents.outer, tile_slabs_) * columns_.parts();

  int64_t bundle_count = std::min(extents.size() / kTaskElements, kMaxBundles);
  if (work.sums_channels)
    bundle_count = std::min(bundle_count, extents.vectors() / kMinSummedVectors);
  bundles = Partition(tiles, CeilDiv(tiles, std::max<int64_t>(bundle_count, 1)), 1);

  threads = ThreadsForElements(extents.size(), pool_threads);
  const bool uneven = bundles.parts() < 2 * threads && bundles.parts() % threads != 0;
  // A task holds sums for all of its channels, which would rival an input of few long vectors.
  const bool bulky_sums =
      work.sums_channels && extents.vectors() < 4 * kMinSummedVectors && extents.axis > kMaxSegment;
  split = segments.parts() > 1 && (uneven || bulky_sums);
}

}  // namespace normops::cpu
