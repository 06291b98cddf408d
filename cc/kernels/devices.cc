#include "cc/kernels/devices.h"

#include <new>

#include "cc/cpu/base/pages.h"
#include "tsl/platform/denormal.h"

namespace normops {
namespace {

absl::Status NoWorkingMemory(const Op& op) {
  return absl::ResourceExhaustedError(
      absl::StrCat(op.type().name, " could not allocate its working memory"));
}

}  // namespace

absl::Status RunOnCpu(const Op& op, const Call& call, const cpu::ThreadPool& pool) {
  for (size_t i = 0; i < call.output_bytes.size(); ++i) {
    cpu::PreferHugePages(call.buffers.outputs[i], call.output_bytes[i]);
  }
  const tsl::port::ScopedFlushDenormal as_the_pool_does;
  try {
    op.Run(call.input_shapes, call.buffers, pool);
  } catch (const cpu::Cancelled&) {
    return absl::CancelledError(absl::StrCat(op.type().name, " was cancelled"));
  } catch (const std::bad_alloc&) {
    return NoWorkingMemory(op);
  }
  return absl::OkStatus();
}

#ifdef NORMOPS_CUDA_ARCHITECTURES
absl::Status RunOnGpu(const Op& op, const Call& call, void* stream,
                      absl::FunctionRef<void*(int64_t)> allocate) {
  bool refused = false;
  const auto noting_refusal = [&](int64_t bytes) {
    void* const memory = allocate(bytes);
    refused = memory == nullptr;
    return memory;
  };
  const cuda::Error error =
      op.Run(call.input_shapes, call.buffers, cuda::Device{stream, noting_refusal});
  if (error == nullptr) return absl::OkStatus();
  if (refused) return NoWorkingMemory(op);
  return absl::InternalError(absl::StrCat(op.type().name, ", built for ",
                                          NORMOPS_CUDA_ARCHITECTURES,
                                          ", could not launch a CUDA kernel: ", error));
}
#endif

}  // namespace normops
