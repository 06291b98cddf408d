// How a tensor is dealt to blocks and threads.
#ifndef NORMOPS_CUDA_PLAN_H_
#define NORMOPS_CUDA_PLAN_H_

#include <cstdint>

#include "cc/core/args.h"

namespace normops::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;

// A *pack* is what one load or store moves.
enum class Packing {
  kChannels,  // 16 bytes of one row
  kColumns,   // one channel of up to four adjacent strided vectors
  kNone,      // one element, where sizes or addresses allow no more
};

struct PackShape {
  int channels, columns;
  int items;  // packs of each input that a thread holds in registers
};

NORMOPS_SHARED constexpr PackShape ShapeOf(Packing packing, int element_bytes) {
  if (packing == Packing::kChannels) return {16 / element_bytes, 1, 4};
  // Eight 16-bit columns would need more registers for their sums than for their data.
  if (packing == Packing::kColumns) {
    return element_bytes == 2 ? PackShape{1, 4, 8} : PackShape{1, 16 / element_bytes, 4};
  }
  return {1, 1, element_bytes == 8 ? 8 : 16};
}

// The threads of a block whose indices differ only in the bits from `first` to below `end`.
struct Team {
  int first, end;

  NORMOPS_SHARED int size() const { return end / first; }
};

// A block's threads are `slots` x `lanes`. The lanes of a slot share a *bundle*, the vectors of one
// pack, and a block's bundles are a *tile*. All lanes' items together cover a *chunk* of the axis.
// Adjacent threads touch adjacent memory: they are the lanes of a row, or the slots of a strided
// axis. So a short row goes to part of a warp, and a narrow slab spreads its channels over many.
struct Plan {
  Extents extents;
  Packing packing;
  int threads;
  Team lanes, slots;
  int tile_bundles;  // the slots in use
  int64_t slab_bundles, bundles, tiles;
  int64_t chunk_channels, chunks;
  // With more than one chunk, sums are taken a *segment* of chunks at a time.
  int64_t segment_chunks, segments;
  // A block writes one chunk of every groups-th tile, and keeps sums over those tiles' vectors.
  int64_t groups;
};

struct Demands {
  int element_bytes;
  bool reduces, sums_channels;
  uintptr_t tensor_addresses;  // of every full-size tensor, ORed together
  uintptr_t operand_address;
};

// The tensor must not be empty.
Plan MakePlan(Extents extents, const Demands& demands, int processors);

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_PLAN_H_
