#include "cc/ops/point_sets.h"

#include <algorithm>
#include <string>

namespace normops {
namespace {

bool Differ(int64_t a, int64_t b) { return a >= 0 && b >= 0 && a != b; }

}  // namespace

absl::StatusOr<MetricId> ReadMetric(const char* function, const Attrs& attrs) {
  const std::string& metric = attrs["metric"].s();
  if (metric == "euclidean") return MetricId::kEuclidean;
  if (metric == "sqeuclidean") return MetricId::kSquaredEuclidean;
  if (metric == "cosine") return MetricId::kCosine;
  return Invalid(function, "metric is '", metric,
                 "', but must be 'euclidean', 'sqeuclidean' or 'cosine'");
}

absl::StatusOr<Shape> WithRank(const char* function, const char* argument, const Shape& shape,
                               int rank) {
  if (shape.unknown_rank()) return MakeShape(absl::InlinedVector<int64_t, 4>(rank, -1));
  if (shape.dims() == rank) return shape;
  return Invalid(function, argument, " has shape ", shape.DebugString(), ", but must have rank ",
                 rank);
}

absl::Status PointSetsSignature::ReadMetricAttrs(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  TF_ASSIGN_OR_RETURN(metric_, ReadMetric(function_, attrs));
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

}  // namespace normops
