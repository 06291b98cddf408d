// The CUDA back end. Each call queues its kernels on the device's stream and returns at once.
#ifndef NORMOPS_CUDA_BACKEND_H_
#define NORMOPS_CUDA_BACKEND_H_

#include <cstdint>
#include <functional>

#include "cc/core/args.h"

namespace normops::cuda {

struct Device {
  void* stream;
  // Scratch memory aligned to 16 bytes that lasts until the queued kernels have run, or null.
  // Called at most once.
  std::function<void*(int64_t bytes)> allocate;
};

// Null on success, else a description that is never freed.
using Error = const char*;

[[nodiscard]] Error Run(const NormalizeArgs& args, const Device& device);
[[nodiscard]] Error Run(const NormalizeGradArgs& args, const Device& device);
[[nodiscard]] Error Run(const DistanceArgs& args, const Device& device);
[[nodiscard]] Error Run(const DistanceGradArgs& args, const Device& device);
[[nodiscard]] Error Run(const CosineArgs& args, const Device& device);
[[nodiscard]] Error Run(const CosineGradArgs& args, const Device& device);
[[nodiscard]] Error Run(const PairwiseArgs& args, const Device& device);
[[nodiscard]] Error Run(const PullArgs& args, const Device& device);
[[nodiscard]] Error Run(const NeighborArgs& args, const Device& device);

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BACKEND_H_
