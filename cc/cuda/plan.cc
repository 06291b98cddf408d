#include "cc/cuda/plan.h"

#include <algorithm>

namespace normops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSectorBytes = 32;  // the least that device memory moves
constexpr int kBlocksPerProcessor = 4;
// These bound the running sums in a thread, and so their rounding errors.
constexpr int64_t kMaxTilesPerGroup = 128;
constexpr int64_t kMaxChunksPerSegment = 1024;

// The least power of two that reaches `wanted`, but no more than `limit`.
int PowerOfTwo(int64_t wanted, int limit) {
  int power = 1;
  while (power < wanted && power < limit) power *= 2;
  return power;
}

Packing ChoosePacking(Extents extents, const Demands& demands) {
  if (extents.inner == 1) {
    const int width = ShapeOf(Packing::kChannels, demands.element_bytes).channels;
    const bool aligned = (demands.tensor_addresses | demands.operand_address) % 16 == 0;
    return aligned && extents.axis % width == 0 ? Packing::kChannels : Packing::kNone;
  }
  const int width = ShapeOf(Packing::kColumns, demands.element_bytes).columns;
  const bool aligned = demands.tensor_addresses % (width * demands.element_bytes) == 0;
  return aligned && extents.inner % width == 0 ? Packing::kColumns : Packing::kNone;
}

void ArrangeRows(Plan& plan, int64_t lanes_to_hold, int64_t packs, int pack_bytes) {
  // Even a short row takes enough lanes to read whole sectors.
  const int64_t sector_lanes = std::min<int64_t>(packs, kSectorBytes / pack_bytes);
  const int lanes =
      PowerOfTwo(std::max(lanes_to_hold, pack_bytes == 16 ? sector_lanes : 1), kMaxThreads);
  plan.threads = std::max(lanes, kThreads);
  plan.lanes = {1, lanes};
  plan.slots = {lanes, plan.threads};
  plan.tile_bundles = plan.slots.size();
}

void ArrangeColumns(Plan& plan, int64_t lanes_to_hold, int pack_bytes, int processors) {
  const int sector_slots = PowerOfTwo(plan.slab_bundles, kSectorBytes / pack_bytes);
  int slots;
  if (lanes_to_hold * sector_slots > kMaxThreads) {
    // Too long to hold in registers, so the runs of memory may as well be a warp wide.
    plan.threads = kThreads;
    slots = PowerOfTwo(plan.slab_bundles, kWarp);
  } else {
    const int lanes = PowerOfTwo(lanes_to_hold, kMaxThreads);
    plan.threads = lanes * 4 * sector_slots <= kThreads ? kThreads : kMaxThreads;
    slots = plan.threads / lanes;
    // A small batch trades the length of the runs for enough blocks to fill the device.
    while (slots > sector_slots && plan.threads > 2 * kWarp && plan.bundles < slots * processors) {
      slots /= 2;
      plan.threads /= 2;
    }
  }
  plan.slots = {1, slots};
  plan.lanes = {slots, plan.threads};
  // A tile of narrow slabs holds whole ones.
  plan.tile_bundles = plan.slab_bundles < slots ? slots - slots % plan.slab_bundles : slots;
}

}  // namespace

Plan MakePlan(Extents extents, const Demands& demands, int processors) {
  Plan plan{};
  plan.extents = extents;
  plan.packing = ChoosePacking(extents, demands);
  const PackShape pack = ShapeOf(plan.packing, demands.element_bytes);
  const int pack_bytes = pack.channels * pack.columns * demands.element_bytes;
  plan.slab_bundles = extents.inner / pack.columns;
  plan.bundles = extents.outer * plan.slab_bundles;

  const int64_t packs = extents.axis / pack.channels;
  int64_t lanes_to_hold = CeilDiv(packs, pack.items);
  if (!demands.reduces) lanes_to_hold = std::min<int64_t>(lanes_to_hold, kThreads);
  if (extents.inner == 1) {
    ArrangeRows(plan, lanes_to_hold, packs, pack_bytes);
  } else {
    ArrangeColumns(plan, lanes_to_hold, pack_bytes, processors);
  }
  plan.tiles = CeilDiv(plan.bundles, plan.tile_bundles);
  plan.chunk_channels = plan.lanes.size() * pack.items * pack.channels;
  plan.chunks = CeilDiv(extents.axis, plan.chunk_channels);

  const int64_t blocks = int64_t{kBlocksPerProcessor} * processors;
  plan.segment_chunks =
      std::min(CeilDiv(plan.chunks, CeilDiv(blocks, plan.tiles)), kMaxChunksPerSegment);
  plan.segments = CeilDiv(plan.chunks, plan.segment_chunks);
  plan.groups = !demands.sums_channels
                    ? plan.tiles
                    : std::clamp(CeilDiv(blocks, plan.chunks),
                                 CeilDiv(plan.tiles, kMaxTilesPerGroup), plan.tiles);
  return plan;
}

}  // namespace normops::cuda
