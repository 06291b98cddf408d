// Group normalisation.
#include "cc/ops/register.h"
#include "cc/ops/standardization.h"

namespace normops {
namespace {

constexpr char kFunction[] = "group_norm";

class OverGroups : public StandardizationSignature {
 public:
  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_RETURN_IF_ERROR(ReadCommonAttrs(kFunction, attrs, 1));
    TF_ASSIGN_OR_RETURN(activation_, ReadActivation(kFunction, attrs));
    groups_ = attrs["groups"].i();
    if (groups_ >= 1 || groups_ == -1) return absl::OkStatus();
    return Invalid(kFunction, "groups is ", groups_, ", but must be positive, or -1");
  }

  int OutputAxis(InputAxis from, int output) const {
    if (from.input != 0) return kNoAxis;
    if (from.axis > 0) return kMustBeStatic;
    return output == 0 ? from.axis : kNoAxis;
  }

 protected:
  absl::Status CheckInput(const Shape& x) const {
    TF_RETURN_IF_ERROR(axes_.Check(kFunction, x));
    if (x.unknown_rank()) return absl::OkStatus();
    const int axis = WeightAxes(x.dims()).begin;
    if (axis == 0) {
      return Invalid(kFunction, "axis is ", axes_.first, ", but the first axis of x, with shape ",
                     x.DebugString(), ", holds the samples");
    }
    const int64_t channels = x.dim_size(axis);
    if (channels < 0 || channels % groups_ == 0) return absl::OkStatus();
    return Invalid(kFunction, "groups is ", groups_, ", but must divide the ", channels,
                   " channels on axis ", axes_.first, " of x with shape ", x.DebugString());
  }

  Groups GroupsOf(const Shape& x) const {
    return {x.dim_size(0), groups_ == -1 ? x.dim_size(WeightAxes(x.dims()).begin) : groups_};
  }

  Activation activation_;

 private:
  int64_t groups_;
};

class GroupNorm : public OverGroups {
 public:
  static constexpr char kOp[] = "Normops>GroupNorm";
  static constexpr int kReusableInput = 0;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape& x = inputs[0];
    TF_RETURN_IF_ERROR(CheckInput(x));
    TF_RETURN_IF_ERROR(CheckWeight("scale", inputs[1], x));
    TF_RETURN_IF_ERROR(CheckWeight("offset", inputs[2], x));
    return Shapes{x};
  }

  GroupNormArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {{BindForward(inputs[0], buffers), activation_}, GroupsOf(inputs[0])};
  }
};

class GroupNormGrad : public OverGroups {
 public:
  static constexpr char kOp[] = "Normops>GroupNormGrad";
  static constexpr int kReusableInput = 2;
  static constexpr int kFirstSkippableOutput = 1;

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_RETURN_IF_ERROR(OverGroups::ReadAttrs(attrs));
    TF_ASSIGN_OR_RETURN(has_offset_, ReadPresence(kFunction, attrs, "num_offsets"));
    if (has_offset_ || activation_ == Activation::kNone) return absl::OkStatus();
    return Invalid(kFunction, "num_offsets is 0, but the gradient of an activation needs 1");
  }

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape &x = inputs[0], &scale = inputs[1];
    TF_RETURN_IF_ERROR(CheckInput(x));
    TF_RETURN_IF_ERROR(CheckWeight("scale", scale, x));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "dy", inputs[2], x));
    if (has_offset_) TF_RETURN_IF_ERROR(CheckWeight("offset", inputs[3], x));
    return Shapes{x, scale, scale};
  }

  GroupNormGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const void* const offset = has_offset_ ? buffers.inputs[3] : nullptr;
    return {{BindGradient(inputs[0], buffers), offset, activation_}, GroupsOf(inputs[0])};
  }

 private:
  bool has_offset_;
};

// As LayerNorm, over all axes but the first, and along `axis` over each of `groups` equal ranges of
// channels; with -1, over each channel. The weights have shape [channels]. An activation follows.
NORMOPS_REGISTER_OP(GroupNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("offset: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("groups: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType)
    .Attr(kActivationAttr);

NORMOPS_REGISTER_OP(GroupNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Input("offset: num_offsets * Tscale")  // which only an activation needs
    .Output("dx: T")
    .Output("dscale: Tscale")
    .Output("doffset: Tscale")
    .Attr("axis: int")
    .Attr("groups: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType)
    .Attr(kActivationAttr)
    .Attr("num_offsets: int >= 0 = 0");

}  // namespace
}  // namespace normops
