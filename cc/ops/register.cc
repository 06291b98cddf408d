// The registered ops. Saved models hold these names, inputs, outputs and attributes: the only
// change allowed is a new attribute with a default.
//
// An optional input or output is a list of no or one tensor, so that an absent one costs nothing.
// `epsilon` is a decimal string, because a float attribute would round it to 32 bits.
#include <vector>

#include "cc/ops/distance.h"
#include "cc/ops/normalize.h"
#include "cc/ops/pairwise.h"
#include "cc/ops/similarity.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "xla/tsl/platform/statusor.h"

namespace normops {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

// With `kKeepsShape`, output 0 is declared to be the very shape of input 0, which tells the graph
// optimiser that their unknown dimensions are equal too.
template <class Signature, bool kKeepsShape = false>
absl::Status InferShapes(InferenceContext* c) {
  Signature signature;
  TF_RETURN_IF_ERROR(
      signature.ReadAttrs(Attrs([c](const char* name) { return c->GetAttr(name); })));
  Shapes inputs(c->num_inputs());
  for (int i = 0; i < c->num_inputs(); ++i) {
    TF_RETURN_IF_ERROR(
        Shape::BuildPartialTensorShape(c->ShapeHandleToProto(c->input(i)), &inputs[i]));
  }
  TF_ASSIGN_OR_RETURN(const Shapes outputs, signature.OutputShapes(inputs));
  for (int i = 0; i < c->num_outputs(); ++i) {
    ShapeHandle output;
    TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(outputs[i], &output));
    if (kKeepsShape && i == 0) TF_RETURN_IF_ERROR(c->Merge(c->input(0), output, &output));
    c->set_output(i, output);
  }
  return absl::OkStatus();
}

constexpr char kFloatType[] = "T: {half, bfloat16, float, double}";
constexpr char kComputeType[] = "Tout: {float, double}";  // float32 beside a 16-bit T, else T
constexpr char kMetric[] = "metric: {'euclidean', 'sqeuclidean', 'cosine'}";
constexpr char kEpsilonMode[] = "epsilon_mode: {'max_squared', 'max_norm', 'add_squared'}";

}  // namespace

// y = x / d over `num_axes` adjacent axes from `axis` on, or with -1 over all from `axis` on.
// With S = sum(x^2), d is sqrt(max(S, epsilon)), max(sqrt(S), epsilon) or sqrt(S + epsilon).
// `norm` is d, with those axes kept as 1; it is float32 beside a 16-bit x.
REGISTER_OP(L2Normalize::kOp)
    .Input("x: T")
    .Output("y: T")
    .Output("norm: Tnorm")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr("Tnorm: list({float, double}) >= 0")
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<L2Normalize, true>);

// dx = (dy - y * sum(y * dy)) / d + dnorm * y, or dy / d where a max has clamped d.
REGISTER_OP(L2NormalizeGrad::kOp)
    .Input("x: T")
    .Input("dy: T")
    .Input("dnorm: Tnorm")
    .Output("dx: T")
    .Attr("axis: int")
    .Attr("num_axes: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr("Tnorm: list({float, double}) >= 0")
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<L2NormalizeGrad, true>);

// y = scale * x / d, with d as above over the one axis. `scale` has shape [] or [channels]; it is
// float32 beside a 16-bit x.
REGISTER_OP(CrossChannelNorm::kOp)
    .Input("x: T")
    .Input("scale: Tscale")
    .Output("y: T")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kEpsilonMode)
    .Attr(kFloatType)
    .Attr("Tscale: {float, double}")
    .SetShapeFn(InferShapes<CrossChannelNorm, true>);

// With u = x / d and g = dy * scale: dx = (g - u * sum(g * u)) / d, or g / d where a max has
// clamped d, and dscale is dy * u summed down to the shape of scale.
REGISTER_OP(CrossChannelNormGrad::kOp)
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
    .Attr("Tscale: {float, double}")
    .SetShapeFn(InferShapes<CrossChannelNormGrad>);

// out[i, 0] = sum((x[i] - y[i])^2), and difference[i] = x[i] - y[i], flattened. Either input may
// have one row, which is broadcast. `Tout` is T, or float32 beside a 16-bit T.
REGISTER_OP(SquaredL2Distance::kOp)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Output("difference: num_differences * T")
    .Attr("num_differences: int >= 0")
    .Attr("Tout: {half, bfloat16, float, double}")
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<SquaredL2Distance>);

// dx = 2 * dout * (x - y) + ddifference and dy = -dx, summed over rows for a broadcast input.
REGISTER_OP(SquaredL2DistanceGrad::kOp)
    .Input("x: T")
    .Input("y: T")
    .Input("dout: Tout")
    .Input("ddifference: num_differences * T")
    .Output("dx: num_dx * T")
    .Output("dy: num_dy * T")
    .Attr("num_dx: int >= 0")
    .Attr("num_dy: int >= 0")
    .Attr("num_differences: int >= 0")
    .Attr("Tout: {half, bfloat16, float, double}")
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<SquaredL2DistanceGrad>);

// The root of SquaredL2Distance, taken without overflow or underflow of the square.
REGISTER_OP(L2Distance::kOp)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr(kComputeType)
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<L2Distance>);

// sum(u * v) along `axis`, within [-1, 1], where u = x / sqrt(max(sum(x^2), epsilon)) and v is the
// same of y, which has the shape of x.
REGISTER_OP(CosineSimilarity::kOp)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr(kComputeType)
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<CosineSimilarity>);

// The gradient of x / d for an upstream gradient of dout * v, and likewise for y.
REGISTER_OP(CosineSimilarityGrad::kOp)
    .Input("x: T")
    .Input("y: T")
    .Input("dout: Tout")
    .Output("dx: num_dx * T")
    .Output("dy: num_dy * T")
    .Attr("axis: int")
    .Attr("epsilon: string")
    .Attr("num_dx: int >= 0")
    .Attr("num_dy: int >= 0")
    .Attr(kComputeType)
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<CosineSimilarityGrad>);

// out[..., i, j] = the distance of x[..., i, :] to y[..., j, :].
REGISTER_OP(PairwiseDistance::kOp)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<PairwiseDistance>);

// out[..., i, :] = the sum over j of weights[..., i, j] * (x[..., i, :] - y[..., j, :]). With the
// right weights, this is the gradient of each metric.
REGISTER_OP(PairwisePull::kOp)
    .Input("x: T")
    .Input("y: T")
    .Input("weights: T")
    .Output("out: T")
    .Attr("T: {float, double}")
    .SetShapeFn(InferShapes<PairwisePull>);

// The k nearest keys of each query: nearest first, NaN last, ties to the lower index. With
// `exclude_self`, key i is no candidate for query i.
REGISTER_OP(NearestNeighbors::kOp)
    .Input("queries: T")
    .Input("keys: T")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("k: int")
    .Attr("exclude_self: bool")
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType)
    .SetShapeFn(InferShapes<NearestNeighbors>);

}  // namespace normops
