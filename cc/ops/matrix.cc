// The matrix of distances.
#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class PairwiseDistance : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>PairwiseDistance";

  PairwiseDistance() : PointSetsSignature("pairwise_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadMetricAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  PairwiseArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const {
    if (from.axis == from.rank - 1) return kNoAxis;
    return from.axis == from.rank - 2 ? from.axis + from.input : from.axis;
  }
};

absl::StatusOr<Shapes> PairwiseDistance::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape pairs, PairsShape(inputs[0], inputs[1]));
  return Shapes{pairs};
}

PairwiseArgs PairwiseDistance::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.outputs[0]};
}

// out[..., i, j] = the distance of x[..., i, :] to y[..., j, :].
NORMOPS_REGISTER_OP(PairwiseDistance)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
