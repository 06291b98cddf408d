// The only seam to the CUDA runtime. The tests put an emulation behind these same three headers.
#ifndef NORMOPS_CUDA_RUNTIME_CUH_
#define NORMOPS_CUDA_RUNTIME_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "cc/cuda/backend.h"

namespace normops::cuda {

inline constexpr Error kOutOfMemory = "out of device memory for scratch";

template <class Visitor>
auto VisitType(DType dtype, Visitor visit) {
  return VisitStorageType<__half, __nv_bfloat16>(dtype, visit);
}

// Queues work on a stream. After the first error it queues nothing more.
class Queue {
 public:
  explicit Queue(const Device& device) : stream_(static_cast<cudaStream_t>(device.stream)) {
    int ordinal = 0;
    if (ok()) status_ = cudaGetDevice(&ordinal);
    if (ok())
      status_ = cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, ordinal);
    if (ok()) status_ = cudaDeviceGetAttribute(&max_blocks_, cudaDevAttrMaxGridDimX, ordinal);
  }

  int processors() const { return processors_; }
  Error error() const { return ok() ? nullptr : cudaGetErrorString(status_); }

  // The grid may have fewer blocks than there are tasks, so kernels step by gridDim.x.
  template <class... Parameters, class... Arguments>
  void Launch(void (*kernel)(Parameters...), int64_t tasks, int threads, Arguments... arguments) {
    if (!ok() || tasks == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(std::min<int64_t>(tasks, max_blocks_));
    config.blockDim = dim3(threads);
    config.stream = stream_;
    status_ = cudaLaunchKernelEx(&config, kernel, arguments...);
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

#endif  // NORMOPS_CUDA_RUNTIME_CUH_
