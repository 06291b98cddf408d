// The matrix of pairwise distances.
#include "cc/cuda/pairs/corner.cuh"
#include "cc/cuda/pairs/distance_tiles.cuh"

namespace normops::cuda {
namespace {

template <class T, class Metric>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerProcessor<Compute<T>>)
    PairwiseKernel(Tasks tasks, const __grid_constant__ DistanceTiles<T, Metric> tiles,
                   const PairwiseArgs args) {
  using F = Compute<T>;
  __shared__ TileMemory<F> memory;
  const Corner corner(tasks.own(), args.x_rows, args.y_rows);
  const int64_t rows = args.x_rows - corner.row, columns = args.y_rows - corner.column;
  const int64_t first = corner.batch * args.x_rows + corner.row;
  const Entries<F> distances =
      tiles.Measure(memory, first, rows, corner.batch * args.y_rows + corner.column, columns);
  F* const out = static_cast<F*>(args.out) + first * args.y_rows + corner.column;
  ForEachOwn(rows, columns, [&](int e, int i, int j) { out[i * args.y_rows + j] = distances[e]; });
}

}  // namespace

template <>
Error Run(const PairwiseArgs& args, const Device& device) {
  if (!args.has_pairs()) return nullptr;
  Queue queue(device);
  return VisitTypeAndMetric(args, [&](auto stored, auto metric) {
    using T = decltype(stored);
    using Metric = decltype(metric);
    return WithTiles<T, Metric>(
        args, 0, queue, device, [&](const DistanceTiles<T, Metric>& tiles, char*) {
          queue.Launch(PairwiseKernel<T, Metric>, CountTiles(args.batch, args.x_rows, args.y_rows),
                       kTileThreads, tiles, args);
        });
  });
}

}  // namespace normops::cuda
