#include "cc/cuda/vectors/plan.h"

#include <algorithm>

namespace normops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kSectorBytes = 32;  // the least that device memory moves
constexpr int kLineBytes = 128;
constexpr int kSegmentsPerProcessor = 8;
// These bound the running sums in a thread, and so their rounding errors.
constexpr int64_t kMaxTilesPerGroup = 128;
constexpr int64_t kMaxChunksPerSegment = 1024;
constexpr int kStageLanePacks = 4;

Packing ChoosePacking(Extents extents, OpShape op, Addresses addresses) {
  if (extents.inner == 1) {
    const int width = ShapeOf(Packing::kChannels, op).channels;
    const bool aligned = (addresses.tensors | addresses.operand) % 16 == 0;
    return aligned && extents.axis % width == 0 ? Packing::kChannels : Packing::kNone;
  }
  const int width = ShapeOf(Packing::kColumns, op).columns;
  const bool aligned = addresses.tensors % (width * op.element_bytes) == 0;
  return aligned && extents.inner % width == 0 ? Packing::kColumns : Packing::kNone;
}

void ArrangeRows(Plan& plan, int64_t lanes_to_hold, int64_t packs, int pack_bytes, int processors) {
  // Even a short row takes enough lanes to read whole sectors.
  const int64_t sector_lanes = std::min<int64_t>(packs, kSectorBytes / pack_bytes);
  int lanes = lanes_to_hold > kMaxThreads
                  ? kThreads
                  : PowerOfTwo(std::max(lanes_to_hold, sector_lanes), kMaxThreads);
  // A small batch spreads each row over more lanes, to fill the device.
  while (lanes < std::min<int64_t>(packs, kThreads) &&
         plan.bundles * lanes < kThreads * processors) {
    lanes *= 2;
  }
  plan.threads = std::max(lanes, kThreads);
  plan.lanes = Team::Adjacent(lanes);
  plan.slots = plan.lanes.Across(plan.threads);
  plan.tile_bundles = plan.slots.size;
}

void ArrangeColumns(Plan& plan, int64_t lanes_to_hold, int pack_bytes, int resident_threads,
                    int processors) {
  const int sector_slots = PowerOfTwo(plan.slab_bundles, kSectorBytes / pack_bytes);
  int slots;
  if (lanes_to_hold * sector_slots > kMaxThreads) {
    // Too long to hold in registers, so the runs of memory may as well be a warp wide.
    plan.threads = kThreads;
    slots = PowerOfTwo(plan.slab_bundles, kWarp);
  } else {
    // Runs of a cache line, if that leaves room for two blocks: one loads while the other reduces.
    const int lanes = PowerOfTwo(lanes_to_hold, kMaxThreads);
    const int line_slots = PowerOfTwo(plan.slab_bundles, kLineBytes / pack_bytes);
    plan.threads = std::max(std::clamp(lanes * line_slots, kThreads, resident_threads / 2),
                            lanes * sector_slots);
    slots = plan.threads / lanes;
    // A small batch trades the length of the runs for enough blocks to fill the device.
    while (slots > sector_slots && plan.threads > 2 * kWarp && plan.bundles < slots * processors) {
      slots /= 2;
      plan.threads /= 2;
    }
  }
  plan.slots = Team::Adjacent(slots);
  plan.lanes = plan.slots.Across(plan.threads);
  // A tile of narrow slabs holds whole ones.
  plan.tile_bundles = plan.slab_bundles < slots ? slots - slots % plan.slab_bundles : slots;
}

}  // namespace

Plan MakePlan(Extents extents, OpShape op, Addresses addresses, int processors) {
  Plan plan{};
  plan.extents = extents;
  plan.packing = ChoosePacking(extents, op, addresses);
  const PackShape pack = ShapeOf(plan.packing, op);
  const int pack_bytes = pack.channels * pack.columns * op.element_bytes;
  plan.slab_bundles = extents.inner / pack.columns;
  plan.bundles = extents.outer * plan.slab_bundles;

  const int64_t packs = extents.axis / pack.channels;
  int64_t lanes_to_hold = CeilDiv(packs, pack.items);
  if (op.sums == 0) lanes_to_hold = std::min<int64_t>(lanes_to_hold, kThreads);
  if (extents.inner == 1) {
    ArrangeRows(plan, lanes_to_hold, packs, pack_bytes, processors);
  } else {
    ArrangeColumns(plan, lanes_to_hold, pack_bytes, pack.resident_threads, processors);
  }
  plan.tiles = CeilDiv(plan.bundles, plan.tile_bundles);
  plan.chunk_channels = plan.lanes.size * pack.items * pack.channels;
  plan.chunks = CeilDiv(extents.axis, plan.chunk_channels);

  const int64_t blocks = int64_t{kSegmentsPerProcessor} * processors;
  plan.segment_chunks =
      std::min(CeilDiv(plan.chunks, CeilDiv(blocks, plan.tiles)), kMaxChunksPerSegment);
  plan.segments = CeilDiv(plan.chunks, plan.segment_chunks);
  plan.groups = plan.tiles;
  if (op.sums_channels) {
    // These blocks run long, so they come in whole waves of as many as the device holds.
    const int64_t wave = CeilDiv(pack.resident_threads / plan.threads * processors, plan.chunks);
    plan.groups = std::min(RoundUp(CeilDiv(plan.tiles, kMaxTilesPerGroup), wave), plan.tiles);
  }
  return plan;
}

std::optional<StagePlan> MakeStagePlan(Extents extents, OpShape op, Addresses addresses,
                                       int processors) {
  const int width = 16 / op.element_bytes;
  // A run may begin anywhere in its first pack.
  const int capacity = (StagePacks(op) - 1) * width;
  const bool packs_well = ChoosePacking(extents, op, addresses) != Packing::kNone &&
                          (extents.inner > 1 || extents.axis * op.element_bytes > kSectorBytes);
  if (packs_well || addresses.tensors % 16 != 0 || extents.slab() > capacity) return std::nullopt;

  StagePlan plan{};
  plan.lanes =
      Team::Adjacent(PowerOfTwo(CeilDiv(extents.axis, kStageLanePacks * width), kStageThreads));
  plan.slots = plan.lanes.Across(kStageThreads);
  const int slots = plan.slots.size;
  const int64_t slabs = std::min(capacity / extents.slab(), CeilDiv(extents.outer, processors));
  // A last round that would be largely idle is left to the next block.
  const int64_t rounds = std::max<int64_t>(1, (slabs * extents.inner + slots / 4) / slots);
  plan.slabs = std::clamp<int64_t>(rounds * slots / extents.inner, 1, slabs);
  plan.rounds = CeilDiv(plan.slabs * extents.inner, slots);
  plan.stages = CeilDiv(extents.outer, plan.slabs);
  return plan;
}

}  // namespace normops::cuda
