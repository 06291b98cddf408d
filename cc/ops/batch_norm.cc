// Batch normalisation.
//
// One op measures the moments and another applies them. So moving averages keep only the first
// alive, and a graph can take the second with an activation, or without, or both.
#include "cc/ops/register.h"
#include "cc/ops/standardization.h"

namespace normops {
namespace {

constexpr char kFunction[] = "batch_norm";

class OverBatch : public StandardizationSignature {
 public:
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadCommonAttrs(kFunction, attrs, 1); }

 protected:
  // The number of channels, or -1 if it is unknown.
  absl::StatusOr<int64_t> Channels(const Shape& x) const {
    if (x.unknown_rank()) return -1;
    if (x.dims() < 2) {
      return Invalid(kFunction, "x has shape ", x.DebugString(), ", but must have rank 2 or more");
    }
    TF_ASSIGN_OR_RETURN(const Shape weight, WeightShape(x));
    return weight.dim_size(0);
  }
};

class BatchMoments : public OverBatch {
 public:
  static constexpr char kOp[] = "Normops>BatchMoments";
  static constexpr bool kKeepsShape = false;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const int64_t channels, Channels(inputs[0]));
    TF_ASSIGN_OR_RETURN(const Shape measured, MakeShape({2, channels}));
    return Shapes{Shape({channels}), Shape({channels}), measured};
  }

  int OutputAxis(InputAxis, int) const { return kMustBeStatic; }

  BatchMomentsArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& outputs = buffers.outputs;
    return {BindInputs(inputs[0], buffers.inputs[0], nullptr), outputs[0], outputs[1], outputs[2]};
  }
};

// Its last inputs, from `kOffset` on, are the offset, the mean, the variance and perhaps
// `measured`.
template <int kOffset>
class WithMoments : public OverBatch {
 public:
  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_RETURN_IF_ERROR(OverBatch::ReadAttrs(attrs));
    TF_ASSIGN_OR_RETURN(activation_, ReadActivation(kFunction, attrs));
    TF_ASSIGN_OR_RETURN(is_measured_, ReadPresence(kFunction, attrs, "num_measured"));
    return absl::OkStatus();
  }

  int OutputAxis(InputAxis from, int output) const {
    if (from.input != 0) return kNoAxis;
    if (is_measured_ || WeightAxes(from.rank).Contains(from.axis)) return kMustBeStatic;
    return output == 0 ? from.axis : kNoAxis;
  }

 protected:
  absl::Status CheckInputs(const Shapes& inputs) const {
    const Shape& x = inputs[0];
    TF_ASSIGN_OR_RETURN(const int64_t channels, Channels(x));
    // It comes first, since Python gives its shape to the weights that a caller leaves out.
    TF_RETURN_IF_ERROR(CheckWeight("mean", inputs[kOffset + 1], x));
    TF_RETURN_IF_ERROR(CheckWeight("scale", inputs[1], x));
    TF_RETURN_IF_ERROR(CheckWeight("offset", inputs[kOffset], x));
    TF_RETURN_IF_ERROR(CheckWeight("variance", inputs[kOffset + 2], x));
    if (!is_measured_) return absl::OkStatus();
    TF_ASSIGN_OR_RETURN(const Shape measured, MakeShape({2, channels}));
    return CheckShape(kFunction, "measured", inputs[kOffset + 3], measured);
  }

  ChannelMoments BindMoments(const Buffers& buffers) const {
    const auto& inputs = buffers.inputs;
    return {inputs[kOffset + 1], inputs[kOffset + 2], is_measured_ ? inputs[kOffset + 3] : nullptr};
  }

  Activation activation_;

 private:
  bool is_measured_;
};

class BatchNorm : public WithMoments<2> {
 public:
  static constexpr char kOp[] = "Normops>BatchNorm";
  static constexpr int kReusableInput = 0;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_RETURN_IF_ERROR(CheckInputs(inputs));
    return Shapes{inputs[0]};
  }

  BatchNormArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {{BindForward(inputs[0], buffers), activation_}, BindMoments(buffers)};
  }
};

class BatchNormGrad : public WithMoments<3> {
 public:
  static constexpr char kOp[] = "Normops>BatchNormGrad";
  static constexpr int kReusableInput = 2;
  static constexpr int kFirstSkippableOutput = 1;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    const Shape &x = inputs[0], &scale = inputs[1];
    TF_RETURN_IF_ERROR(CheckInputs(inputs));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "dy", inputs[2], x));
    return Shapes{x, scale, scale, scale, scale};
  }

  BatchNormGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const ActivatedGradArgs args{BindGradient(inputs[0], buffers), buffers.inputs[3], activation_};
    return {args, BindMoments(buffers), buffers.outputs[3], buffers.outputs[4]};
  }
};

// The mean and the variance over all axes but `axis`. They have no gradient. `measured` is for
// BatchNorm, and moment_args.h describes it.
NORMOPS_REGISTER_OP(BatchMoments)
    .Input("x: T")
    .Output("mean: Tscale")
    .Output("variance: Tscale")
    .Output("measured: Tscale")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kFloatType)
    .Attr(kScaleType);

// y = activation((x - mean) / sqrt(variance + epsilon) * scale + offset). With `measured`, the
// moments must be what BatchMoments gave for this x, and count as a function of it.
NORMOPS_REGISTER_OP(BatchNorm)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("offset: Tscale")
    .Input("mean: Tscale")
    .Input("variance: Tscale")
    .Input("measured: num_measured * Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kActivationAttr)
    .Attr("num_measured: int >= 0")
    .Attr(kFloatType)
    .Attr(kScaleType);

NORMOPS_REGISTER_OP(BatchNormGrad)
    .Input("x: T")
    .Input("scale: Tscale")
    .Input("dy: T")
    .Input("offset: Tscale")
    .Input("mean: Tscale")
    .Input("variance: Tscale")
    .Input("measured: num_measured * Tscale")
    .Output("dx: T")
    .Output("dscale: Tscale")
    .Output("doffset: Tscale")
    .Output("dmean: Tscale")
    .Output("dvariance: Tscale")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kActivationAttr)
    .Attr("num_measured: int >= 0")
    .Attr(kFloatType)
    .Attr(kScaleType);

}  // namespace
}  // namespace normops
