// The CUDA back end. Each call queues its kernels on the device's stream and returns at once.
#ifndef NORMOPS_CUDA_BACKEND_H_
#define NORMOPS_CUDA_BACKEND_H_

#include <cstdint>
#include <functional>

namespace normops::cuda {

struct Device {
  void* stream;
  // Scratch memory aligned to 16 bytes that lasts until the queued kernels have run, or null.
  // Called at most once.
  std::function<void*(int64_t bytes)> allocate;
};

// Null on success, else a description that is never freed.
using Error = const char*;

// Each op's source file defines this for its own arguments.
template <class Args>
[[nodiscard]] Error Run(const Args& args, const Device& device);

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BACKEND_H_
