// Reductions over part of a block, in a fixed order.
#ifndef NORMOPS_CUDA_TEAM_CUH_
#define NORMOPS_CUDA_TEAM_CUH_

#include "cc/cuda/plan.h"
#include "cc/cuda/runtime.cuh"

namespace normops::cuda {

// A few values in registers.
template <class F, int kCount>
struct Values {
  NORMOPS_SHARED F& operator[](int i) { return at[i]; }
  NORMOPS_SHARED const F& operator[](int i) const { return at[i]; }

  F at[kCount > 0 ? kCount : 1];
};

template <class F, int kCount>
NORMOPS_SHARED Values<F, kCount> operator+(Values<F, kCount> a, const Values<F, kCount>& b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a[i] += b[i];
  return a;
}

struct Plus {
  template <class F>
  NORMOPS_SHARED F operator()(F a, F b) const {
    return a + b;
  }
};

// This thread's place in its team.
__device__ __forceinline__ int Rank(Team team) {
  return (threadIdx.x & (team.end - 1)) / team.first;
}

// Replaces each value by its combination over the thread's team. The whole block must call it.
template <class F, int kCount, class Combiner = Plus>
__device__ __forceinline__ void Combine(Values<F, kCount>& values, Team team,
                                        Combiner combine = {}) {
  for (int distance = team.first; distance < team.end && distance < kWarp; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = combine(values[i], __shfl_xor_sync(0xffffffff, values[i], distance));
    }
  }
  const Team warps{team.first > kWarp ? team.first : kWarp, team.end};
  if (warps.end <= warps.first) return;

  // Across warps the values meet in shared memory, a batch at a time. Each warp takes its turn to
  // combine one, and leaves the result in the first warp's place.
  constexpr int kBatch = kCount < 48 / sizeof(F) ? kCount : 48 / sizeof(F);
  __shared__ F shared[kBatch][kMaxThreads];
  const int rank = Rank(warps), home = threadIdx.x - rank * warps.first;
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    const int count = kCount - first < kBatch ? kCount - first : kBatch;
#pragma unroll
    for (int i = 0; i < count; ++i) shared[i][threadIdx.x] = values[first + i];
    __syncthreads();
    for (int i = rank; i < count; i += warps.size()) {
      // Two chains, of the even and the odd warps, halve the latency and the rounding error.
      F even = shared[i][home], odd = shared[i][home + warps.first];
      for (int other = 2 * warps.first; other < warps.end; other += 2 * warps.first) {
        even = combine(even, shared[i][home + other]);
        odd = combine(odd, shared[i][home + other + warps.first]);
      }
      shared[i][home] = combine(even, odd);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < count; ++i) values[first + i] = shared[i][home];
    __syncthreads();
  }
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_TEAM_CUH_
