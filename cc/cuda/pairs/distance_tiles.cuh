// Tiles of the distances between two sets of points, from differences taken directly.
#ifndef NORMOPS_CUDA_PAIRS_DISTANCE_TILES_CUH_
#define NORMOPS_CUDA_PAIRS_DISTANCE_TILES_CUH_

#include "cc/core/pair_args.h"
#include "cc/core/rescaled_distance.h"
#include "cc/cuda/pairs/tile_loop.cuh"

namespace normops::cuda {

template <class T>
struct Points {
  NORMOPS_HOST_DEVICE Strided<T> Row(int64_t row) const { return {data + row * length, 1}; }

  const T* data;
  int64_t length;
  Direction<Compute<T>>* directions;  // only for a metric on directions
};

// The lanes of a slot find the direction of one row.
template <class T>
__global__ void __launch_bounds__(kTileThreads)
    DirectionsKernel(Tasks tasks, Points<T> points, int64_t rows, Team lanes, Team slots,
                     Compute<T> min_square) {
  using F = Compute<T>;
  const int64_t row = tasks.own() * slots.size + Rank(slots);
  const Strided<T> x = points.Row(row);
  CompensatedSum sum;
  if (row < rows) {
#pragma unroll 4
    for (int64_t c = Rank(lanes); c < points.length; c += lanes.size) sum.Add(x(c) * x(c));
  }
  Values<double, 1> square{{sum.value()}};
  Combine(square, lanes);
  if (row >= rows || Rank(lanes) > 0) return;
  const bool in_range = square[0] >= min_square && square[0] <= std::numeric_limits<F>::max();
  points.directions[row] = in_range
                               ? Direction<F>{1, F(1 / std::sqrt(square[0])), F(square[0]), false}
                               : RescaledDirection<F>(x, points.length, 0);
}

template <class T, class Metric>
struct DistanceTiles {
  using F = Compute<T>;

  // This thread's part of a tile of `rows` x `columns`. The whole block must call it.
  __device__ __forceinline__ Entries<F> Measure(TileMemory<F>& memory, int64_t first_x,
                                                int64_t rows, int64_t first_y,
                                                int64_t columns) const {
    const Fetcher<T> left = FetchRows(x.Row(first_x).first, rows, x.length, OwnRow(0), 1);
    const Fetcher<T> right = FetchRows(y.Row(first_y).first, columns, x.length, ThreadRow(), kSide);
    const auto widen = [&](int side, const T* stored) {
      Values<F, kOwn> values;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) values[i] = F(stored[i]);
#pragma unroll
      for (int i = 0; i < (Metric::kOnDirections ? kOwn : 0); ++i) {
        if (i >= (side == 0 ? left : right).count) break;
        const Direction<F>& direction = side == 0 ? x.directions[first_x + OwnRow(i)]
                                                  : y.directions[first_y + ThreadRow() + i * kSide];
        values[i] = values[i] * direction.unit * direction.inverse;
      }
      return values;
    };
    Entries<F> entries = SumTile(memory, rows, x.length, left, right, widen,
                                 [](int, int, F a, F b) { return (a - b) * (a - b); });
    ForEachOwn(rows, columns, [&](int e, int i, int j) {
      entries[e] = Metric::FromSquare(entries[e], min_square);
      if constexpr (Metric::kOnDirections) {
        // The product lets a NaN through. Alone, it could underflow.
        const F a = x.directions[first_x + i].square, b = y.directions[first_y + j].square;
        if ((a == 0 || b == 0) && a * b == 0) entries[e] = Metric::kFromZeroVector;
      } else if (IsOutlier(entries[e])) {
        entries[e] = Rescaled(first_x + i, first_y + j);
      }
    });
    return entries;
  }

  __device__ __noinline__ F Rescaled(int64_t i, int64_t j) const {
    // A set against itself would otherwise walk every row on one thread.
    return x.Row(i).first == y.Row(j).first ? 0 : RescaledDistance(x.Row(i), y.Row(j), x.length);
  }

  Points<T> x, y;
  F min_square;
};

// Calls launch(tiles, scratch) with `bytes` of scratch, after finding any directions.
template <class T, class Metric, class Launch>
Error WithTiles(const PointSets& sets, int64_t bytes, Queue& queue, const Device& device,
                Launch launch) {
  using F = Compute<T>;
  DistanceTiles<T, Metric> tiles{{static_cast<const T*>(sets.x), sets.length, nullptr},
                                 {static_cast<const T*>(sets.y), sets.length, nullptr},
                                 MinTrustedSquare<F>(sets.length)};
  const int64_t x_rows = sets.batch * sets.x_rows, y_rows = sets.batch * sets.y_rows;
  const int64_t directions = Metric::kOnDirections ? x_rows + y_rows : 0;
  const int64_t total = RoundUp(bytes, 16) + directions * sizeof(Direction<F>);
  char* const memory = total > 0 ? static_cast<char*>(device.allocate(total)) : nullptr;
  if (total > 0 && memory == nullptr) return kOutOfMemory;
  if (directions > 0) {
    tiles.x.directions = reinterpret_cast<Direction<F>*>(memory + RoundUp(bytes, 16));
    tiles.y.directions = tiles.x.directions + x_rows;
    const Team lanes = Team::Adjacent(PowerOfTwo(sets.length / 8, kWarp));
    const Team slots = lanes.Across(kTileThreads);
    const auto find = [&](const Points<T>& points, int64_t rows) {
      queue.Launch(DirectionsKernel<T>, CeilDiv(rows, slots.size), kTileThreads, points, rows,
                   lanes, slots, tiles.min_square);
    };
    find(tiles.x, x_rows);
    find(tiles.y, y_rows);
  }
  launch(tiles, memory);
  return queue.error();
}

// Calls visit(a value of the storage type, one of the metric's).
template <class Visitor>
Error VisitTypeAndMetric(const PointSets& sets, Visitor visit) {
  return VisitType(sets.dtype, [&](auto stored) {
    return VisitMetric(sets.metric, [&](auto metric) { return visit(stored, metric); });
  });
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_PAIRS_DISTANCE_TILES_CUH_
