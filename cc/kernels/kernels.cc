// The one OpKernel: it validates through the op's signature, allocates, and calls a back end.
#include <functional>
#include <utility>

#include "cc/cpu/pages.h"
#include "cc/kernels/devices.h"
#include "cc/ops/all.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef NORMOPS_CUDA_ARCHITECTURES
#include "xla/stream_executor/stream.h"
#endif

namespace normops {
namespace {

using tensorflow::OpKernelContext;

struct Cpu {
  template <class Args>
  static absl::Status Run(OpKernelContext* context, const char* op, const Args& args) {
    for (int i = 0; i < context->num_outputs(); ++i) {
      cpu::PreferHugePages(context->mutable_output(i)->data(),
                           context->mutable_output(i)->TotalBytes());
    }
    const auto& workers = *context->device()->tensorflow_cpu_worker_threads();
    const auto schedule = [&](std::function<void()> task) {
      workers.workers->Schedule(std::move(task));
    };
    return RunOnCpu(op, args, {workers.num_threads, schedule});
  }
};

template <class Signature, class Device>
class Kernel : public tensorflow::OpKernel {
 public:
  explicit Kernel(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, ReadAttrsOf(context->def(), signature_));
  }

  void Compute(OpKernelContext* context) override {
    Shapes inputs;
    Buffers buffers;
    for (int i = 0; i < context->num_inputs(); ++i) {
      inputs.push_back(context->input(i).shape());
      buffers.inputs.push_back(context->input(i).data());
    }
    OP_REQUIRES_VALUE(const Shapes outputs, context, signature_.OutputShapes(inputs));
    for (int i = 0; i < context->num_outputs(); ++i) {
      tensorflow::TensorShape shape;
      outputs[i].AsTensorShape(&shape);
      tensorflow::Tensor* output;
      // TensorFlow hands over an input only when nothing else, a gradient included, refers to it.
      OP_REQUIRES_OK(context, i == 0 && Signature::kReusableInput >= 0
                                  ? context->forward_input_or_allocate_output(
                                        {Signature::kReusableInput}, i, shape, &output)
                                  : context->allocate_output(i, shape, &output));
      buffers.outputs.push_back(output->data());
    }
    OP_REQUIRES_OK(context, Device::Run(context, Signature::kOp, signature_.Bind(inputs, buffers)));
  }

 private:
  Signature signature_;
};

#define NORMOPS_REGISTER(Signature, DEVICE, Backend)                                               \
  REGISTER_KERNEL_BUILDER(Name(Signature::kOp)                                                     \
                              .Device(tensorflow::DEVICE)                                          \
                              .TypeConstraint("T", {tensorflow::DT_HALF, tensorflow::DT_BFLOAT16,  \
                                                    tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE}), \
                          Kernel<Signature, Backend>);

#define NORMOPS_REGISTER_CPU(Signature) NORMOPS_REGISTER(Signature, DEVICE_CPU, Cpu)
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_REGISTER_CPU)

#ifdef NORMOPS_CUDA_ARCHITECTURES
struct Gpu {
  template <class Args>
  static absl::Status Run(OpKernelContext* context, const char* op, const Args& args) {
    // It may be freed before the kernels run: the allocator reuses it only later in this stream.
    tensorflow::Tensor scratch;
    void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    return RunOnGpu(op, args, stream, [&](int64_t bytes) {
      const bool allocated = context->allocate_temp(tensorflow::DT_UINT8, {bytes}, &scratch).ok();
      return allocated ? scratch.data() : nullptr;
    });
  }
};

#define NORMOPS_REGISTER_GPU(Signature) NORMOPS_REGISTER(Signature, DEVICE_GPU, Gpu)
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_REGISTER_GPU)
#endif

}  // namespace
}  // namespace normops
