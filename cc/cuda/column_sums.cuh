// The second, deterministic half of a sum over vectors: adding up what each group of blocks left.
#ifndef NORMOPS_CUDA_COLUMN_SUMS_CUH_
#define NORMOPS_CUDA_COLUMN_SUMS_CUH_

#include "cc/core/rescaled_vector.h"
#include "cc/cuda/team.cuh"

namespace normops::cuda {

// out[c] = the sum over r of matrix[r][c], with `width` columns to a block.
template <class F, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    ColumnSumsKernel(const F* matrix, int64_t rows, int64_t columns, int width, Out* out) {
  const Team across{1, width}, down{width, kMaxThreads};
  for (int64_t task = blockIdx.x; task * width < columns; task += gridDim.x) {
    const int64_t column = task * width + Rank(across);
    CompensatedSum sum;
    for (int64_t row = Rank(down); row < rows && column < columns; row += down.size()) {
      sum.Add(matrix[row * columns + column]);
    }
    Values<double, 1> total{{sum.value()}};
    Combine(total, down);
    if (Rank(down) == 0 && column < columns) out[column] = Out(static_cast<F>(total[0]));
  }
}

template <class F, class Out>
void SumColumns(Queue& queue, const F* matrix, int64_t rows, int64_t columns, Out* out) {
  // As many threads down a column as it can use, while a row's still read a whole sector.
  int width = columns == 1 ? 1 : 8;
  while (width < kMaxThreads && kMaxThreads / width > rows) width *= 2;
  queue.Launch(ColumnSumsKernel<F, Out>, CeilDiv(columns, width), kMaxThreads, matrix, rows,
               columns, width, out);
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_COLUMN_SUMS_CUH_
