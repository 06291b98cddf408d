// The row-wise distance ops.
#include <algorithm>

#include "cc/core/vector_args.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class RowDistanceSignature : public SignatureDefaults {
 public:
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
    return allowed ? requested_.OutputAxis(from, output) : kMustBeStatic;
  }

 private:
  RequestedGradients requested_;
};

// Both give -1 for unknown.
int64_t RowCount(const Shape& shape) { return shape.unknown_rank() ? -1 : shape.dim_size(0); }
int64_t RowLength(const Shape& shape) {
  return shape.unknown_rank() ? -1 : Product(shape, 1, shape.dims());
}

absl::Status RowDistanceSignature::ReadTypes(const Attrs& attrs) {
  TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
  TF_ASSIGN_OR_RETURN(out_dtype_, ReadDType(attrs, "Tout"));
  if (out_dtype_ != dtype_ && out_dtype_ != ComputeType(dtype_)) {
    return Invalid(function_, "Tout differs from T, which only float32 beside a 16-bit T may");
  }
  return absl::OkStatus();
}

absl::Status RowDistanceSignature::ReadSquaredAttrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadTypes(attrs));
  TF_ASSIGN_OR_RETURN(has_difference_, ReadPresence(function_, attrs, "num_differences"));
  return absl::OkStatus();
}

absl::StatusOr<Shapes> RowDistanceSignature::ForwardShapes(const Shape& x, const Shape& y) const {
  const auto invalid = [&](const char* rule) {
    return Invalid(function_, "x has shape ", x.DebugString(), " and y has shape ", y.DebugString(),
                   ", but ", rule);
  };
  if ((!x.unknown_rank() && x.dims() < 2) || (!y.unknown_rank() && y.dims() < 2)) {
    return invalid("both must have rank 2 or more");
  }
  const int64_t x_length = RowLength(x), y_length = RowLength(y);
  if (x_length >= 0 && y_length >= 0 && x_length != y_length) {
    return invalid("they must have equally many elements beyond the first axis");
  }
  const int64_t x_rows = RowCount(x), y_rows = RowCount(y);
  if (x_rows >= 0 && y_rows >= 0 && x_rows != y_rows && x_rows != 1 && y_rows != 1) {
    return invalid("their first axes must be equal, or one of them 1");
  }
  const int64_t rows = x_rows == 1 ? y_rows : y_rows == 1 ? x_rows : std::max(x_rows, y_rows);
  Shapes shapes{Shape({rows, 1})};
  if (has_difference_) {
    TF_ASSIGN_OR_RETURN(shapes.emplace_back(), MakeShape({rows, std::max(x_length, y_length)}));
  }
  return shapes;
}

RowDistance RowDistanceSignature::BindInputs(const Shapes& inputs, const Buffers& buffers) const {
  using Broadcast = RowDistance::Broadcast;
  const int64_t x_rows = RowCount(inputs[0]), y_rows = RowCount(inputs[1]);
  return {dtype_,
          out_dtype_,
          x_rows == 1 ? y_rows : x_rows,
          RowLength(inputs[0]),
          x_rows == y_rows ? Broadcast::kNeither
          : x_rows == 1    ? Broadcast::kX
                           : Broadcast::kY,
          buffers.inputs[0],
          buffers.inputs[1]};
}

DistanceArgs SquaredL2Distance::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.outputs[0],
          has_difference_ ? buffers.outputs[1] : nullptr, /*root=*/false};
}

absl::Status SquaredL2DistanceGrad::ReadAttrs(const Attrs& attrs) {
  TF_RETURN_IF_ERROR(ReadSquaredAttrs(attrs));
  return requested_.Read(function_, attrs, "num_dx", "num_dy");
}

absl::StatusOr<Shapes> SquaredL2DistanceGrad::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shapes forward, ForwardShapes(inputs[0], inputs[1]));
  TF_RETURN_IF_ERROR(CheckShape(function_, "dout", inputs[2], forward[0]));
  if (has_difference_) {
    TF_RETURN_IF_ERROR(CheckShape(function_, "ddifference", inputs[3], forward[1]));
  }
  return requested_.Select(inputs[0], inputs[1]);
}

DistanceGradArgs SquaredL2DistanceGrad::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), buffers.inputs[2],
          has_difference_ ? buffers.inputs[3] : nullptr, requested_.First(buffers),
          requested_.Second(buffers)};
}

// out[i, 0] = sum((x[i] - y[i])^2), and difference[i] = x[i] - y[i], flattened. Either input may
// have one row, which is broadcast. `Tout` is T, or float32 beside a 16-bit T.
NORMOPS_REGISTER_OP(SquaredL2Distance)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Output("difference: num_differences * T")
    .Attr("num_differences: int >= 0")
    .Attr("Tout: {half, bfloat16, float, double}")
    .Attr(kFloatType);

// dx = 2 * dout * (x - y) + ddifference and dy = -dx, summed over rows for a broadcast input.
NORMOPS_REGISTER_OP(SquaredL2DistanceGrad)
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
    .Attr(kFloatType);

// The root of SquaredL2Distance, taken without overflow or underflow of the square.
NORMOPS_REGISTER_OP(L2Distance)
    .Input("x: T")
    .Input("y: T")
    .Output("out: Tout")
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
