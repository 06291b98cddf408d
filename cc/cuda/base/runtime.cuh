// The only seam to the CUDA runtime. The tests put an emulation behind these same three headers.
#ifndef NORMOPS_CUDA_BASE_RUNTIME_CUH_
#define NORMOPS_CUDA_BASE_RUNTIME_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>

#include "cc/core/types.h"
#include "cc/cuda/backend.h"

namespace normops::cuda {

inline constexpr Error kOutOfMemory = "out of device memory for scratch";

template <class Visitor>
auto VisitType(DType dtype, Visitor visit) {
  return VisitStorageType<__half, __nv_bfloat16>(dtype, visit);
}

// Every kernel's first parameter.
struct Tasks {
  __device__ __forceinline__ int64_t own() const { return first + blockIdx.x; }

  int64_t first;  // of this grid
  int64_t count;  // of all grids
};

// Queues work on a stream. After the first error it queues nothing more.
class Queue {
 public:
  explicit Queue(const Device& device) : stream_(static_cast<cudaStream_t>(device.stream)) {
    int ordinal = 0;
    if (ok()) status_ = cudaGetDevice(&ordinal);
    if (ok()) {
      status_ = cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, ordinal);
    }
    if (ok()) status_ = cudaDeviceGetAttribute(&max_blocks_, cudaDevAttrMaxGridDimX, ordinal);
  }

  int processors() const { return processors_; }
  Error error() const { return ok() ? nullptr : cudaGetErrorString(status_); }

  // Runs a block for each task, in as many grids as that takes.
  template <class... Parameters, class... Arguments>
  void Launch(void (*kernel)(Tasks, Parameters...), int64_t tasks, int threads,
              Arguments... arguments) {
    assert(tasks >= 0 && threads > 0 && threads % 32 == 0);
    for (int64_t first = 0; first < tasks && ok(); first += max_blocks_) {
      cudaLaunchConfig_t config{};
      config.gridDim = dim3(std::min<int64_t>(tasks - first, max_blocks_));
      config.blockDim = dim3(threads);
      config.stream = stream_;
      status_ = cudaLaunchKernelEx(&config, kernel, Tasks{first, tasks}, arguments...);
    }
  }

  void Zero(void* data, int64_t bytes) {
    if (ok() && data != nullptr && bytes > 0) status_ = cudaMemsetAsync(data, 0, bytes, stream_);
  }

 private:
  bool ok() const { return status_ == cudaSuccess; }

  cudaStream_t stream_;
  cudaError_t status_ = cudaSuccess;
  int processors_ = 1, max_blocks_ = 1;
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BASE_RUNTIME_CUH_
