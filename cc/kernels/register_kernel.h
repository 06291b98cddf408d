// REGISTER_KERNEL_BUILDER for an op whose name is known only when the library loads.
#ifndef NORMOPS_KERNELS_REGISTER_KERNEL_H_
#define NORMOPS_KERNELS_REGISTER_KERNEL_H_

#include <memory>

#include "cc/ops/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace normops {

// Kernel is constructed from TensorFlow's context and the op's type.
template <class Kernel>
void RegisterKernel(const OpType& type, const char* device) {
  struct Factory : tensorflow::kernel_factory::OpKernelFactory {
    explicit Factory(const OpType& type) : type(type) {}
    tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* context) override {
      return new Kernel(context, type);
    }

    const OpType& type;
  };
  tensorflow::KernelDefBuilder definition(type.name);
  definition.Device(device).TypeConstraint("T", {tensorflow::DT_HALF, tensorflow::DT_BFLOAT16,
                                                 tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE});
  tensorflow::kernel_factory::OpKernelRegistrar(definition.Build(), type.name,
                                                std::make_unique<Factory>(type));
}

}  // namespace normops

#endif  // NORMOPS_KERNELS_REGISTER_KERNEL_H_
