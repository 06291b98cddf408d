// Reductions over part of a block, in a fixed order.
#ifndef NORMOPS_CUDA_BASE_TEAM_CUH_
#define NORMOPS_CUDA_BASE_TEAM_CUH_

#include "cc/cuda/base/block.h"
#include "cc/cuda/base/runtime.cuh"

namespace normops::cuda {

// A few values in registers.
template <class F, int kCount>
struct Values {
  NORMOPS_HOST_DEVICE F& operator[](int i) { return at[i]; }
  NORMOPS_HOST_DEVICE const F& operator[](int i) const { return at[i]; }

  F at[kCount > 0 ? kCount : 1];
};

template <class F, int kCount>
NORMOPS_HOST_DEVICE Values<F, kCount> operator+(Values<F, kCount> a, const Values<F, kCount>& b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a[i] += b[i];
  return a;
}

struct Plus {
  template <class F>
  NORMOPS_HOST_DEVICE F operator()(F a, F b) const {
    return a + b;
  }
};

inline constexpr unsigned kWholeWarp = 0xffffffff;

// This thread's place in its team.
__device__ __forceinline__ int Rank(Team team) {
  return threadIdx.x >> team.shift & (team.size - 1);
}

// Replaces each value by its combination over the thread's team. The whole block, of at most
// kThreads, must call it.
template <int kThreads = kMaxThreads, class F, int kCount, class Combiner = Plus>
__device__ __forceinline__ void Combine(Values<F, kCount>& values, Team team,
                                        Combiner combine = {}) {
  constexpr int kWarpShift = Log2(kWarp);
  const int span = team.size << team.shift;
#pragma unroll 1
  for (int distance = 1 << team.shift; distance < span && distance < kWarp; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = combine(values[i], __shfl_xor_sync(kWholeWarp, values[i], distance));
    }
  }
  const int shift = std::max(team.shift, kWarpShift), step = 1 << shift;
  const Team warps{shift, span >> shift};
  if (warps.size <= 1) return;

  // Across warps the values meet in shared memory. Each warp takes its turn to combine one, and
  // leaves the result in the first warp's place.
  __shared__ F shared[kCount][kThreads];
  const int rank = Rank(warps), home = threadIdx.x - rank * step;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[i][threadIdx.x] = values[i];
  __syncthreads();
#pragma unroll 1
  for (int i = rank; i < kCount; i += warps.size) {
    // Two chains, of the even and the odd warps, halve the latency and the rounding error.
    F even = shared[i][home], odd = shared[i][home + step];
#pragma unroll 1
    for (int other = 2 * step; other < span; other += 2 * step) {
      even = combine(even, shared[i][home + other]);
      odd = combine(odd, shared[i][home + other + step]);
    }
    shared[i][home] = combine(even, odd);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = shared[i][home];
  __syncthreads();
}

// The same for many values, a few at a time, which takes less shared memory.
template <class F, int kCount>
__device__ __forceinline__ void CombineInBatches(Values<F, kCount>& values, Team team) {
  constexpr int kBatch = kCount % 4 == 0 ? 4 : kCount % 3 == 0 ? 3 : kCount;
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    Values<F, kBatch> batch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[first + i];
    Combine(batch, team);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[first + i] = batch[i];
  }
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BASE_TEAM_CUH_
