#include "cc/ops/similarity.h"

#include "xla/tsl/platform/errors.h"
#include "xla/tsl/platform/statusor.h"

namespace normops {

absl::Status CosineSignature::ReadSharedAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  TF_ASSIGN_OR_RETURN(epsilon_, ReadEpsilon(function_, attrs));
  axis_ = attrs["axis"].i();
  return CheckComputeType(function_, "Tout", attrs["Tout"].type(), dtype_);
}

absl::StatusOr<Shape> CosineSignature::CosinesShape(const Shapes& inputs) const {
  TF_RETURN_IF_ERROR(CheckShape(function_, "y", inputs[1], inputs[0]));
  Shape both;
  TF_RETURN_IF_ERROR(inputs[0].MergeWith(inputs[1], &both));
  if (both.unknown_rank()) return both;
  if (axis_ < -both.dims() || axis_ >= both.dims()) {
    return Invalid(function_, "axis is ", axis_, ", but x has shape ", both.DebugString(),
                   ", so an axis must be in [", -both.dims(), ", ", both.dims(), ")");
  }
  auto dims = both.dim_sizes();
  dims.erase(dims.begin() + Axis(both.dims()));
  return MakeShape(dims);
}

Cosine CosineSignature::BindInputs(const Shapes& inputs, const Buffers& buffers) const {
  const Shape& x = inputs[0];
  const int axis = Axis(x.dims());
  Extents extents{Product(x, 0, axis), x.dim_size(axis), Product(x, axis + 1, x.dims())};
  if (extents.outer == 0 || extents.inner == 0) extents = {};
  return {dtype_, extents, epsilon_, buffers.inputs[0], buffers.inputs[1]};
}

absl::StatusOr<Shapes> CosineSimilarity::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape cosines, CosinesShape(inputs));
  return Shapes{cosines};
}

CosineArgs CosineSimilarity::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.outputs[0]};
}

absl::Status CosineSimilarityGrad::ReadAttrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadSharedAttrs(attrs));
  return wanted_.Read(function_, attrs, "num_dx", "num_dy");
}

absl::StatusOr<Shapes> CosineSimilarityGrad::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape cosines, CosinesShape(inputs));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dout", inputs[2], cosines));
  return wanted_.Select(inputs[0], inputs[1]);
}

CosineGradArgs CosineSimilarityGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.inputs[2], wanted_.First(buffers),
          wanted_.Second(buffers)};
}

}  // namespace normops
