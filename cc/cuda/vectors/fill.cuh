// The outputs of an op whose input is empty.
#ifndef NORMOPS_CUDA_VECTORS_FILL_CUH_
#define NORMOPS_CUDA_VECTORS_FILL_CUH_

#include "cc/core/vector_args.h"
#include "cc/cuda/base/runtime.cuh"
#include "cc/cuda/vectors/plan.h"

namespace normops::cuda {

template <class F>
__global__ void FillKernel(Tasks tasks, void* data, int64_t count, double value) {
  const int64_t i = tasks.own() * blockDim.x + threadIdx.x;
  if (i < count) static_cast<F*>(data)[i] = value;
}

inline Error Run(const Fill& fill, const Device& device) {
  Queue queue(device);
  if (fill.value == 0) {
    queue.Zero(fill.data, fill.count * SizeOf(fill.dtype));
  } else {
    queue.Launch(fill.dtype == DType::kFloat64 ? FillKernel<double> : FillKernel<float>,
                 CeilDiv(fill.count, kMaxThreads), kMaxThreads, fill.data, fill.count, fill.value);
  }
  return queue.error();
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_FILL_CUH_
