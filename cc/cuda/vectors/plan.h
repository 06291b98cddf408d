// How a tensor is dealt to blocks and threads.
#ifndef NORMOPS_CUDA_VECTORS_PLAN_H_
#define NORMOPS_CUDA_VECTORS_PLAN_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cc/core/vector_args.h"
#include "cc/cuda/base/block.h"

namespace normops::cuda {

// What the plan needs to know of an op.
struct OpShape {
  int element_bytes;
  int inputs, outputs;  // of full size
  int sums;             // along each vector
  bool sums_channels;   // over all vectors
};

// A *pack* is what one load or store moves.
enum class Packing {
  kChannels,  // 16 bytes of one row
  kColumns,   // one channel of up to four adjacent strided vectors
  kNone,      // one element, where sizes or addresses allow no more
};

struct PackShape {
  int channels, columns;
  int items;  // packs of each input that a thread holds in registers
  // How many threads a multiprocessor must have room for, which caps the registers of each.
  int resident_threads;
};

// Up to half of a thread's registers hold inputs. With more, the compiler spills.
NORMOPS_HOST_DEVICE constexpr PackShape ShapeOf(Packing packing, OpShape op) {
  const bool holds_little = op.inputs == 1 || (op.sums == 0 && !op.sums_channels);
  const int resident_threads = holds_little ? 1024 : 512;
  // Sums over vectors take a register for each channel held.
  const bool many_channel_sums = op.sums_channels && packing != Packing::kColumns;
  // Without sums there is no need to hold much; two outputs take many factors.
  const int items = op.sums == 0 ? 2 : op.outputs > 1 || many_channel_sums ? 4 : 8;

  const int width = 16 / op.element_bytes;
  if (packing == Packing::kChannels) return {width, 1, items, resident_threads};
  if (packing == Packing::kNone) return {1, 1, items * std::min(width, 4), resident_threads};
  // Eight 16-bit columns would need more registers for their sums than for their data.
  return {1, std::min(width, 4), width > 4 ? 2 * items : items, resident_threads};
}

struct Addresses {
  uintptr_t tensors;  // of every full-size tensor, ORed together
  uintptr_t operand;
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
  int chunk_channels;
  int64_t slab_bundles, bundles, tiles, chunks;
  // With more than one chunk, sums are taken a *segment* of chunks at a time.
  int64_t segment_chunks, segments;
  // A block writes one chunk of every groups-th tile, and keeps sums over those tiles' vectors.
  int64_t groups;
};

// The tensor must not be empty.
Plan MakePlan(Extents extents, OpShape op, Addresses addresses, int processors);

inline constexpr int kStageThreads = 128;

// The 16-byte packs of each input that a block stages in shared memory.
NORMOPS_HOST_DEVICE constexpr int StagePacks(OpShape op) {
  return kStageThreads * (op.inputs > 2 ? 2 : 4);
}

// A block stages a run of whole slabs. Its slots then take a vector each, for some rounds.
struct StagePlan {
  Team lanes, slots;
  int slabs, rounds;
  int64_t stages;
};

// There is one if slabs are small, and 16-byte packs of a vector are impossible or too few.
std::optional<StagePlan> MakeStagePlan(Extents extents, OpShape op, Addresses addresses,
                                       int processors);

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_PLAN_H_
