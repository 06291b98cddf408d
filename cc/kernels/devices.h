// Runs an op's arguments on a back end, for the OpKernels and for XLA alike.
#ifndef NORMOPS_KERNELS_DEVICES_H_
#define NORMOPS_KERNELS_DEVICES_H_

#include <new>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "cc/cpu/backend.h"
#include "tsl/platform/denormal.h"

#ifdef NORMOPS_CUDA_ARCHITECTURES
#include "cc/cuda/backend.h"
#endif

namespace normops {

inline absl::Status NoWorkingMemory(const char* op) {
  return absl::ResourceExhaustedError(absl::StrCat(op, " could not allocate its working memory"));
}

template <class Args>
absl::Status RunOnCpu(const char* op, const Args& args, const cpu::ThreadPool& pool) {
  const tsl::port::ScopedFlushDenormal as_the_pool_does;
  try {
    cpu::Run(args, pool);
  } catch (const std::bad_alloc&) {
    return NoWorkingMemory(op);
  }
  return absl::OkStatus();
}

#ifdef NORMOPS_CUDA_ARCHITECTURES
// allocate(bytes) gives device memory for this stream, or null.
template <class Args, class Allocate>
absl::Status RunOnGpu(const char* op, const Args& args, void* stream, Allocate allocate) {
  bool refused = false;
  const cuda::Error error = cuda::Run(args, {stream, [&](int64_t bytes) {
                                               void* const memory = allocate(bytes);
                                               refused = memory == nullptr;
                                               return memory;
                                             }});
  if (error == nullptr) return absl::OkStatus();
  if (refused) return NoWorkingMemory(op);
  return absl::InternalError(absl::StrCat(op, ", built for ", NORMOPS_CUDA_ARCHITECTURES,
                                          ", could not launch a CUDA kernel: ", error));
}
#endif

}  // namespace normops

#endif  // NORMOPS_KERNELS_DEVICES_H_
