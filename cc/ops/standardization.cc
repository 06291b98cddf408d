#include "cc/ops/standardization.h"

#include <string>

namespace normops {

absl::StatusOr<Activation> ReadActivation(const char* function, const Attrs& attrs) {
  const std::string& name = attrs["activation"].s();
  if (name.empty()) return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "relu6") return Activation::kRelu6;
  if (name == "silu") return Activation::kSilu;
  if (name == "hard_silu") return Activation::kHardSilu;
  return Invalid(function, "activation is '", name,
                 "', but must be '', 'relu', 'relu6', 'silu' or 'hard_silu'");
}

absl::Status StandardizationSignature::ReadCommonAttrs(const char* function, const Attrs& attrs,
                                                       int64_t axis_count) {
  function_ = function;
  axes_ = {attrs["axis"].i(), axis_count};
  if (axis_count < 1) return Invalid(function, "num_axes is ", axis_count, ", but must be >= 1");
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  TF_ASSIGN_OR_RETURN(epsilon_, ReadEpsilon(function, attrs));
  return CheckComputeType(function, "scale", attrs["Tscale"].type(), dtype_);
}

absl::StatusOr<Shape> StandardizationSignature::WeightShape(const Shape& x) const {
  TF_RETURN_IF_ERROR(axes_.Check(function_, x));
  if (x.unknown_rank()) return Shape();
  const auto [begin, end] = WeightAxes(x.dims());
  const auto dims = x.dim_sizes();
  return MakeShape({dims.data() + begin, size_t(end - begin)});
}

absl::Status StandardizationSignature::CheckWeight(const char* argument, const Shape& weight,
                                                   const Shape& x) const {
  TF_ASSIGN_OR_RETURN(const Shape expected, WeightShape(x));
  return CheckShape(function_, argument, weight, expected);
}

Standardization StandardizationSignature::BindInputs(const Shape& x, const void* values,
                                                     const void* scale) const {
  Extents extents = WeightAxes(x.dims()).ExtentsOf(x);
  // Without elements, the other extents are unused and might overflow.
  if (x.num_elements() == 0) extents = {0, extents.axis, 0};
  return {dtype_, extents, epsilon_, values, scale};
}

StandardizeArgs StandardizationSignature::BindForward(const Shape& x,
                                                      const Buffers& buffers) const {
  const auto& inputs = buffers.inputs;
  const void* const offset = inputs.size() > 2 ? inputs[2] : nullptr;
  return {BindInputs(x, inputs[0], inputs[1]), offset, buffers.outputs[0]};
}

StandardizeGradArgs StandardizationSignature::BindGradient(const Shape& x,
                                                           const Buffers& buffers) const {
  const auto& [inputs, outputs] = buffers;
  void* const doffset = outputs.size() > 2 ? outputs[2] : nullptr;
  return {BindInputs(x, inputs[0], inputs[1]), inputs[2], outputs[0], outputs[1], doffset};
}

}  // namespace normops
