// Ops that only the files of 0.2.0 hold. Each is an adapter on the op that has replaced it.
#include "cc/ops/mining.h"
#include "cc/ops/register.h"
#include "cc/ops/search.h"

namespace normops {
namespace {

// It always computes its gradients.
class MiningLoss : public MiningLossV2 {
 public:
  static constexpr char kOp[] = "Normops>MiningLoss";

  absl::Status ReadAttrs(const Attrs& attrs) {
    saves_gradients_ = true;
    return MiningSignature::ReadAttrs(attrs);
  }
};

// It has the inputs of SearchV2 up to `squares`, and a row of `exclude` for each query.
class Search : public SearchV2 {
 public:
  static constexpr char kOp[] = "Normops>Search";

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes found, SearchV2::OutputShapes(WithoutFilters(inputs)));
    const Shape own_rows({found[0].dim_size(0), -1});
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "exclude", inputs[kExcluded], own_rows));
    return found;
  }

  SearchArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return SearchV2::Bind(WithoutFilters(inputs), buffers);
  }

 private:
  // The missing inputs are empty, so that their buffers are never asked for.
  static Shapes WithoutFilters(Shapes inputs) {
    inputs.resize(kWhere, Shape({0}));
    inputs.push_back(Shape({1, 0}));
    return inputs;
  }
};

NORMOPS_REGISTER_OP(MiningLoss)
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
    .Attr(kComputeType)
    .Attr(kFloatType);

NORMOPS_REGISTER_OP(Search)
    .Input("queries: T")
    .Input("keys: T")
    .Input("key_count: int64")
    .Input("places: int32")
    .Input("exclude: int64")
    .Input("ids: int64")
    .Input("codes: uint8")
    .Input("centre: Tout")
    .Input("squares: Tout")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("exclude_self: bool")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
