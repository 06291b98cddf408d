#include "cc/ops/pairwise.h"

#include <algorithm>
#include <string>

#include "xla/tsl/platform/errors.h"
#include "xla/tsl/platform/statusor.h"

namespace normops {
namespace {

bool Differ(int64_t a, int64_t b) { return a >= 0 && b >= 0 && a != b; }

}  // namespace

absl::Status PointSetsSignature::ReadMetricAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  const std::string& metric = attrs["metric"].s();
  if (metric == "euclidean") {
    metric_ = Metric::kEuclidean;
  } else if (metric == "cosine") {
    metric_ = Metric::kCosine;
  } else if (metric != "sqeuclidean") {
    return Invalid(function_, "metric is '", metric,
                   "', but must be 'euclidean', 'sqeuclidean' or 'cosine'");
  }
  return CheckComputeType(function_, "Tout", attrs["Tout"].type(), dtype_);
}

absl::StatusOr<Shape> PointSetsSignature::PairsShape(const Shape& x, const Shape& y) const {
  const auto invalid = [&](const char* rule) {
    return Invalid(function_, "the two sets of points have shapes ", x.DebugString(), " and ",
                   y.DebugString(), ", but ", rule);
  };
  if ((!x.unknown_rank() && x.dims() < 2) || (!y.unknown_rank() && y.dims() < 2)) {
    return invalid("both must have rank 2 or more");
  }
  if (Differ(x.dims(), y.dims())) return invalid("their ranks must be equal");
  const int rank = std::max(x.dims(), y.dims());
  if (rank < 0) return x;
  const auto size = [](const Shape& shape, int axis) {
    return shape.unknown_rank() ? -1 : shape.dim_size(axis);
  };
  if (Differ(size(x, rank - 1), size(y, rank - 1))) return invalid("their last axes must be equal");
  absl::InlinedVector<int64_t, 4> dims;
  for (int axis = 0; axis < rank - 2; ++axis) {
    if (Differ(size(x, axis), size(y, axis))) return invalid("their batch axes must be equal");
    dims.push_back(std::max(size(x, axis), size(y, axis)));
  }
  dims.insert(dims.end(), {size(x, rank - 2), size(y, rank - 2)});
  return MakeShape(dims);
}

PointSets PointSetsSignature::BindInputs(const Shapes& inputs, const Buffers& buffers) const {
  const Shape &x = inputs[0], &y = inputs[1];
  const int rows = x.dims() - 2;
  return {dtype_,
          metric_,
          Product(x, 0, rows),
          x.dim_size(rows),
          y.dim_size(rows),
          x.dim_size(rows + 1),
          buffers.inputs[0],
          buffers.inputs[1]};
}

absl::StatusOr<Shapes> PairwiseDistance::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape pairs, PairsShape(inputs[0], inputs[1]));
  return Shapes{pairs};
}

PairwiseArgs PairwiseDistance::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.outputs[0]};
}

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

}  // namespace normops
