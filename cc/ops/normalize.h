// The signatures of the normalisation ops.
#ifndef NORMOPS_OPS_NORMALIZE_H_
#define NORMOPS_OPS_NORMALIZE_H_

#include <optional>

#include "cc/ops/signature.h"

namespace normops {

class NormalizationSignature {
 public:
  int OutputAxis(InputAxis from, int) const { return from.input == 0 ? from.axis : kNoAxis; }

 protected:
  struct AxisRange {
    int begin, end;
  };

  explicit NormalizationSignature(const char* function) : function_(function) {}

  absl::Status ReadL2Attrs(const Attrs& attrs);
  absl::Status ReadCrossChannelAttrs(const Attrs& attrs);
  std::optional<AxisRange> Axes(int rank) const;
  absl::Status CheckAxes(const Shape& x) const;
  absl::StatusOr<Shape> NormShape(const Shape& x) const;
  absl::Status CheckScale(const Shape& x, const Shape& scale) const;
  Normalization BindInputs(const Shapes& inputs, const Buffers& buffers, bool scaled) const;

  const char* function_;
  bool has_norm_ = false;

 private:
  absl::Status ReadSharedAttrs(const Attrs& attrs);

  DType dtype_;
  Epsilon epsilon_;
  int64_t axis_, num_axes_ = 1;
};

class L2Normalize : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>L2Normalize";
  static constexpr int kReusableInput = 0;

  L2Normalize() : NormalizationSignature("l2_normalize") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadL2Attrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const;
};

class L2NormalizeGrad : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>L2NormalizeGrad";
  static constexpr int kReusableInput = 1;

  L2NormalizeGrad() : NormalizationSignature("gradient of l2_normalize") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadL2Attrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
};

class CrossChannelNorm : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>CrossChannelNorm";
  static constexpr int kReusableInput = 0;

  CrossChannelNorm() : NormalizationSignature("cross_channel_norm") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadCrossChannelAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
};

class CrossChannelNormGrad : public NormalizationSignature {
 public:
  static constexpr char kOp[] = "Normops>CrossChannelNormGrad";
  static constexpr int kReusableInput = 2;

  CrossChannelNormGrad() : NormalizationSignature("gradient of cross_channel_norm") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NormalizeGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const { return wanted_.OutputAxis(from, output); }

 private:
  WantedGradients wanted_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_NORMALIZE_H_
