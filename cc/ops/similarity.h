// The signatures of cosine similarity.
#ifndef NORMOPS_OPS_SIMILARITY_H_
#define NORMOPS_OPS_SIMILARITY_H_

#include "cc/ops/signature.h"

namespace normops {

class CosineSignature {
 public:
  static constexpr int kReusableInput = -1;

 protected:
  explicit CosineSignature(const char* function) : function_(function) {}

  absl::Status ReadSharedAttrs(const Attrs& attrs);
  absl::StatusOr<Shape> CosinesShape(const Shapes& inputs) const;
  Cosine BindInputs(const Shapes& inputs, const Buffers& buffers) const;
  int Axis(int rank) const { return axis_ < 0 ? axis_ + rank : axis_; }

  const char* function_;

 private:
  DType dtype_;
  int64_t axis_;
  double epsilon_;
};

class CosineSimilarity : public CosineSignature {
 public:
  static constexpr char kOp[] = "Normops>CosineSimilarity";

  CosineSimilarity() : CosineSignature("cosine_similarity") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadSharedAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  CosineArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const {
    return from.axis == Axis(from.rank) ? kNoAxis : from.axis - (from.axis > Axis(from.rank));
  }
};

class CosineSimilarityGrad : public CosineSignature {
 public:
  static constexpr char kOp[] = "Normops>CosineSimilarityGrad";

  CosineSimilarityGrad() : CosineSignature("gradient of cosine_similarity") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  CosineGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const { return wanted_.OutputAxis(from, output); }

 private:
  WantedGradients wanted_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_SIMILARITY_H_
