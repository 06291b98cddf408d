// As much of CUDA as cc/cuda uses, for the host compiler. Device memory is the heap.
#ifndef NORMOPS_EMULATOR_CUDA_RUNTIME_H_
#define NORMOPS_EMULATOR_CUDA_RUNTIME_H_

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one at a time, so they can all use the same array.
#define __shared__ static

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxGridDimX };
enum cudaMemcpyKind { cudaMemcpyDefault };
using cudaStream_t = struct EmulatedStream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {

struct Settings {
  int reversed;  // run blocks, warps and threads from the last to the first
  int processors, max_blocks, max_threads;
  int launches;  // counts up
};
extern Settings settings;

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
uint64_t ShuffleXor(uint64_t bits, int distance, int line);

}  // namespace emulator

// Threads that wait together must have called from the same line.
int __syncthreads_or(int predicate, int line = __builtin_LINE());
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }

// Only for whole warps.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  if (mask != 0xffffffff) std::abort();
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::ShuffleXor(bits, distance, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline void atomicOr(unsigned long long* word, unsigned long long bits) { *word |= bits; }
inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return emulator::RunGrid(*config, [&] { kernel(arguments...); });
}

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                : "threads diverged at a barrier or a shuffle";
}

inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const emulator::Settings& settings = emulator::settings;
  *value = attribute == cudaDevAttrMaxGridDimX ? settings.max_blocks : settings.processors;
  return cudaSuccess;
}
inline cudaError_t cudaMalloc(void** data, size_t bytes) {
  return *data = std::malloc(bytes), cudaSuccess;
}
inline cudaError_t cudaFree(void* data) { return std::free(data), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
  return std::memset(data, byte, bytes), cudaSuccess;
}

#endif  // NORMOPS_EMULATOR_CUDA_RUNTIME_H_
