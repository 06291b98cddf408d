// Turns each op into its custom call when TensorFlow compiles a function with XLA.
#include <vector>

#include "cc/ops/all.h"
#include "cc/xla/custom_call.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace normops {
namespace {

xla::Shape RowMajor(xla::PrimitiveType type, absl::Span<const int64_t> dimensions) {
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, dimensions);
}

// A size known only at run time, as after tf.boolean_mask. XLA keeps a buffer of its upper bound.
struct DynamicSize {
  int rank, axis;
  int64_t bound;
  xla::XlaOp size;

  bool AppliesTo(const xla::Shape& output) const {
    const int output_rank = output.dimensions().size();
    const bool same_axis = output_rank == rank || (axis == 0 && output_rank > 1 && rank > 1);
    return same_axis && output.dimensions(axis) == bound;
  }
};

// A custom call takes static shapes only. It gets the whole buffer with zeros in the unused part,
// which add nothing to any sum.
xla::XlaOp PadWithZeros(xla::XlaOp input, const xla::Shape& shape,
                        std::vector<DynamicSize>& sizes) {
  const int rank = shape.dimensions().size();
  const size_t first = sizes.size();
  for (int axis = 0; axis < rank; ++axis) {
    if (!shape.is_dynamic_dimension(axis)) continue;
    sizes.push_back({rank, axis, shape.dimensions(axis), xla::GetDimensionSize(input, axis)});
    input = xla::RemoveDynamicDimension(input, axis);
  }
  for (size_t i = first; i < sizes.size(); ++i) {
    xla::XlaBuilder* builder = input.builder();
    const xla::XlaOp index =
        xla::Iota(builder, RowMajor(xla::S32, shape.dimensions()), sizes[i].axis);
    const xla::XlaOp zero =
        xla::ConvertElementType(xla::ConstantR0(builder, 0), shape.element_type());
    input =
        xla::Select(xla::Lt(index, sizes[i].size), input, xla::Broadcast(zero, shape.dimensions()));
  }
  return input;
}

template <class Signature>
class Lowering : public tensorflow::XlaOpKernel {
 public:
  explicit Lowering(tensorflow::OpKernelConstruction* context)
      : XlaOpKernel(context), config_(EncodeBackendConfig(context->def())) {
    OP_REQUIRES_OK(context, ReadAttrsOf(context->def(), signature_));
  }

  void Compile(tensorflow::XlaOpKernelContext* context) override {
    Shapes inputs;
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> operand_shapes, result_shapes;
    std::vector<DynamicSize> dynamic_sizes;
    for (int i = 0; i < context->num_inputs(); ++i) {
      OP_REQUIRES_VALUE(const xla::Shape shape, context, context->InputXlaShape(i));
      inputs.emplace_back(shape.dimensions());
      operands.push_back(PadWithZeros(context->Input(i), shape, dynamic_sizes));
      operand_shapes.push_back(RowMajor(shape.element_type(), shape.dimensions()));
    }
    for (const DynamicSize& dynamic : dynamic_sizes) {
      // Flattened, the padding would lie between the elements.
      OP_REQUIRES(context, !Signature::kFlattensRows || dynamic.axis == 0 || dynamic.rank == 2,
                  Invalid(Signature::kOp, "under XLA the size of axis ", dynamic.axis,
                          " depends on data, which only the first may; reshape to rank 2"));
    }
    OP_REQUIRES_VALUE(const Shapes outputs, context, signature_.OutputShapes(inputs));
    for (int i = 0; i < context->num_outputs(); ++i) {
      result_shapes.push_back(RowMajor(context->output_xla_type(i), outputs[i].dim_sizes()));
    }

    const xla::XlaOp call = xla::CustomCallWithLayout(
        context->builder(), Signature::kOp, operands, xla::ShapeUtil::MakeTupleShape(result_shapes),
        operand_shapes, config_, /*has_side_effect=*/false, /*output_operand_aliasing=*/{},
        /*literal=*/nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    for (int i = 0; i < context->num_outputs(); ++i) {
      xla::XlaOp result = xla::GetTupleElement(call, i);
      for (const DynamicSize& dynamic : dynamic_sizes) {
        if (dynamic.AppliesTo(result_shapes[i])) {
          result = xla::SetDimensionSize(result, dynamic.size, dynamic.axis);
        }
      }
      context->SetOutput(i, result);
    }
  }

 private:
  Signature signature_;
  const std::string config_;
};

// Not REGISTER_XLA_OP, which does nothing in a library loaded after the process has run any op.
#define NORMOPS_LOWER_FOR_CPU(Signature) \
  REGISTER_KERNEL_BUILDER(Name(Signature::kOp).Device("XLA_CPU_JIT"), Lowering<Signature>);
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_LOWER_FOR_CPU)

#ifdef NORMOPS_CUDA_ARCHITECTURES
#define NORMOPS_LOWER_FOR_GPU(Signature) \
  REGISTER_KERNEL_BUILDER(Name(Signature::kOp).Device("XLA_GPU_JIT"), Lowering<Signature>);
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_LOWER_FOR_GPU)
#endif

}  // namespace
}  // namespace normops
