// A C interface to cc/cuda, for ctypes. It builds on the real runtime and on the emulator alike.
#include <cuda_runtime.h>

#include "cc/cuda/backend.h"
#include "tests/support/backend_api.h"

namespace {

const char* Describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

template <class Args>
const char* RunBackend(const Args& args, void* stream, Allocate allocate) {
  return normops::cuda::Run(args, {stream, allocate});
}

extern "C" {

const char* device_allocate(void** data, size_t bytes) { return Describe(cudaMalloc(data, bytes)); }
const char* device_free(void* data) { return Describe(cudaFree(data)); }
const char* device_copy(void* to, const void* from, size_t bytes) {
  return Describe(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

}  // extern "C"
