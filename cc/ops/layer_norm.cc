// Layer and RMS normalisation.
#include "cc/ops/register.h"
#include "cc/ops/standardization.h"

namespace normops {
namespace {

// The moments are taken over the axes that the weights span.
template <class Family>
class OverAxes : public StandardizationSignature {
 public:
  absl::Status ReadAttrs(const Attrs& attrs) {
    return ReadCommonAttrs(Family::kFunction, attrs, attrs["num_axes"].i());
  }

  int OutputAxis(InputAxis from, int output) const {
    if (from.input != 0) return kNoAxis;
    if (WeightAxes(from.rank).Contains(from.axis)) return kMustBeStatic;
    return output == 0 ? from.axis : kNoAxis;
  }
};

template <class Family>
class Forward : public OverAxes<Family> {
 public:
  static constexpr const char* kOp = Family::kOp;
  static constexpr int kReusableInput = 0;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape& x = inputs[0];
    TF_RETURN_IF_ERROR(this->CheckWeight("scale", inputs[1], x));
    if (Family::kHasOffset) TF_RETURN_IF_ERROR(this->CheckWeight("offset", inputs[2], x));
    return Shapes{x};
  }

  typename Family::Args Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {this->BindForward(inputs[0], buffers)};
  }
};

template <class Family>
class Gradient : public OverAxes<Family> {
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

  typename Family::GradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {this->BindGradient(inputs[0], buffers)};
  }
};

struct LayerFamily {
  static constexpr char kFunction[] = "layer_norm";
  static constexpr char kOp[] = "Normops>LayerNorm";
  static constexpr char kGradOp[] = "Normops>LayerNormGrad";
  static constexpr bool kHasOffset = true;
  using Args = LayerNormArgs;
  using GradArgs = LayerNormGradArgs;
};

struct RmsFamily {
  static constexpr char kFunction[] = "rms_norm";
  static constexpr char kOp[] = "Normops>RmsNorm";
  static constexpr char kGradOp[] = "Normops>RmsNormGrad";
  static constexpr bool kHasOffset = false;
  using Args = RmsNormArgs;
  using GradArgs = RmsNormGradArgs;
};

using LayerNorm = Forward<LayerFamily>;
using LayerNormGrad = Gradient<LayerFamily>;
using RmsNorm = Forward<RmsFamily>;
using RmsNormGrad = Gradient<RmsFamily>;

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

}  // namespace
}  // namespace normops
