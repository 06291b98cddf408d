// The softmax cross-entropy over all pairs of two sets of points.
#include <limits>

#include "cc/core/softmax_args.h"
#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

constexpr char kFunction[] = "softmax loss";

class CrossEntropySignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  // The float inputs come first, so that gradient i is that of input i.
  enum Input { kX, kY, kScale, kBias, kOffsets, kWeights, kXIds, kYIds, kLabels, kDlosses, kSaved };
  static constexpr int kGradients = kWeights + 1;

  // A padded key has a bias of -inf, and a padded query a weight of 0.
  static double Padding(int input) {
    return input == kBias ? -std::numeric_limits<double>::infinity() : 0;
  }

  absl::Status ReadAttrs(const Attrs& attrs) {
    normalize_ = attrs["normalize"].b();
    TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
    return CheckComputeType(kFunction, "Tout", attrs["Tout"].type(), dtype_);
  }

 protected:
  static absl::StatusOr<Shapes> GradientShapes(const Shapes& inputs) {
    TF_ASSIGN_OR_RETURN(const Shape x, WithRank(kFunction, "x", inputs[kX], 2));
    TF_ASSIGN_OR_RETURN(const Shape y, WithRank(kFunction, "y", inputs[kY], 2));
    const Shape rows({x.dim_size(0)}), columns({y.dim_size(0)}), scalar = tensorflow::TensorShape();
    if (x.dim_size(0) > std::numeric_limits<int32_t>::max()) {
      return Invalid(kFunction, "x has ", x.dim_size(0), " rows, but must have fewer than 2^31");
    }
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "y", y, Shape({y.dim_size(0), x.dim_size(1)})));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "scale", inputs[kScale], scalar));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "bias", inputs[kBias], columns));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "offsets", inputs[kOffsets], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "weights", inputs[kWeights], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "x_ids", inputs[kXIds], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "y_ids", inputs[kYIds], columns));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "labels", inputs[kLabels], rows));
    return Shapes{x, y, scalar, columns, rows, rows};
  }

  static int GradientAxis(InputAxis from, int gradient) {
    return from.input == gradient ? from.axis : kNoAxis;
  }

  CrossEntropy BindInputs(const Shapes& inputs, const Buffers& buffers) const {
    const auto& in = buffers.inputs;
    const auto integers = [&](Input input) { return static_cast<const int64_t*>(in[input]); };
    return {{dtype_, inputs[kX].dim_size(0), inputs[kY].dim_size(0), inputs[kX].dim_size(1), in[kX],
             in[kY], in[kBias], integers(kXIds), integers(kYIds)},
            normalize_,
            in[kScale],
            integers(kLabels),
            in[kOffsets],
            in[kWeights]};
  }

  template <class Pointer>
  static CrossEntropyGradients<Pointer> GradientsFrom(const Pointer* first) {
    return {first[kX], first[kY], first[kScale], first[kBias], first[kOffsets], first[kWeights]};
  }

 private:
  DType dtype_;
  bool normalize_;
};

class PairwiseCrossEntropy : public CrossEntropySignature {
 public:
  static constexpr char kOp[] = "Normops>PairwiseCrossEntropy";
  static constexpr int kFirstSkippableOutput = 1;

  absl::Status ReadAttrs(const Attrs& attrs) {
    saves_gradients_ = attrs["saves_gradients"].b();
    return CrossEntropySignature::ReadAttrs(attrs);
  }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(Shapes shapes, GradientShapes(inputs));
    const Shape losses = shapes[kWeights];
    shapes.insert(shapes.begin(), losses);
    return shapes;
  }
  CrossEntropyArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& out = buffers.outputs;
    return {BindInputs(inputs, buffers), out[0], GradientsFrom(&out[1]), saves_gradients_};
  }
  int OutputAxis(InputAxis from, int output) const {
    if (output > 0) return GradientAxis(from, output - 1);
    return from.input == kX && from.axis == 0 ? 0 : kNoAxis;
  }

 private:
  bool saves_gradients_;
};

class PairwiseCrossEntropyGrad : public CrossEntropySignature {
 public:
  static constexpr char kOp[] = "Normops>PairwiseCrossEntropyGrad";
  static constexpr int kFirstSkippableOutput = 0;
  // The keys may be a table of many classes.
  static constexpr int kReusableInput = kSaved + kY, kReusingOutput = kY;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes gradients, GradientShapes(inputs));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "dlosses", inputs[kDlosses], gradients[kWeights]));
    for (int i = 0; i < kGradients; ++i) {
      TF_RETURN_IF_ERROR(
          CheckShape(kFunction, "a saved gradient", inputs[kSaved + i], gradients[i]));
    }
    return gradients;
  }
  CrossEntropyGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& [in, out] = buffers;
    return {BindInputs(inputs, buffers), in[kDlosses], GradientsFrom(&in[kSaved]),
            GradientsFrom(&out[0])};
  }
  int OutputAxis(InputAxis from, int output) const { return GradientAxis(from, output); }
};

// The loss of each row of x, which CrossEntropy in softmax_args.h defines. The other outputs are
// the gradients of the losses' sum, which only PairwiseCrossEntropyGrad may read.
NORMOPS_REGISTER_OP(PairwiseCrossEntropy)
    .Input("x: T")
    .Input("y: T")
    .Input("scale: Tout")
    .Input("bias: Tout")
    .Input("offsets: Tout")
    .Input("weights: Tout")
    .Input("x_ids: int64")
    .Input("y_ids: int64")
    .Input("labels: int64")
    .Output("losses: Tout")
    .Output("saved_dx: Tout")
    .Output("saved_dy: Tout")
    .Output("saved_dscale: Tout")
    .Output("saved_dbias: Tout")
    .Output("saved_doffsets: Tout")
    .Output("saved_dweights: Tout")
    .Attr("normalize: bool")
    .Attr("saves_gradients: bool")
    .Attr(kComputeType)
    .Attr(kFloatType);

NORMOPS_REGISTER_OP(PairwiseCrossEntropyGrad)
    .Input("x: T")
    .Input("y: T")
    .Input("scale: Tout")
    .Input("bias: Tout")
    .Input("offsets: Tout")
    .Input("weights: Tout")
    .Input("x_ids: int64")
    .Input("y_ids: int64")
    .Input("labels: int64")
    .Input("dlosses: Tout")
    .Input("saved_dx: Tout")
    .Input("saved_dy: Tout")
    .Input("saved_dscale: Tout")
    .Input("saved_dbias: Tout")
    .Input("saved_doffsets: Tout")
    .Input("saved_dweights: Tout")
    .Output("dx: T")
    .Output("dy: T")
    .Output("dscale: Tout")
    .Output("dbias: Tout")
    .Output("doffsets: Tout")
    .Output("dweights: Tout")
    .Attr("normalize: bool")
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
