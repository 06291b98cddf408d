// Pairwise distances, nearest neighbours and their gradient. All take differences directly, in
// square tiles of which each thread holds 4 x 4 entries.
#include "cc/core/nearest.h"
#include "cc/core/pair_rules.h"
#include "cc/cuda/team.cuh"

namespace normops::cuda {
namespace {

constexpr int kSide = 16, kThreads = kSide * kSide;
constexpr int kOwn = 4, kTile = kSide * kOwn;
constexpr int kDepth = 16;  // terms staged in shared memory at a time

__device__ __forceinline__ int OwnRow(int i) { return i * kSide + threadIdx.x / kSide; }
__device__ __forceinline__ int OwnColumn(int j) { return j * kSide + threadIdx.x % kSide; }

// totals[i][j] = the sum over t < terms of term(i, j, left(OwnRow(i), t), right(OwnColumn(j), t)).
// Adjacent threads fetch adjacent terms of `left`, and of `right` too unless `kRightByColumn`.
template <bool kRightByColumn, class F, class Left, class Right, class Term>
__device__ __forceinline__ void SumTile(int64_t terms, Left left, Right right, Term term,
                                        F (&totals)[kOwn][kOwn]) {
  __shared__ F lefts[kDepth][kTile + 1], rights[kDepth][kTile + 1];
  // Kahan's correction, so that the error does not grow with the number of stages.
  F excess[kOwn][kOwn] = {};
  for (int64_t first = 0; first < terms; first += kDepth) {
    for (int e = threadIdx.x; e < kDepth * kTile; e += kThreads) {
      lefts[e % kDepth][e / kDepth] =
          first + e % kDepth < terms ? left(e / kDepth, first + e % kDepth) : 0;
      const int t = kRightByColumn ? e / kTile : e % kDepth,
                column = kRightByColumn ? e % kTile : e / kDepth;
      rights[t][column] = first + t < terms ? right(column, first + t) : 0;
    }
    __syncthreads();
    F sums[kOwn][kOwn] = {};
    const int depth = terms - first < kDepth ? terms - first : kDepth;
    for (int t = 0; t < depth; ++t) {
#pragma unroll
      for (int e = 0; e < kOwn * kOwn; ++e) {
        const int i = e / kOwn, j = e % kOwn;
        sums[i][j] += term(i, j, lefts[t][OwnRow(i)], rights[t][OwnColumn(j)]);
      }
    }
#pragma unroll
    for (int e = 0; e < kOwn * kOwn; ++e) {
      F &total = totals[e / kOwn][e % kOwn], &lost = excess[e / kOwn][e % kOwn];
      const F corrected = sums[e / kOwn][e % kOwn] - lost, next = total + corrected;
      lost = std::isfinite(next) ? (next - total) - corrected : 0;
      total = next;
    }
    __syncthreads();
  }
}

template <class T>
struct Points {
  using F = Compute<T>;

  NORMOPS_SHARED Strided<T> Row(int64_t row) const { return {data + row * length, 1}; }
  // For the cosine metric rows have unit length: 1 - cosine is half their squared distance.
  NORMOPS_SHARED F At(int64_t row, int64_t c) const {
    const F value = F(data[row * length + c]);
    return directions ? value * directions[row].unit * directions[row].inverse : value;
  }

  const T* data;
  int64_t length;
  Direction<F>* directions;
};

template <class T>
__global__ void DirectionsKernel(Points<T> points, int64_t rows) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; row < rows; row += step) {
    points.directions[row] = RescaledDirection<Compute<T>>(points.Row(row), points.length, 0);
  }
}

template <class T>
struct DistanceTiles {
  using F = Compute<T>;

  // Calls take(row, column, distance) for this thread's part of a tile of `rows` x `columns`.
  template <class Take>
  __device__ __forceinline__ void ForEach(int64_t first_x, int64_t rows, int64_t first_y,
                                          int64_t columns, Take take) const {
    F squares[kOwn][kOwn] = {};
    SumTile<false>(
        x.length, [&](int row, int64_t c) { return row < rows ? x.At(first_x + row, c) : 0; },
        [&](int column, int64_t c) { return column < columns ? y.At(first_y + column, c) : 0; },
        [](int, int, F a, F b) { return (a - b) * (a - b); }, squares);
#pragma unroll
    for (int e = 0; e < kOwn * kOwn; ++e) {
      const int row = OwnRow(e / kOwn), column = OwnColumn(e % kOwn);
      if (row < rows && column < columns) {
        take(row, column, Finish(squares[e / kOwn][e % kOwn], first_x + row, first_y + column));
      }
    }
  }

  __device__ __forceinline__ F Finish(F square, int64_t i, int64_t j) const {
    if (metric == Metric::kSquaredEuclidean) return square;
    if (metric == Metric::kCosine) {
      if (x.directions[i].square * y.directions[j].square == 0) return 1;
      return square > 4 ? 2 : square / 2;
    }
    return OutOfRange(square, least_square) ? F(RescaledDistance(x.Row(i), y.Row(j), x.length))
                                            : std::sqrt(square);
  }

  Points<T> x, y;
  Metric metric;
  F least_square;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    PairwiseKernel(const DistanceTiles<T> tiles, const PairwiseArgs args) {
  const int64_t down = CeilDiv(args.x_rows, kTile), across = CeilDiv(args.y_rows, kTile);
  for (int64_t task = blockIdx.x; task < args.batch * down * across; task += gridDim.x) {
    const int64_t batch = task / across / down, row = task / across % down * kTile,
                  column = task % across * kTile;
    auto* const out =
        static_cast<Compute<T>*>(args.out) + (batch * args.x_rows + row) * args.y_rows + column;
    tiles.ForEach(batch * args.x_rows + row, args.x_rows - row, batch * args.y_rows + column,
                  args.y_rows - column,
                  [&](int i, int j, Compute<T> distance) { out[i * args.y_rows + j] = distance; });
  }
}

// A block takes a tile of queries through one part of the keys. One thread keeps each query's heap.
template <class T>
__global__ void __launch_bounds__(kThreads)
    NeighborsKernel(const DistanceTiles<T> tiles, const NearestParts<Compute<T>> nearest,
                    int64_t part_keys) {
  using F = Compute<T>;
  // Half a tile wide, so that in double it fits in shared memory beside SumTile's.
  constexpr int kWidth = kTile * sizeof(float) / sizeof(F);
  __shared__ F distances[kTile][kWidth + 1];
  const NeighborArgs& args = nearest.args;
  for (int64_t task = blockIdx.x; task < CeilDiv(args.x_rows, kTile) * nearest.parts;
       task += gridDim.x) {
    const int64_t part = task % nearest.parts, row = task / nearest.parts * kTile,
                  query = row + threadIdx.x;
    const bool keeps_heap = threadIdx.x < kTile && query < args.x_rows;
    const Nearest<F> heap = nearest.At(part, keeps_heap ? query : row);
    if (keeps_heap) heap.Clear();
    const int64_t end = (part + 1) * part_keys < args.y_rows ? (part + 1) * part_keys : args.y_rows;
    for (int64_t key = part * part_keys; key < end; key += kWidth) {
      const int keys = end - key < kWidth ? end - key : kWidth;
      tiles.ForEach(row, args.x_rows - row, key, keys,
                    [&](int i, int j, F distance) { distances[i][j] = distance; });
      __syncthreads();
      if (keeps_heap) {
        const F bound = heap.bound();
        for (int j = 0; j < keys; ++j) {
          const F distance = distances[threadIdx.x][j];
          if (!(distance >= bound) && !(args.exclude_self && key + j == query))
            heap.Offer(distance, key + j);
        }
      }
      __syncthreads();
    }
  }
}

template <class F>
__global__ void FinishNeighborsKernel(const NearestParts<F> nearest) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t query = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; query < nearest.args.x_rows;
       query += step) {
    nearest.Finish(query);
  }
}

template <class F>
__global__ void __launch_bounds__(kThreads) PullKernel(const PullArgs args) {
  const int64_t down = CeilDiv(args.x_rows, kTile), across = CeilDiv(args.length, kTile);
  for (int64_t task = blockIdx.x; task < args.batch * down * across; task += gridDim.x) {
    const int64_t batch = task / across / down, row = task / across % down * kTile,
                  column = task % across * kTile;
    const int64_t rows = args.x_rows - row, columns = args.length - column,
                  first = batch * args.x_rows + row;
    const F* const weights = static_cast<const F*>(args.weights) + first * args.y_rows;
    const F* const y = static_cast<const F*>(args.y) + batch * args.y_rows * args.length + column;
    const auto for_each_entry = [&](auto visit) {
#pragma unroll
      for (int e = 0; e < kOwn * kOwn; ++e) {
        const int i = e / kOwn, j = e % kOwn;
        if (OwnRow(i) < rows && OwnColumn(j) < columns)
          visit(i, j, (first + OwnRow(i)) * args.length + column + OwnColumn(j));
      }
    };
    F x[kOwn][kOwn] = {}, totals[kOwn][kOwn] = {};
    for_each_entry([&](int i, int j, int64_t at) { x[i][j] = static_cast<const F*>(args.x)[at]; });
    SumTile<true>(
        args.y_rows,
        [&](int i, int64_t key) { return i < rows ? weights[i * args.y_rows + key] : 0; },
        [&](int j, int64_t key) { return j < columns ? y[key * args.length + j] : 0; },
        [&](int i, int j, F weight, F other) { return weight * (x[i][j] - other); }, totals);
    for_each_entry([&](int i, int j, int64_t at) { static_cast<F*>(args.out)[at] = totals[i][j]; });
  }
}

// Calls launch(tiles, scratch) with `bytes` of scratch, after finding any directions.
template <class T, class Launch>
Error WithTiles(const PointSets& sets, int64_t bytes, Queue& queue, const Device& device,
                Launch launch) {
  using F = Compute<T>;
  DistanceTiles<T> tiles{{static_cast<const T*>(sets.x), sets.length, nullptr},
                         {static_cast<const T*>(sets.y), sets.length, nullptr},
                         sets.metric,
                         LeastTrustedSquare<F>(sets.length)};
  const int64_t x_rows = sets.batch * sets.x_rows, y_rows = sets.batch * sets.y_rows;
  const int64_t directions = sets.metric == Metric::kCosine ? x_rows + y_rows : 0;
  const int64_t total = RoundUp(bytes, 16) + directions * sizeof(Direction<F>);
  char* const memory = total > 0 ? static_cast<char*>(device.allocate(total)) : nullptr;
  if (total > 0 && memory == nullptr) return kOutOfMemory;
  if (directions > 0) {
    tiles.x.directions = reinterpret_cast<Direction<F>*>(memory + RoundUp(bytes, 16));
    tiles.y.directions = tiles.x.directions + x_rows;
    queue.Launch(DirectionsKernel<T>, CeilDiv(x_rows, kThreads), kThreads, tiles.x, x_rows);
    queue.Launch(DirectionsKernel<T>, CeilDiv(y_rows, kThreads), kThreads, tiles.y, y_rows);
  }
  launch(tiles, memory);
  return queue.error();
}

}  // namespace

Error Run(const PairwiseArgs& args, const Device& device) {
  if (!args.has_pairs()) return nullptr;
  Queue queue(device);
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    return WithTiles<T>(args, 0, queue, device, [&](const DistanceTiles<T>& tiles, char*) {
      const int64_t tasks = args.batch * CeilDiv(args.x_rows, kTile) * CeilDiv(args.y_rows, kTile);
      queue.Launch(PairwiseKernel<T>, tasks, kThreads, tiles, args);
    });
  });
}

Error Run(const NeighborArgs& args, const Device& device) {
  if (!args.has_pairs()) return nullptr;
  Queue queue(device);
  // Enough parts to fill the device, but none so short that merging them would be the work.
  const int64_t blocks = CeilDiv(args.x_rows, kTile),
                wanted = CeilDiv(2 * queue.processors(), blocks);
  const int64_t part_keys = RoundUp(std::max(CeilDiv(args.y_rows, wanted), 32 * args.k), kTile);
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    using F = Compute<T>;
    NearestParts<F> nearest{args, CeilDiv(args.y_rows, part_keys)};
    const int64_t bytes = nearest.spare_size() * (sizeof(int64_t) + sizeof(F));
    return WithTiles<T>(
        args, bytes, queue, device, [&](const DistanceTiles<T>& tiles, char* scratch) {
          nearest.spare_indices = reinterpret_cast<int64_t*>(scratch);
          nearest.spare_distances =
              reinterpret_cast<F*>(nearest.spare_indices + nearest.spare_size());
          queue.Launch(NeighborsKernel<T>, blocks * nearest.parts, kThreads, tiles, nearest,
                       part_keys);
          queue.Launch(FinishNeighborsKernel<F>, CeilDiv(args.x_rows, kWarp), kWarp, nearest);
        });
  });
}

Error Run(const PullArgs& args, const Device& device) {
  if (!args.has_x_elements()) return nullptr;
  Queue queue(device);
  const int64_t tasks = args.batch * CeilDiv(args.x_rows, kTile) * CeilDiv(args.length, kTile);
  queue.Launch(args.dtype == DType::kFloat64 ? PullKernel<double> : PullKernel<float>, tasks,
               kThreads, args);
  return queue.error();
}

}  // namespace normops::cuda
