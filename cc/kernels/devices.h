// Runs an op on a device, for the OpKernel and for XLA alike.
#ifndef NORMOPS_KERNELS_DEVICES_H_
#define NORMOPS_KERNELS_DEVICES_H_

#include "absl/status/status.h"
#include "cc/ops/op.h"

namespace normops {

// One call's tensors. Their shapes have passed the op's checks.
struct Call {
  void AddInput(Shape shape, const void* data) {
    input_shapes.push_back(std::move(shape));
    buffers.inputs.push_back(data);
  }
  void AddOutput(void* data, size_t bytes) {
    buffers.outputs.push_back(data);
    output_bytes.push_back(data ? bytes : 0);
  }

  Shapes input_shapes;
  Buffers buffers;
  absl::InlinedVector<size_t, 2> output_bytes;
};

absl::Status RunOnCpu(const Op& op, const Call& call, const cpu::ThreadPool& pool);

#ifdef NORMOPS_CUDA_ARCHITECTURES
// allocate(bytes) gives device memory for this stream, or null.
absl::Status RunOnGpu(const Op& op, const Call& call, void* stream,
                      absl::FunctionRef<void*(int64_t)> allocate);
#endif

}  // namespace normops

#endif  // NORMOPS_KERNELS_DEVICES_H_
