// The signatures of the row-wise distance ops.
#ifndef NORMOPS_OPS_DISTANCE_H_
#define NORMOPS_OPS_DISTANCE_H_

#include "cc/ops/signature.h"

namespace normops {

class RowDistanceSignature {
 public:
  static constexpr int kReusableInput = -1;

  int OutputAxis(InputAxis from, int output) const {
    // Flattened, the padding would lie between the elements.
    if (from.axis > 0 && from.rank > 2) return kMustBeStatic;
    return from.axis == 0 || output == 1 ? from.axis : kNoAxis;
  }

 protected:
  explicit RowDistanceSignature(const char* function) : function_(function) {}

  absl::Status ReadTypes(const Attrs& attrs);
  absl::Status ReadSquaredAttrs(const Attrs& attrs);
  // The shapes of the distances and, if there is one, of the difference.
  absl::StatusOr<Shapes> ForwardShapes(const Shape& x, const Shape& y) const;
  RowDistance BindInputs(const Shapes& inputs, const Buffers& buffers) const;

  const char* function_;
  bool has_difference_ = false;

 private:
  DType dtype_, out_dtype_;
};

class SquaredL2Distance : public RowDistanceSignature {
 public:
  static constexpr char kOp[] = "Normops>SquaredL2Distance";

  SquaredL2Distance() : RowDistanceSignature("squared_l2_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadSquaredAttrs(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    return ForwardShapes(inputs[0], inputs[1]);
  }
  DistanceArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
};

class L2Distance : public RowDistanceSignature {
 public:
  static constexpr char kOp[] = "Normops>L2Distance";

  L2Distance() : RowDistanceSignature("l2_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs) { return ReadTypes(attrs); }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    return ForwardShapes(inputs[0], inputs[1]);
  }
  DistanceArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {BindInputs(inputs, buffers), buffers.outputs[0], nullptr, /*root=*/true};
  }
};

class SquaredL2DistanceGrad : public RowDistanceSignature {
 public:
  static constexpr char kOp[] = "Normops>SquaredL2DistanceGrad";

  SquaredL2DistanceGrad() : RowDistanceSignature("gradient of squared_l2_distance") {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  DistanceGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int output) const {
    const bool allowed = RowDistanceSignature::OutputAxis(from, output) != kMustBeStatic;
    return allowed ? wanted_.OutputAxis(from, output) : kMustBeStatic;
  }

 private:
  WantedGradients wanted_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_DISTANCE_H_
