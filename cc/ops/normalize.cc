// The normalisation ops.
#include <string>

#include "cc/core/vector_args.h"
#include "cc/ops/axis_range.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

constexpr char kEpsilonMode[] = "epsilon_mode: {'max_squared', 'max_norm', 'add_squared'}";

class NormalizationSignature : public SignatureDefaults {
 public:
  int OutputAxis(InputAxis from, int) const { return from.input == 0 ? from.axis : kNoAxis; }

 protected:
  explicit NormalizationSignature(const char* function) : function_(function) {}

  absl::Status ReadL2Attrs(const Attrs& attrs);
  absl::Status ReadCrossChannelAttrs(const Attrs& attrs);
  AxisRange Axes(int rank) const { return *axes_.In(rank); }
  absl::Status CheckAxes(const Shape& x) const { return axes_.Check(function_, x); }
  absl::StatusOr<Shape> NormShape(const Shape& x) const;
  absl::Status CheckScale(const Shape& x, const Shape& scale) const;
  Normalization BindInputs(const Shapes& inputs, const Buffers& buffers, bool scaled) const;

  const char* function_;
  bool has_norm_ = false;

 private:
  absl::Status ReadSharedAttrs(const Attrs& attrs);

  DType dtype_;
  Epsilon epsilon_;
  AdjacentAxes axes_;
};

class L2Normalize : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>L2Normalize";
  static constexpr int kReusableInput = 0;
  static constexpr bool kKeepsShape = true;

  L2Normalize() : NormalizationSignature("l2_normalize") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadL2Attrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const;
};

class L2NormalizeGrad : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>L2NormalizeGrad";
  static constexpr int kReusableInput = 1;
  static constexpr bool kKeepsShape = true;

  L2NormalizeGrad() : NormalizationSignature("gradient of l2_normalize") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadL2Attrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
};

class CrossChannelNorm : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>CrossChannelNorm";
  static constexpr int kReusableInput = 0;
  static constexpr bool kKeepsShape = true;

  CrossChannelNorm() : NormalizationSignature("cross_channel_norm") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadCrossChannelAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
};

class CrossChannelNormGrad : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>CrossChannelNormGrad";
  static constexpr int kReusableInput = 2;

  CrossChannelNormGrad() : NormalizationSignature("gradient of cross_channel_norm") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const { return requested_.OutputAxis(from, output); }

 private:
  RequestedGradients requested_;
};

absl::Status NormalizationSignature::ReadSharedAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  axes_.first = attrs["axis"].i();
  TF_ASSIGN_OR_RETURN(epsilon_.value, ReadEpsilon(function_, attrs));
  const std::string& mode = attrs["epsilon_mode"].s();
  if (mode == "max_squared") {
    epsilon_.mode = EpsilonMode::kMaxSquared;
  } else if (mode == "max_norm") {
    epsilon_.mode = EpsilonMode::kMaxNorm;
  } else if (mode == "add_squared") {
    epsilon_.mode = EpsilonMode::kAddSquared;
  } else {
    return Invalid(function_, "epsilon_mode is '", mode,
                   "', but must be 'max_squared', 'max_norm' or 'add_squared'");
  }
  return absl::OkStatus();
}

absl::Status NormalizationSignature::ReadL2Attrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadSharedAttrs(attrs));
  axes_.count = attrs["num_axes"].i();
  if (axes_.count < -1)
    return Invalid(function_, "num_axes is ", axes_.count, ", but must be >= -1");
  const auto& norms = attrs["Tnorm"].list();
  if (norms.type_size() > 1) {
    return Invalid(function_, "Tnorm has ", norms.type_size(), " types, but must have 0 or 1");
  }
  has_norm_ = norms.type_size() == 1;
  return has_norm_ ? CheckComputeType(function_, "the norm", norms.type(0), dtype_)
                   : absl::OkStatus();
}

absl::Status NormalizationSignature::ReadCrossChannelAttrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadSharedAttrs(attrs));
  return CheckComputeType(function_, "scale", attrs["Tscale"].type(), dtype_);
}

absl::StatusOr<Shape> NormalizationSignature::NormShape(const Shape& x) const {
  if (x.unknown_rank()) return x;
  auto dims = x.dim_sizes();
  const auto [begin, end] = Axes(x.dims());
  std::fill(dims.begin() + begin, dims.begin() + end, 1);
  return MakeShape(dims);
}

absl::Status NormalizationSignature::CheckScale(const Shape& x, const Shape& scale) const {
  TF_RETURN_IF_ERROR(CheckAxes(x));
  const Shape per_channel({x.unknown_rank() ? -1 : x.dim_size(Axes(x.dims()).begin)});
  if (scale.dims() == 0 || scale.IsCompatibleWith(per_channel)) return absl::OkStatus();
  return Invalid(function_, "scale has shape ", scale.DebugString(), ", but must have shape [] or ",
                 per_channel.DebugString(), ", to match axis ", axes_.first, " of x with shape ",
                 x.DebugString());
}

Normalization NormalizationSignature::BindInputs(const Shapes& inputs, const Buffers& buffers,
                                                 bool scaled) const {
  const Shape& x = inputs[0];
  Extents extents = Axes(x.dims()).ExtentsOf(x);
  // Without elements or norms to write, the other extents are unused and might overflow.
  if (extents.outer == 0 || extents.inner == 0 || (extents.axis == 0 && !has_norm_)) {
    extents = {0, scaled ? extents.axis : 0, 0};
  }
  return {dtype_,
          extents,
          epsilon_,
          buffers.inputs[0],
          scaled ? buffers.inputs[1] : nullptr,
          scaled && inputs[1].dims() == 0};
}

absl::StatusOr<Shapes> L2Normalize::OutputShapes(const Shapes& inputs) const {
  const Shape& x = inputs[0];
  TF_RETURN_IF_ERROR(CheckAxes(x));
  if (!has_norm_) return Shapes{x};
  TF_ASSIGN_OR_RETURN(const Shape norm, NormShape(x));
  return Shapes{x, norm};
}

NormalizeArgs L2Normalize::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers, false), buffers.outputs[0],
          has_norm_ ? buffers.outputs[1] : nullptr};
}

int L2Normalize::OutputAxis(InputAxis from, int output) const {
  return output == 1 && Axes(from.rank).Contains(from.axis) ? kNoAxis : from.axis;
}

absl::StatusOr<Shapes> L2NormalizeGrad::OutputShapes(const Shapes& inputs) const {
  const Shape& x = inputs[0];
  TF_RETURN_IF_ERROR(CheckAxes(x));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dy", inputs[1], x));
  if (has_norm_) {
    TF_ASSIGN_OR_RETURN(const Shape norm, NormShape(x));
    TF_RETURN_IF_ERROR(CheckShape(function_, "dnorm", inputs[2], norm));
  }
  return Shapes{x};
}

NormalizeGradArgs L2NormalizeGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers, false), buffers.inputs[1],
          has_norm_ ? buffers.inputs[2] : nullptr, buffers.outputs[0], nullptr};
}

absl::StatusOr<Shapes> CrossChannelNorm::OutputShapes(const Shapes& inputs) const {
  const Shape &x = inputs[0], &scale = inputs[1];
  TF_RETURN_IF_ERROR(CheckScale(x, scale));
  Shapes outputs{x};
  if (!x.unknown_rank() && scale.dims() == 1) {
    const int axis = Axes(x.dims()).begin;
    if (x.dim_size(axis) < 0) {
      auto dims = x.dim_sizes();
      dims[axis] = scale.dim_size(0);
      TF_ASSIGN_OR_RETURN(outputs[0], MakeShape(dims));
    }
  }
  return outputs;
}

NormalizeArgs CrossChannelNorm::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers, true), buffers.outputs[0], nullptr};
}

absl::Status CrossChannelNormGrad::ReadAttrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadCrossChannelAttrs(attrs));
  return requested_.Read(function_, attrs, "num_dx", "num_dscale");
}

absl::StatusOr<Shapes> CrossChannelNormGrad::OutputShapes(const Shapes& inputs) const {
  TF_RETURN_IF_ERROR(CheckScale(inputs[0], inputs[1]));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dy", inputs[2], inputs[0]));
  return requested_.Select(inputs[0], inputs[1]);
}

NormalizeGradArgs CrossChannelNormGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers, true), buffers.inputs[2], nullptr, requested_.First(buffers),
          requested_.Second(buffers)};
}

// y = x / d over `num_axes` adjacent axes from `axis` on, or with -1 over all from `axis` on.
// With S = sum(x^2), d is sqrt(max(S, epsilon)), max(sqrt(S), epsilon) or sqrt(S + epsilon).
// `norm` is d, with those axes kept as 1; it is float32 beside a 16-bit x.
NORMOPS_REGISTER_OP(L2Normalize)
    .Input("x: T")
    .Output("y: T")
    .Output("norm: Tnorm")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr("Tnorm: list({float, double}) >= 0")
    .Attr(kFloatType);

// dx = (dy - y * sum(y * dy)) / d + dnorm * y, or dy / d where a max has clamped d.
NORMOPS_REGISTER_OP(L2NormalizeGrad)
    .Input("x: T")
    .Input("dy: T")
    .Input("dnorm: Tnorm")
    .Output("dx: T")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr("Tnorm: list({float, double}) >= 0")
    .Attr(kFloatType);

// y = scale * x / d, with d as above over the one axis. `scale` has shape [] or [channels]; it is
// float32 beside a 16-bit x.
NORMOPS_REGISTER_OP(CrossChannelNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr(kFloatType)
    .Attr("Tscale: {float, double}");

// With u = x / d and g = dy * scale: dx = (g - u * sum(g * u)) / d, or g / d where a max has
// clamped d, and dscale is dy * u summed down to the shape of scale.
NORMOPS_REGISTER_OP(CrossChannelNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Output("dx: num_dx * T")
    .Output("dscale: num_dscale * Tscale")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr("num_dx: int >= 0")
    .Attr("num_dscale: int >= 0")
    .Attr(kFloatType)
    .Attr("Tscale: {float, double}");

}  // namespace
}  // namespace normops
