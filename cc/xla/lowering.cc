// Turns each op into its custom call when TensorFlow compiles a function with XLA.
#include <atomic>
#include <vector>

#include "cc/kernels/register_kernel.h"
#include "cc/xla/custom_call.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace normops {
namespace {

// TensorFlow does not tell Python how often XLA compiles a function, so the tests read it off this.
std::atomic<int64_t> lowered_ops{0};

xla::Shape RowMajor(xla::PrimitiveType type, absl::Span<const int64_t> dimensions) {
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, dimensions);
}

// A size known only at run time, as after tf.boolean_mask. XLA keeps a buffer of its upper bound.
struct DynamicSize {
  InputAxis from;
  int64_t bound;
  xla::XlaOp size;
};

// A custom call takes static shapes only. It gets the whole buffer, with `padding` in the unused
// part.
xla::XlaOp Pad(int index, xla::XlaOp input, const xla::Shape& shape, double padding,
               std::vector<DynamicSize>& sizes) {
  const int rank = shape.dimensions().size();
  const size_t first = sizes.size();
  for (int axis = 0; axis < rank; ++axis) {
    if (!shape.is_dynamic_dimension(axis)) continue;
    sizes.push_back(
        {{index, rank, axis}, shape.dimensions(axis), xla::GetDimensionSize(input, axis)});
    input = xla::RemoveDynamicDimension(input, axis);
  }
  for (size_t i = first; i < sizes.size(); ++i) {
    xla::XlaBuilder* builder = input.builder();
    const xla::XlaOp position =
        xla::Iota(builder, RowMajor(xla::S32, shape.dimensions()), sizes[i].from.axis);
    const xla::XlaOp filler =
        xla::ConvertElementType(xla::ConstantR0<float>(builder, padding), shape.element_type());
    input = xla::Select(xla::Lt(position, sizes[i].size), input,
                        xla::Broadcast(filler, shape.dimensions()));
  }
  return input;
}

class Lowering : public tensorflow::XlaOpKernel {
 public:
  Lowering(tensorflow::OpKernelConstruction* context, const OpType& type)
      : XlaOpKernel(context), config_(EncodeBackendConfig(context->def())) {
    OP_REQUIRES_VALUE(op_, context, type.Make(context->def()));
  }

  void Compile(tensorflow::XlaOpKernelContext* context) override {
    ++lowered_ops;
    Shapes inputs;
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> operand_shapes, result_shapes;
    std::vector<DynamicSize> dynamic_sizes;
    for (int i = 0; i < context->num_inputs(); ++i) {
      OP_REQUIRES_VALUE(const xla::Shape shape, context, context->InputXlaShape(i));
      inputs.emplace_back(shape.dimensions());
      operands.push_back(Pad(i, context->Input(i), shape, op_->type().padding(i), dynamic_sizes));
      operand_shapes.push_back(RowMajor(shape.element_type(), shape.dimensions()));
    }
    OP_REQUIRES_VALUE(const Shapes outputs, context, op_->OutputShapes(inputs));
    for (int i = 0; i < context->num_outputs(); ++i) {
      result_shapes.push_back(RowMajor(context->output_xla_type(i), outputs[i].dim_sizes()));
    }

    const xla::XlaOp call = xla::CustomCallWithLayout(
        context->builder(), op_->type().name, operands,
        xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes, config_,
        /*has_side_effect=*/false, /*output_operand_aliasing=*/{},
        /*literal=*/nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    for (int i = 0; i < context->num_outputs(); ++i) {
      xla::XlaOp result = xla::GetTupleElement(call, i);
      for (const DynamicSize& dynamic : dynamic_sizes) {
        const int axis = op_->OutputAxis(dynamic.from, i);
        OP_REQUIRES(context, axis != kMustBeStatic,
                    Invalid(op_->type().name, "under XLA the size of axis ", dynamic.from.axis,
                            " of input ", dynamic.from.input, " must not depend on data"));
        // The bounds differ where the input is broadcast.
        if (axis != kNoAxis && result_shapes[i].dimensions(axis) == dynamic.bound) {
          result = xla::SetDimensionSize(result, dynamic.size, axis);
        }
      }
      context->SetOutput(i, result);
    }
  }

 private:
  std::unique_ptr<const Op> op_;
  const std::string config_;
};

// Stands in for an op that cannot run on a GPU. XLA's own error would not say how to avoid it.
class GpuRefusal : public tensorflow::XlaOpKernel {
 public:
  GpuRefusal(tensorflow::OpKernelConstruction* context, const OpType&) : XlaOpKernel(context) {}

  void Compile(tensorflow::XlaOpKernelContext* context) override {
    context->SetStatus(
        Invalid(type_string().c_str(),
                "this op was traced for a CPU, but XLA is compiling it for a GPU; "
                "trace or export the function inside tf_normops.for_device(\"GPU\")"));
  }
};

// Not REGISTER_XLA_OP, which does nothing in a library loaded after the process has run any op.
[[maybe_unused]] const bool kRegistered = ForEachOpType([](const OpType& type) {
  RegisterKernel<Lowering>(type, "XLA_CPU_JIT");
#ifdef NORMOPS_CUDA_ARCHITECTURES
  if (type.has_gpu_kernel) RegisterKernel<Lowering>(type, "XLA_GPU_JIT");
#endif
  if (!type.has_gpu_kernel) RegisterKernel<GpuRefusal>(type, "XLA_GPU_JIT");
});

}  // namespace

extern "C" int64_t tf_normops_lowered_ops() { return lowered_ops; }

}  // namespace normops
