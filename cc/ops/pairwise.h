// The signatures of the ops on every pair of two sets of points.
#ifndef NORMOPS_OPS_PAIRWISE_H_
#define NORMOPS_OPS_PAIRWISE_H_

#include "cc/ops/signature.h"

namespace normops {

class PointSetsSignature {
 public:
  static constexpr int kReusableInput = -1;

 protected:
  explicit PointSetsSignature(const char* function) : function_(function) {}

  absl::Status ReadMetricAttrs(const Attrs& attrs);
  // (..., N, M) for (..., N, D) and (..., M, D).
  absl::StatusOr<Shape> PairsShape(const Shape& x, const Shape& y) const;
  PointSets BindInputs(const Shapes& inputs, const Buffers& buffers) const;

  const char* function_;
  DType dtype_;

 private:
  Metric metric_ = Metric::kSquaredEuclidean;
};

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

class PairwisePull : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>PairwisePull";

  PairwisePull() : PointSetsSignature("gradient of pairwise_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  PullArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const { return from.input == 0 ? from.axis : kNoAxis; }
};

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

}  // namespace normops

#endif  // NORMOPS_OPS_PAIRWISE_H_
