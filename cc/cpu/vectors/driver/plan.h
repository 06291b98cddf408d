// How a tensor is cut into cache-sized tiles, and the tiles dealt to threads.
#ifndef NORMOPS_CPU_VECTORS_DRIVER_PLAN_H_
#define NORMOPS_CPU_VECTORS_DRIVER_PLAN_H_

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cc/core/vector_args.h"
#include "cc/cpu/base/partition.h"

namespace normops::cpu {

inline constexpr int64_t kMaxTileVectors = 2048 + kMaxLanes;
inline constexpr int64_t kMaxTileColumns = kMaxTileVectors;
inline constexpr int64_t kMaxSegment = 16384 + kMaxLanes;
// A tile of rows, its second input and its output stay in the first-level cache together.
inline constexpr int64_t kRowTileBytes = 8 << 10;
// Runs of memory shorter than this are packed together, kPackedElements at a time.
inline constexpr int64_t kMinRun = 32;
inline constexpr int64_t kPackedElements = 1024;

enum class Layout { kRows, kColumns, kPacked };

// A box of slabs x channels x columns. Its vectors are numbered consecutively.
struct Tile {
  int64_t offset;  // of the first element
  int64_t first_vector, first_channel;
  int64_t slabs, channels, columns;

  int64_t vectors() const { return slabs * columns; }
};

// Tiles are cut along the axis into *segments*, and consecutive tiles form a *bundle*, one a task.
// All of that follows from the shape alone and fixes the order of every sum. Only `threads` and
// `split` depend on the pool, and they change who computes a sum, never its bits.
class Plan {
 public:
  // What the op does with a tile.
  struct Work {
    int64_t element_bytes;
    bool sums_channels;
  };

  Plan(Extents extents, Work work, int pool_threads);

  Tile At(int64_t tile, int64_t segment) const {
    assert(0 <= tile && tile < tiles && 0 <= segment && segment < segments.parts());
    const int64_t slab = tile / columns_.parts() * tile_slabs_;
    const int64_t part = tile % columns_.parts();
    const int64_t column = columns_.begin(part), channel = segments.begin(segment);
    return {slab * extents.slab() + channel * extents.inner + column,
            slab * extents.inner + column,
            channel,
            std::min(tile_slabs_, extents.outer - slab),
            segments.size(segment),
            columns_.size(part)};
  }
  int64_t max_tile_vectors() const { return tile_slabs_ * columns_.max_size(); }
  // For tiles of all columns: it divides the offset of every kMaxLanes-th channel of each.
  int64_t grain() const {
    return tiles == 1 ? kMaxLanes : std::gcd(tile_slabs_ * extents.slab(), kMaxLanes);
  }

  Extents extents;
  Layout layout;
  int64_t tiles;
  Partition segments;  // of the channels
  Partition bundles;   // of the tiles
  int threads;
  // With too few bundles to keep the threads busy, each segment is a task of its own: all are
  // reduced first, and then all written.
  bool split;

 private:
  int64_t tile_slabs_;
  Partition columns_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_DRIVER_PLAN_H_
