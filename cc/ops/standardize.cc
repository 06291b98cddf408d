// Layer, RMS and group normalisation.
#include "cc/core/moment_args.h"
#include "cc/ops/axis_range.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

// Each family says over what its statistics are taken. These are adjacent axes, which the weights
// span.
class OverAxes {
 public:
  absl::Status ReadAttrs(const char* function, const Attrs& attrs) {
    axes_ = {attrs["axis"].i(), attrs["num_axes"].i()};
    if (axes_.count >= 1) return absl::OkStatus();
    return Invalid(function, "num_axes is ", axes_.count, ", but must be >= 1");
  }
  absl::Status Check(const char* function, const Shape& x) const {
    return axes_.Check(function, x);
  }
  AxisRange WeightAxes(int rank) const { return *axes_.In(rank); }
  bool Reduces(int axis, int rank) const { return WeightAxes(rank).Contains(axis); }

  template <class Args, class Base>
  Args Bind(const Base& base, const Shape&) const {
    return {base};
  }

 private:
  AdjacentAxes axes_;
};

// These are a sample's positions and a group of its channels. The weights span the channels.
class OverGroups {
 public:
  absl::Status ReadAttrs(const char* function, const Attrs& attrs) {
    axes_ = {attrs["axis"].i(), 1};
    groups_ = attrs["groups"].i();
    if (groups_ >= 1 || groups_ == -1) return absl::OkStatus();
    return Invalid(function, "groups is ", groups_, ", but must be positive, or -1");
  }

  absl::Status Check(const char* function, const Shape& x) const {
    TF_RETURN_IF_ERROR(axes_.Check(function, x));
    if (x.unknown_rank()) return absl::OkStatus();
    const int axis = WeightAxes(x.dims()).begin;
    if (axis == 0) {
      return Invalid(function, "axis is ", axes_.first, ", but the first axis of x, with shape ",
                     x.DebugString(), ", holds the samples");
    }
    const int64_t channels = x.dim_size(axis);
    if (channels < 0 || channels % groups_ == 0) return absl::OkStatus();
    return Invalid(function, "groups is ", groups_, ", but must divide the ", channels,
                   " channels on axis ", axes_.first, " of x with shape ", x.DebugString());
  }

  AxisRange WeightAxes(int rank) const { return *axes_.In(rank); }
  bool Reduces(int axis, int) const { return axis > 0; }

  template <class Args, class Base>
  Args Bind(const Base& base, const Shape& x) const {
    return {base, {x.dim_size(0), groups_ == -1 ? base.extents.axis : groups_}};
  }

 private:
  AdjacentAxes axes_;
  int64_t groups_;
};

// Its first two inputs are x and the scale.
template <class Family>
class StandardizationSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  static constexpr bool kKeepsShape = true;

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
    TF_ASSIGN_OR_RETURN(epsilon_, ReadEpsilon(Family::kFunction, attrs));
    TF_RETURN_IF_ERROR(statistics_.ReadAttrs(Family::kFunction, attrs));
    return CheckComputeType(Family::kFunction, "scale", attrs["Tscale"].type(), dtype_);
  }

  int OutputAxis(InputAxis from, int output) const {
    if (from.input != 0) return kNoAxis;
    if (statistics_.Reduces(from.axis, from.rank)) return kMustBeStatic;
    return output == 0 ? from.axis : kNoAxis;
  }

 protected:
  absl::Status CheckWeight(const char* argument, const Shape& weight, const Shape& x) const {
    TF_RETURN_IF_ERROR(statistics_.Check(Family::kFunction, x));
    if (x.unknown_rank()) return absl::OkStatus();
    const auto [begin, end] = statistics_.WeightAxes(x.dims());
    const auto dims = x.dim_sizes();
    TF_ASSIGN_OR_RETURN(const Shape expected,
                        MakeShape({dims.data() + begin, size_t(end - begin)}));
    return CheckShape(Family::kFunction, argument, weight, expected);
  }

  Standardization BindInputs(const Shape& x, const Buffers& buffers) const {
    Extents extents = statistics_.WeightAxes(x.dims()).ExtentsOf(x);
    // Without elements, the other extents are unused and might overflow.
    if (x.num_elements() == 0) extents = {0, extents.axis, 0};
    return {dtype_, extents, epsilon_, buffers.inputs[0], buffers.inputs[1]};
  }

  typename Family::Statistics statistics_;

 private:
  DType dtype_;
  double epsilon_;
};

template <class Family>
class Forward : public StandardizationSignature<Family> {
 public:
  static constexpr const char* kOp = Family::kOp;
  static constexpr int kReusableInput = 0;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape& x = inputs[0];
    TF_RETURN_IF_ERROR(this->CheckWeight("scale", inputs[1], x));
    if (Family::kHasOffset) TF_RETURN_IF_ERROR(this->CheckWeight("offset", inputs[2], x));
    return Shapes{x};
  }

  auto Bind(const Shapes& inputs, const Buffers& buffers) const {
    const void* const offset = Family::kHasOffset ? buffers.inputs[2] : nullptr;
    const StandardizeArgs args{this->BindInputs(inputs[0], buffers), offset, buffers.outputs[0]};
    return this->statistics_.template Bind<typename Family::Args>(args, inputs[0]);
  }
};

template <class Family>
class Gradient : public StandardizationSignature<Family> {
 public:
  static constexpr const char* kOp = Family::kGradOp;
  static constexpr int kReusableInput = 2;
  static constexpr int kFirstSkippableOutput = 1;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape &x = inputs[0], &scale = inputs[1];
    TF_RETURN_IF_ERROR(this->CheckWeight("scale", scale, x));
    TF_RETURN_IF_ERROR(CheckShape(Family::kFunction, "dy", inputs[2], x));
    return Family::kHasOffset ? Shapes{x, scale, scale} : Shapes{x, scale};
  }

  auto Bind(const Shapes& inputs, const Buffers& buffers) const {
    void* const doffset = Family::kHasOffset ? buffers.outputs[2] : nullptr;
    const StandardizeGradArgs args{this->BindInputs(inputs[0], buffers), buffers.inputs[2],
                                   buffers.outputs[0], buffers.outputs[1], doffset};
    return this->statistics_.template Bind<typename Family::GradArgs>(args, inputs[0]);
  }
};

struct LayerFamily {
  static constexpr char kFunction[] = "layer_norm";
  static constexpr char kOp[] = "Normops>LayerNorm";
  static constexpr char kGradOp[] = "Normops>LayerNormGrad";
  static constexpr bool kHasOffset = true;
  using Statistics = OverAxes;
  using Args = LayerNormArgs;
  using GradArgs = LayerNormGradArgs;
};

struct RmsFamily {
  static constexpr char kFunction[] = "rms_norm";
  static constexpr char kOp[] = "Normops>RmsNorm";
  static constexpr char kGradOp[] = "Normops>RmsNormGrad";
  static constexpr bool kHasOffset = false;
  using Statistics = OverAxes;
  using Args = RmsNormArgs;
  using GradArgs = RmsNormGradArgs;
};

struct GroupFamily {
  static constexpr char kFunction[] = "group_norm";
  static constexpr char kOp[] = "Normops>GroupNorm";
  static constexpr char kGradOp[] = "Normops>GroupNormGrad";
  static constexpr bool kHasOffset = true;
  using Statistics = OverGroups;
  using Args = GroupNormArgs;
  using GradArgs = GroupNormGradArgs;
};

using LayerNorm = Forward<LayerFamily>;
using LayerNormGrad = Gradient<LayerFamily>;
using RmsNorm = Forward<RmsFamily>;
using RmsNormGrad = Gradient<RmsFamily>;
using GroupNorm = Forward<GroupFamily>;
using GroupNormGrad = Gradient<GroupFamily>;

constexpr char kScaleType[] = "Tscale: {float, double}";  // float32 beside a 16-bit T, else T

// y = (x - mean) / sqrt(variance + epsilon) * scale + offset, over `num_axes` adjacent axes from
// `axis` on. The weights have the shape of those axes.
NORMOPS_REGISTER_OP(LayerNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("offset: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

NORMOPS_REGISTER_OP(LayerNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Output("dx: T")
    .Output("dscale: Tscale")
    .Output("doffset: Tscale")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

// y = x / sqrt(mean(x^2) + epsilon) * scale, over the same axes.
NORMOPS_REGISTER_OP(RmsNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

NORMOPS_REGISTER_OP(RmsNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Output("dx: T")
    .Output("dscale: Tscale")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

// As LayerNorm, over all axes but the first, and along `axis` over each of `groups` equal ranges of
// channels; with -1, over each channel. The weights have shape [channels].
NORMOPS_REGISTER_OP(GroupNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("offset: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("groups: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

NORMOPS_REGISTER_OP(GroupNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Output("dx: T")
    .Output("dscale: Tscale")
    .Output("doffset: Tscale")
    .Attr("axis: int")
    .Attr("groups: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

}  // namespace
}  // namespace normops
