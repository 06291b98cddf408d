// What the signatures of the pair ops have in common.
#ifndef NORMOPS_OPS_POINT_SETS_H_
#define NORMOPS_OPS_POINT_SETS_H_

#include "cc/core/pair_args.h"
#include "cc/ops/signature.h"

namespace normops {

inline constexpr char kMetric[] = "metric: {'euclidean', 'sqeuclidean', 'cosine'}";

absl::StatusOr<MetricId> ReadMetric(const char* function, const Attrs& attrs);

// `shape` with that rank, and unknown sizes if its own rank is unknown.
absl::StatusOr<Shape> WithRank(const char* function, const char* argument, const Shape& shape,
                               int rank);

class PointSetsSignature : public SignatureDefaults {
 protected:
  explicit PointSetsSignature(const char* function) : function_(function) {}

  absl::Status ReadMetricAttrs(const Attrs& attrs);
  // (..., N, M) for (..., N, D) and (..., M, D).
  absl::StatusOr<Shape> PairsShape(const Shape& x, const Shape& y) const;
  PointSets BindInputs(const Shapes& inputs, const Buffers& buffers) const;

  const char* function_;
  DType dtype_;

 private:
  MetricId metric_ = MetricId::kSquaredEuclidean;
};

}  // namespace normops

#endif  // NORMOPS_OPS_POINT_SETS_H_
