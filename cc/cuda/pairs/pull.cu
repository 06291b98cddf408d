// The weighted sum of differences that the gradient of every distance is made of.
#include "cc/core/pair_args.h"
#include "cc/cuda/pairs/corner.cuh"

namespace normops::cuda {
namespace {

template <class F>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerProcessor<F>)
    PullKernel(Tasks tasks, const PullArgs args) {
  __shared__ TileMemory<F> memory;
  const Corner corner(tasks.own(), args.x_rows, args.length);
  const int64_t rows = args.x_rows - corner.row, columns = args.length - corner.column;
  const int64_t first = corner.batch * args.x_rows + corner.row;
  const int64_t offset = first * args.length + corner.column;
  Entries<F> x{};
  ForEachOwn(rows, columns, [&](int e, int i, int j) {
    x[e] = static_cast<const F*>(args.x)[offset + i * args.length + j];
  });

  const F* const weights = static_cast<const F*>(args.weights) + first * args.y_rows;
  const F* const y = static_cast<const F*>(args.y) + corner.column +
                     (corner.batch * args.y_rows + ThreadRow()) * args.length;
  const int own_columns = CeilDiv((columns < kTile ? columns : kTile) - ThreadColumn(), kSide);
  const auto sums = SumTile(
      memory, rows, args.y_rows, FetchRows(weights, rows, args.y_rows, OwnRow(0), 1),
      Fetcher<F>{y + ThreadColumn(), kSide, kSide * args.length, own_columns, ThreadRow(),
                 ThreadColumn()},
      [](int, const F* v) { return Values<F, kOwn>{{v[0], v[1], v[2], v[3]}}; },
      [&](int i, int j, F weight, F other) { return weight * (x[i * kOwn + j] - other); });
  F* const out = static_cast<F*>(args.out) + offset;
  ForEachOwn(rows, columns, [&](int e, int i, int j) { out[i * args.length + j] = sums[e]; });
}

}  // namespace

template <>
Error Run(const PullArgs& args, const Device& device) {
  if (!args.has_x_elements()) return nullptr;
  Queue queue(device);
  queue.Launch(args.dtype == DType::kFloat64 ? PullKernel<double> : PullKernel<float>,
               CountTiles(args.batch, args.x_rows, args.length), kTileThreads, args);
  return queue.error();
}

}  // namespace normops::cuda
