// The one OpKernel: it validates through the op's signature, allocates, and calls a back end.
#include <functional>
#include <utility>

#include "cc/kernels/devices.h"
#include "cc/kernels/register_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef NORMOPS_CUDA_ARCHITECTURES
#include "xla/stream_executor/stream.h"
#endif

namespace normops {
namespace {

using tensorflow::OpKernelContext;

absl::Status OnCpu(OpKernelContext* context, const Op& op, const Call& call) {
  const auto& workers = *context->device()->tensorflow_cpu_worker_threads();
  tensorflow::CancellationManager* const step = context->cancellation_manager();
  return RunOnCpu(
      op, call,
      {workers.num_threads,
       [&](std::function<void()> task) { workers.workers->Schedule(std::move(task)); },
       [step] { return step != nullptr && (step->IsCancelled() || step->IsCancelling()); }});
}

#ifdef NORMOPS_CUDA_ARCHITECTURES
absl::Status OnGpu(OpKernelContext* context, const Op& op, const Call& call) {
  // It may be freed before the kernels run: the allocator reuses it only later in this stream.
  tensorflow::Tensor scratch;
  void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
  return RunOnGpu(op, call, stream, [&](int64_t bytes) {
    const bool allocated = context->allocate_temp(tensorflow::DT_UINT8, {bytes}, &scratch).ok();
    return allocated ? scratch.data() : nullptr;
  });
}
#endif

template <absl::Status (*kRunOnDevice)(OpKernelContext*, const Op&, const Call&)>
class Kernel : public tensorflow::OpKernel {
 public:
  Kernel(tensorflow::OpKernelConstruction* context, const OpType& type) : OpKernel(context) {
    OP_REQUIRES_VALUE(op_, context, type.Make(context->def()));
  }

  void Compute(OpKernelContext* context) override {
    const OpType& type = op_->type();
    Call call;
    for (int i = 0; i < context->num_inputs(); ++i) {
      call.AddInput(context->input(i).shape(), context->input(i).data());
    }
    OP_REQUIRES_VALUE(const Shapes outputs, context, op_->OutputShapes(call.input_shapes));
    for (int i = 0; i < context->num_outputs(); ++i) {
      tensorflow::TensorShape shape;
      outputs[i].AsTensorShape(&shape);
      tensorflow::Tensor* output;
      // TensorFlow hands over an input only when nothing else, a gradient included, refers to it.
      OP_REQUIRES_OK(context, i == type.reusing_output && type.reusable_input >= 0
                                  ? context->forward_input_or_allocate_output({type.reusable_input},
                                                                              i, shape, &output)
                                  : context->allocate_output(i, shape, &output));
      const bool skipped = i >= type.first_skippable_output && !context->output_required(i);
      call.AddOutput(skipped ? nullptr : output->data(), output->TotalBytes());
    }
    OP_REQUIRES_OK(context, kRunOnDevice(context, *op_, call));
  }

 private:
  std::unique_ptr<const Op> op_;
};

[[maybe_unused]] const bool kRegistered = ForEachOpType([](const OpType& type) {
  RegisterKernel<Kernel<OnCpu>>(type, "CPU");
#ifdef NORMOPS_CUDA_ARCHITECTURES
  if (type.has_gpu_kernel) RegisterKernel<Kernel<OnGpu>>(type, "GPU");
#endif
});

}  // namespace
}  // namespace normops
