// A C interface to cc/cuda, for ctypes. It builds on the real runtime and on the emulator alike.
#include <cuda_runtime.h>

#include "cc/cuda/backend.h"

namespace {

using Allocate = void* (*)(int64_t);

const char* Describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

#define NORMOPS_ENTRY(name, Args)                                                \
  const char* name(const normops::Args* args, void* stream, Allocate allocate) { \
    return normops::cuda::Run(*args, {stream, allocate});                        \
  }

extern "C" {

NORMOPS_ENTRY(normalize, NormalizeArgs)
NORMOPS_ENTRY(normalize_grad, NormalizeGradArgs)
NORMOPS_ENTRY(distance, DistanceArgs)
NORMOPS_ENTRY(distance_grad, DistanceGradArgs)
NORMOPS_ENTRY(cosine, CosineArgs)
NORMOPS_ENTRY(cosine_grad, CosineGradArgs)
NORMOPS_ENTRY(pairwise, PairwiseArgs)
NORMOPS_ENTRY(pull, PullArgs)
NORMOPS_ENTRY(neighbors, NeighborArgs)

const char* device_allocate(void** data, size_t bytes) { return Describe(cudaMalloc(data, bytes)); }
const char* device_free(void* data) { return Describe(cudaFree(data)); }
const char* device_copy(void* to, const void* from, size_t bytes) {
  return Describe(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

}  // extern "C"
