// Nearest neighbours: tiles of distances go into a heap for each query, and no further.
#include "cc/core/nearest.h"
#include "cc/cuda/pairs/distance_tiles.cuh"

namespace normops::cuda {
namespace {

// A block takes a tile of queries through one part of the keys. Every thread holds its distances
// against the worst in the query's heap, and the heap's one keeper sees only those that may beat
// it.
template <class T, class Metric>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerProcessor<Compute<T>>)
    NeighborsKernel(Tasks tasks, const __grid_constant__ DistanceTiles<T, Metric> tiles,
                    const NearestParts<Compute<T>> nearest, int64_t part_keys) {
  using F = Compute<T>;
  __shared__ union {
    TileMemory<F> terms;
    F distances[kTile][kTile + 1];
  } memory;
  __shared__ F bounds[kTile];
  __shared__ unsigned long long candidates[kTile];  // a bit for each key of the tile

  const NeighborArgs& args = nearest.args;
  const int64_t part = tasks.own() % nearest.parts, row = tasks.own() / nearest.parts * kTile;
  const int kept = threadIdx.x / kOwn;
  const bool keeps = threadIdx.x % kOwn == 0 && row + kept < args.x_rows;
  if (keeps) {
    const Nearest<F> heap = nearest.At(part, row + kept);
    heap.Clear();
    bounds[kept] = heap.bound();
    candidates[kept] = 0;
  }
  const int64_t end = (part + 1) * part_keys < args.y_rows ? (part + 1) * part_keys : args.y_rows;
  for (int64_t key = part * part_keys; key < end; key += kTile) {
    const auto distances = tiles.Measure(memory.terms, row, args.x_rows - row, key, end - key);
    __syncthreads();
    ForEachOwn(args.x_rows - row, end - key, [&](int e, int i, int j) {
      if (distances[e] >= bounds[i]) return;
      memory.distances[i][j] = distances[e];
      atomicOr(&candidates[i], 1ull << j);
    });
    __syncthreads();
    if (keeps && candidates[kept] != 0) {
      const Nearest<F> heap = nearest.At(part, row + kept);
      for (auto left = candidates[kept]; left != 0; left &= left - 1) {
        const int j = __ffsll(left) - 1;
        if (args.exclude_self && key + j == row + kept) continue;
        heap.Offer(memory.distances[kept][j], key + j);
      }
      bounds[kept] = heap.bound();
      candidates[kept] = 0;
    }
    __syncthreads();
  }
}

// The lanes of a slot merge one query's heaps in pairs, down to the first, and that is sorted.
template <class F>
__global__ void __launch_bounds__(kMaxThreads)
    MergeKernel(Tasks tasks, const NearestParts<F> nearest, Team lanes, Team slots) {
  const int64_t query = tasks.own() * slots.size + Rank(slots);
  const bool active = query < nearest.args.x_rows;
  const int lane = Rank(lanes);
  for (int64_t parts = nearest.parts; parts > 1; parts = CeilDiv(parts, 2)) {
    for (int64_t part = lane; active && part < parts / 2; part += lanes.size) {
      nearest.At(part, query).Merge(nearest.At(part + CeilDiv(parts, 2), query));
    }
    __syncthreads();
  }
  if (active && lane == 0) nearest.At(0, query).Sort();
}

}  // namespace

template <>
Error Run(const NeighborArgs& args, const Device& device) {
  assert(1 <= args.k && args.k <= args.y_rows - args.exclude_self);
  if (!args.has_pairs()) return nullptr;
  Queue queue(device);
  return VisitTypeAndMetric(args, [&](auto stored, auto metric) {
    using T = decltype(stored);
    using Metric = decltype(metric);
    using F = Compute<T>;
    // Enough parts to fill the device, but none so short that merging them would be the work.
    const int64_t query_tiles = CeilDiv(args.x_rows, kTile);
    const int64_t enough_parts =
        std::max<int64_t>(1, kTileBlocksPerProcessor<F> * queue.processors() / query_tiles);
    const int64_t part_keys =
        RoundUp(std::max(CeilDiv(args.y_rows, enough_parts), 32 * args.k), kTile);
    NearestParts<F> nearest{args, CeilDiv(args.y_rows, part_keys)};
    const int64_t bytes = nearest.spare_size() * (sizeof(int64_t) + sizeof(F));
    return WithTiles<T, Metric>(
        args, bytes, queue, device, [&](const DistanceTiles<T, Metric>& tiles, char* scratch) {
          nearest.spare_indices = reinterpret_cast<int64_t*>(scratch);
          nearest.spare_distances =
              reinterpret_cast<F*>(nearest.spare_indices + nearest.spare_size());
          queue.Launch(NeighborsKernel<T, Metric>, query_tiles * nearest.parts, kTileThreads, tiles,
                       nearest, part_keys);
          const Team lanes = Team::Adjacent(PowerOfTwo(nearest.parts / 2, kMaxThreads));
          const int threads = std::max(lanes.size, 2 * kWarp);
          const Team slots = lanes.Across(threads);
          queue.Launch(MergeKernel<F>, CeilDiv(args.x_rows, slots.size), threads, nearest, lanes,
                       slots);
        });
  });
}

}  // namespace normops::cuda
