// The weighted sum of differences that the gradient of every distance is made of.
#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class PairwisePull : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>PairwisePull";

  PairwisePull() : PointSetsSignature("gradient of pairwise_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  PullArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const { return from.input == 0 ? from.axis : kNoAxis; }
};

absl::Status PairwisePull::ReadAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  return CheckComputeType(function_, "x", attrs["T"].type(), dtype_);
}

absl::StatusOr<Shapes> PairwisePull::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape pairs, PairsShape(inputs[0], inputs[1]));
  TF_RETURN_IF_ERROR(CheckShape(function_, "weights", inputs[2], pairs));
  return Shapes{inputs[0]};
}

PullArgs PairwisePull::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.inputs[2], buffers.outputs[0]};
}

// out[..., i, :] = the sum over j of weights[..., i, j] * (x[..., i, :] - y[..., j, :]). With the
// right weights, this is the gradient of each metric.
NORMOPS_REGISTER_OP(PairwisePull)
    .Input("x: T")
    .Input("y: T")
    .Input("weights: T")
    .Output("out: T")
    .Attr("T: {float, double}");

}  // namespace
}  // namespace normops
