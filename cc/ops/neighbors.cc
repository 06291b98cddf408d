// Nearest neighbours.
#include <algorithm>

#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class NearestNeighbors : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>NearestNeighbors";

  NearestNeighbors() : PointSetsSignature("nearest_neighbors") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NeighborArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const {
    // Zeros in place of missing keys would be found as neighbours.
    return from.axis == 1 ? kNoAxis : from.input == 0 ? 0 : kMustBeStatic;
  }

 private:
  int64_t k_;
  bool exclude_self_;
};

absl::Status NearestNeighbors::ReadAttrs(const Attrs& attrs) {
  k_ = attrs["k"].i();
  exclude_self_ = attrs["exclude_self"].b();
  if (k_ < 1) return Invalid(function_, "k is ", k_, ", but must be 1 or more");
  return ReadMetricAttrs(attrs);
}

absl::StatusOr<Shapes> NearestNeighbors::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape pairs, PairsShape(inputs[0], inputs[1]));
  if (pairs.dims() > 2) {
    return Invalid(function_, "queries has shape ", inputs[0].DebugString(), " and keys has shape ",
                   inputs[1].DebugString(), ", but both must have rank 2");
  }
  const int64_t keys = pairs.unknown_rank() ? -1 : pairs.dim_size(1);
  if (keys >= 0 && k_ > keys - exclude_self_) {
    return Invalid(function_, "k is ", k_, ", but must be at most the number of candidates, ",
                   std::max<int64_t>(keys - exclude_self_, 0));
  }
  TF_ASSIGN_OR_RETURN(const Shape found,
                      MakeShape({pairs.unknown_rank() ? -1 : pairs.dim_size(0), k_}));
  return Shapes{found, found};
}

NeighborArgs NearestNeighbors::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), k_, exclude_self_, buffers.outputs[0],
          static_cast<int64_t*>(buffers.outputs[1])};
}

// The k nearest keys of each query: nearest first, NaN last, ties to the lower index. With
// `exclude_self`, key i is no candidate for query i.
NORMOPS_REGISTER_OP(NearestNeighbors)
    .Input("queries: T")
    .Input("keys: T")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("k: int")
    .Attr("exclude_self: bool")
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
