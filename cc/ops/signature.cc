#include "cc/ops/signature.h"

#include <cmath>
#include <limits>
#include <string>

#include "absl/strings/numbers.h"
#include "tensorflow/core/framework/types.h"

namespace normops {

absl::StatusOr<DType> ReadDType(const Attrs& attrs, const char* name) {
  const tensorflow::DataType dtype = attrs[name].type();
  switch (dtype) {
    case tensorflow::DT_HALF:
      return DType::kFloat16;
    case tensorflow::DT_BFLOAT16:
      return DType::kBFloat16;
    case tensorflow::DT_FLOAT:
      return DType::kFloat32;
    case tensorflow::DT_DOUBLE:
      return DType::kFloat64;
    default:
      return Invalid(name, tensorflow::DataTypeString(dtype), " is not a floating-point type");
  }
}

absl::StatusOr<bool> ReadPresence(const char* function, const Attrs& attrs, const char* name) {
  const int64_t count = attrs[name].i();
  if (count > 1) return Invalid(function, name, " is ", count, ", but must be 0 or 1");
  return count == 1;
}

int64_t Product(const Shape& shape, int begin, int end) {
  int64_t product = 1;
  for (int i = begin; i < end; ++i) {
    if (shape.dim_size(i) < 0) return -1;
    if (__builtin_mul_overflow(product, shape.dim_size(i), &product)) {
      product = std::numeric_limits<int64_t>::max();
    }
  }
  return product;
}

absl::Status CheckShape(const char* function, const char* argument, const Shape& actual,
                        const Shape& expected) {
  if (actual.IsCompatibleWith(expected)) return absl::OkStatus();
  return Invalid(function, argument, " has shape ", actual.DebugString(), ", but must have shape ",
                 expected.DebugString());
}

absl::StatusOr<Shape> MakeShape(absl::Span<const int64_t> dims) {
  Shape shape;
  TF_RETURN_IF_ERROR(Shape::BuildPartialTensorShape(dims, &shape));
  return shape;
}

absl::StatusOr<double> ReadEpsilon(const char* function, const Attrs& attrs) {
  const std::string& text = attrs["epsilon"].s();
  double epsilon;
  if (absl::SimpleAtod(text, &epsilon) && std::isfinite(epsilon) && epsilon >= 0) return epsilon;
  return Invalid(function, "epsilon is '", text, "', but must be a finite number >= 0");
}

absl::Status CheckComputeType(const char* function, const char* argument,
                              tensorflow::DataType actual, DType x) {
  const auto expected = x == DType::kFloat64 ? tensorflow::DT_DOUBLE : tensorflow::DT_FLOAT;
  if (actual == expected) return absl::OkStatus();
  return Invalid(function, argument, " has type ", tensorflow::DataTypeString(actual),
                 ", but beside this x it must have type ", tensorflow::DataTypeString(expected));
}

absl::Status RequestedGradients::Read(const char* function, const Attrs& attrs,
                                      const char* first_name, const char* second_name) {
  TF_ASSIGN_OR_RETURN(first, ReadPresence(function, attrs, first_name));
  TF_ASSIGN_OR_RETURN(second, ReadPresence(function, attrs, second_name));
  if (first || second) return absl::OkStatus();
  return Invalid(function, first_name, " and ", second_name, " are both 0, but one must be 1");
}

Shapes RequestedGradients::Select(const Shape& first_shape, const Shape& second_shape) const {
  Shapes shapes;
  if (first) shapes.push_back(first_shape);
  if (second) shapes.push_back(second_shape);
  return shapes;
}

}  // namespace normops
