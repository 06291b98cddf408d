// The mining losses.
#include "cc/ops/mining.h"

#include "cc/ops/register.h"

namespace normops {
namespace {

class MiningLossGrad : public MiningSignature {
 public:
  static constexpr char kOp[] = "Normops>MiningLossGrad";

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes gradients, GradientShapes(inputs));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "dloss", inputs[4], gradients[2]));
    for (int i = 0; i < 3; ++i) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "a saved gradient", inputs[5 + i], gradients[i]));
    }
    return gradients;
  }
  MiningGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& [in, out] = buffers;
    return {BindInputs(inputs, buffers), in[4], in[5], in[6], in[7], out[0], out[1], out[2]};
  }
  int OutputAxis(InputAxis from, int output) const { return GradientAxis(from, output); }
};

// The weighted mean of the terms that `rule` mines from a labelled batch. A sample of weight 0 is
// absent. The other outputs are the loss's gradients, which only MiningLossGrad may read.
// Without `saves_gradients` it does not pay for them.
NORMOPS_REGISTER_OP(MiningLossV2)
    .Input("embeddings: T")
    .Input("labels: int64")
    .Input("weights: Tout")
    .Input("margin: Tout")
    .Output("loss: Tout")
    .Output("saved_dembeddings: Tout")
    .Output("saved_dweights: Tout")
    .Output("saved_dmargin: Tout")
    .Attr(kRule)
    .Attr(kMetric)
    .Attr("saves_gradients: bool")
    .Attr(kComputeType)
    .Attr(kFloatType);

// The saved gradients times dloss. If none were saved, it computes them.
NORMOPS_REGISTER_OP(MiningLossGrad)
    .Input("embeddings: T")
    .Input("labels: int64")
    .Input("weights: Tout")
    .Input("margin: Tout")
    .Input("dloss: Tout")
    .Input("saved_dembeddings: Tout")
    .Input("saved_dweights: Tout")
    .Input("saved_dmargin: Tout")
    .Output("dembeddings: T")
    .Output("dweights: Tout")
    .Output("dmargin: Tout")
    .Attr(kRule)
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
