// Deals the tiles of a batch of matrices to tasks.
#ifndef NORMOPS_CUDA_PAIRS_CORNER_CUH_
#define NORMOPS_CUDA_PAIRS_CORNER_CUH_

#include "cc/cuda/pairs/tile_loop.cuh"

namespace normops::cuda {

// Where a task's tile lies in a batch of matrices.
struct Corner {
  __device__ __forceinline__ Corner(int64_t task, int64_t rows, int64_t columns) {
    const int64_t down = CeilDiv(rows, kTile), across = CeilDiv(columns, kTile);
    batch = task / across / down;
    row = task / across % down * kTile;
    column = task % across * kTile;
  }

  int64_t batch, row, column;
};

inline int64_t CountTiles(int64_t batch, int64_t rows, int64_t columns) {
  return batch * CeilDiv(rows, kTile) * CeilDiv(columns, kTile);
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_PAIRS_CORNER_CUH_
