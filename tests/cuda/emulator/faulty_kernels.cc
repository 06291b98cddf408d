// Kernels with a known fault each, to show that the emulator finds it.
#include <cuda_runtime.h>

namespace {

enum Fault { kNone, kMissingBarrier, kReadPastTheEnd, kDivergentBarrier };
constexpr int kThreads = 64;

__global__ void Mirror(const int* in, int* out, Fault fault) {
  __shared__ int shared[kThreads];
  shared[threadIdx.x] = in[threadIdx.x + (fault == kReadPastTheEnd)];
  if (fault == kDivergentBarrier && threadIdx.x == 40) return;
  if (fault != kMissingBarrier) __syncthreads();
  out[threadIdx.x] = shared[kThreads - 1 - threadIdx.x];
  shared[kThreads - 1 - threadIdx.x] = -1;
}

}  // namespace

extern "C" const char* faulty_mirror(const int* in, int* out, int fault) {
  const cudaLaunchConfig_t config{1, kThreads, nullptr};
  const cudaError_t error = cudaLaunchKernelEx(&config, Mirror, in, out, static_cast<Fault>(fault));
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
