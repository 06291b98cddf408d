// Cosine similarity.
#include "cc/core/vector_args.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class CosineSignature : public SignatureDefaults {
 protected:
  explicit CosineSignature(const char* function) : function_(function) {}

  absl::Status ReadSharedAttrs(const Attrs& attrs);
  absl::StatusOr<Shape> CosinesShape(const Shapes& inputs) const;
  Cosine BindInputs(const Shapes& inputs, const Buffers& buffers) const;
  int Axis(int rank) const { return axis_ < 0 ? axis_ + rank : axis_; }

  const char* function_;

 private:
  DType dtype_;
  int64_t axis_;
  double epsilon_;
};

class CosineSimilarity : public CosineSignature {
 public:
  static constexpr char kOp[] = "Normops>CosineSimilarity";

  CosineSimilarity() : CosineSignature("cosine_similarity") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadSharedAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  CosineArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const {
    return from.axis == Axis(from.rank) ? kNoAxis : from.axis - (from.axis > Axis(from.rank));
  }
};

class CosineSimilarityGrad : public CosineSignature {
 public:
  static constexpr char kOp[] = "Normops>CosineSimilarityGrad";

  CosineSimilarityGrad() : CosineSignature("gradient of cosine_similarity") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  CosineGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const { return requested_.OutputAxis(from, output); }

 private:
  RequestedGradients requested_;
};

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
  return requested_.Read(function_, attrs, "num_dx", "num_dy");
}

absl::StatusOr<Shapes> CosineSimilarityGrad::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape cosines, CosinesShape(inputs));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dout", inputs[2], cosines));
  return requested_.Select(inputs[0], inputs[1]);
}

CosineGradArgs CosineSimilarityGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.inputs[2], requested_.First(buffers),
          requested_.Second(buffers)};
}

// sum(u * v) along `axis`, within [-1, 1], where u = x / sqrt(max(sum(x^2), epsilon)) and v is the
// same of y, which has the shape of x.
NORMOPS_REGISTER_OP(CosineSimilarity)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kComputeType)
    .Attr(kFloatType);

// The gradient of x / d for an upstream gradient of dout * v, and likewise for y.
NORMOPS_REGISTER_OP(CosineSimilarityGrad)
    .Input("x: T")
    .Input("y: T")
    .Input("dout: Tout")
    .Output("dx: num_dx * T")
    .Output("dy: num_dy * T")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr("num_dx: int >= 0")
    .Attr("num_dy: int >= 0")
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
