// The second, deterministic half of a sum over vectors: adding up what each group of blocks left.
#ifndef NORMOPS_CUDA_VECTORS_COLUMN_SUMS_CUH_
#define NORMOPS_CUDA_VECTORS_COLUMN_SUMS_CUH_

#include "cc/core/rescaled_vector.h"
#include "cc/cuda/base/team.cuh"

namespace normops::cuda {

// out[c] = the sum over r of matrix[r][c], with a column to each thread `across` a block.
template <class F, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    ColumnSumsKernel(Tasks tasks, const F* matrix, int64_t rows, int64_t columns, Team across,
                     Team down, Out* out) {
  const int64_t column = tasks.own() * across.size + Rank(across);
  CompensatedSum sum;
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = Rank(down); row < rows; row += down.size) {
      sum.Add(matrix[row * columns + column]);
    }
  }
  Values<double, 1> total{{sum.value()}};
  Combine(total, down);
  if (Rank(down) == 0 && column < columns) out[column] = Out(static_cast<F>(total[0]));
}

template <class F, class Out>
void SumColumns(Queue& queue, const F* matrix, int64_t rows, int64_t columns, Out* out) {
  // As many threads down a column as it can use, while a row's still read a whole sector.
  int width = columns == 1 ? 1 : 8;
  while (width < kMaxThreads && kMaxThreads / width > rows) width *= 2;
  const Team across = Team::Adjacent(width);
  queue.Launch(ColumnSumsKernel<F, Out>, CeilDiv(columns, width), kMaxThreads, matrix, rows,
               columns, across, across.Across(kMaxThreads), out);
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_COLUMN_SUMS_CUH_
