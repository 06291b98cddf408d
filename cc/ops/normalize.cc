#include "cc/ops/normalize.h"

#include <string>

#include "xla/tsl/platform/errors.h"
#include "xla/tsl/platform/statusor.h"

namespace normops {

absl::Status NormalizationSignature::ReadSharedAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  axis_ = attrs["axis"].i();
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
  num_axes_ = attrs["num_axes"].i();
  if (num_axes_ < -1) return Invalid(function_, "num_axes is ", num_axes_, ", but must be >= -1");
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

std::optional<NormalizationSignature::AxisRange> NormalizationSignature::Axes(int rank) const {
  if (axis_ < -rank || axis_ > rank) return std::nullopt;
  const int begin = axis_ < 0 ? axis_ + rank : axis_;
  if (num_axes_ > rank - begin) return std::nullopt;
  return AxisRange{begin, num_axes_ < 0 ? rank : begin + static_cast<int>(num_axes_)};
}

absl::Status NormalizationSignature::CheckAxes(const Shape& x) const {
  if (x.unknown_rank() || Axes(x.dims())) return absl::OkStatus();
  return Invalid(function_, "axis is ", axis_,
                 num_axes_ > 1 ? absl::StrCat(" with the next ", num_axes_ - 1) : "",
                 ", but x has shape ", x.DebugString(), ", so an axis must be in [", -x.dims(),
                 ", ", x.dims(), ")");
}

absl::StatusOr<Shape> NormalizationSignature::NormShape(const Shape& x) const {
  if (x.unknown_rank()) return x;
  auto dims = x.dim_sizes();
  const auto [begin, end] = *Axes(x.dims());
  std::fill(dims.begin() + begin, dims.begin() + end, 1);
  return MakeShape(dims);
}

absl::Status NormalizationSignature::CheckScale(const Shape& x, const Shape& scale) const {
  TF_RETURN_IF_ERROR(CheckAxes(x));
  const Shape per_channel({x.unknown_rank() ? -1 : x.dim_size(Axes(x.dims())->begin)});
  if (scale.dims() == 0 || scale.IsCompatibleWith(per_channel)) return absl::OkStatus();
  return Invalid(function_, "scale has shape ", scale.DebugString(), ", but must have shape [] or ",
                 per_channel.DebugString(), ", to match axis ", axis_, " of x with shape ",
                 x.DebugString());
}

Normalization NormalizationSignature::BindInputs(const Shapes& inputs, const Buffers& buffers,
                                                 bool scaled) const {
  const Shape& x = inputs[0];
  const auto [begin, end] = *Axes(x.dims());
  Extents extents{Product(x, 0, begin), Product(x, begin, end), Product(x, end, x.dims())};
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
  const auto [begin, end] = *Axes(from.rank);
  return output == 1 && begin <= from.axis && from.axis < end ? kNoAxis : from.axis;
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
    const int axis = Axes(x.dims())->begin;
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
  return wanted_.Read(function_, attrs, "num_dx", "num_dscale");
}

absl::StatusOr<Shapes> CrossChannelNormGrad::OutputShapes(const Shapes& inputs) const {
  TF_RETURN_IF_ERROR(CheckScale(inputs[0], inputs[1]));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dy", inputs[2], inputs[0]));
  return wanted_.Select(inputs[0], inputs[1]);
}

NormalizeGradArgs CrossChannelNormGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers, true), buffers.inputs[2], nullptr, wanted_.First(buffers),
          wanted_.Second(buffers)};
}

}  // namespace normops
