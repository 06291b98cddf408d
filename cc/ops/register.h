// NORMOPS_REGISTER_OP(Signature) is REGISTER_OP for our ops. It also gives the op its shape
// function and its kernels for the CPU, the GPU and XLA.
//
// Saved models hold each op's name, inputs, outputs and attributes: the only change allowed is a
// new attribute with a default. An optional input or output is a list of no or one tensor, so that
// an absent one costs nothing. `epsilon` is a decimal string, because a float attribute would round
// it to 32 bits.
#ifndef NORMOPS_OPS_REGISTER_H_
#define NORMOPS_OPS_REGISTER_H_

#include <memory>

#include "cc/ops/op.h"
#include "tensorflow/core/framework/op.h"

namespace normops {

inline constexpr char kFloatType[] = "T: {half, bfloat16, float, double}";
inline constexpr char kComputeType[] =
    "Tout: {float, double}";  // float32 beside a 16-bit T, else T

absl::Status InferShapes(const OpType& type,
                         tensorflow::shape_inference::InferenceContext* context);

template <class Signature>
class OpOf final : public Op {
 public:
  static absl::StatusOr<std::unique_ptr<const Op>> Make(const Attrs& attrs) {
    auto op = std::make_unique<OpOf>();
    TF_RETURN_IF_ERROR(op->signature_.ReadAttrs(attrs));
    return std::unique_ptr<const Op>(std::move(op));
  }

  static constexpr OpType kType{Signature::kOp,
                                Signature::kHasGpuKernel,
                                Signature::kKeepsShape,
                                Signature::kReusableInput,
                                Signature::kReusingOutput,
                                Signature::kFirstSkippableOutput,
                                Signature::Padding,
                                Make};

  const OpType& type() const override { return kType; }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const override {
    return signature_.OutputShapes(inputs);
  }
  int OutputAxis(InputAxis from, int output) const override {
    return signature_.OutputAxis(from, output);
  }
  void Run(const Shapes& inputs, const Buffers& buffers,
           const cpu::ThreadPool& pool) const override {
    cpu::Run(signature_.Bind(inputs, buffers), pool);
  }
#ifdef NORMOPS_CUDA_ARCHITECTURES
  cuda::Error Run(const Shapes& inputs, const Buffers& buffers,
                  const cuda::Device& device) const override {
    if constexpr (Signature::kHasGpuKernel)
      return cuda::Run(signature_.Bind(inputs, buffers), device);
    return "this op has no GPU kernel";
  }
#endif

 private:
  Signature signature_;
};

#define NORMOPS_REGISTER_OP(Signature)                                                 \
  [[maybe_unused]] const bool k##Signature##Added = AddOpType(OpOf<Signature>::kType); \
  REGISTER_OP(Signature::kOp).SetShapeFn([](auto* context) {                           \
    return InferShapes(OpOf<Signature>::kType, context);                               \
  })

}  // namespace normops

#endif  // NORMOPS_OPS_REGISTER_H_
