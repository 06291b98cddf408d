// A *signature* is all that is known of an op apart from its maths. It is a small class that holds
// the op's attributes, derives from SignatureDefaults, and adds these members:
//
//   kOp                       the registered name
//   ReadAttrs(attrs)          checks and keeps the attributes
//   OutputShapes(inputs)      checks the input shapes as far as they are known
//   Bind(inputs, buffers)     the arguments of a back end, given shapes that have passed that check
//   OutputAxis(from, output)  the axis of an output that has the size of an input's axis, for XLA,
//                             which pads an axis whose size depends on data
//
// The shape function and the kernels of every device go through it, so each check exists once.
#ifndef NORMOPS_OPS_SIGNATURE_H_
#define NORMOPS_OPS_SIGNATURE_H_

#include <cstdint>
#include <limits>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "cc/core/types.h"
#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/framework/tensor_shape.h"
#include "xla/tsl/platform/errors.h"
#include "xla/tsl/platform/statusor.h"

namespace normops {

// An op's attributes by name. TensorFlow has checked their presence and types against the op.
class Attrs {
 public:
  using Find = absl::FunctionRef<const tensorflow::AttrValue*(const char*)>;

  explicit Attrs(Find find) : find_(find) {}
  const tensorflow::AttrValue& operator[](const char* name) const {
    const tensorflow::AttrValue* value = find_(name);
    return value ? *value : tensorflow::AttrValue::default_instance();
  }

 private:
  Find find_;
};

using Shape = tensorflow::PartialTensorShape;
using Shapes = absl::InlinedVector<Shape, 4>;

struct Buffers {
  absl::InlinedVector<const void*, 4> inputs;
  absl::InlinedVector<void*, 2> outputs;
};

struct SignatureDefaults {
  static constexpr bool kHasGpuKernel = true;
  // The input whose buffer an output may take over, or -1.
  static constexpr int kReusableInput = -1, kReusingOutput = 0;
  // Whether output 0 has the very shape of input 0, which tells the graph optimiser that their
  // unknown dimensions are equal too.
  static constexpr bool kKeepsShape = false;
  // Outputs from this one on are bound as null where nothing reads them.
  static constexpr int kFirstSkippableOutput = std::numeric_limits<int>::max();

  // What XLA pads an input with. It must change no result.
  static double Padding(int) { return 0; }
};

// Messages begin with the Python function's name, which is what users know the op by.
template <class... Pieces>
absl::Status Invalid(const char* function, const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(function, ": ", pieces...));
}

absl::StatusOr<DType> ReadDType(const Attrs& attrs, const char* name);

// Optional inputs and outputs are lists of no or one tensor. Reads the length of one.
absl::StatusOr<bool> ReadPresence(const char* function, const Attrs& attrs, const char* name);

// The product of dimensions [begin, end), or -1 if one is unknown. An empty tensor's other
// dimensions may multiply to anything, so it saturates.
int64_t Product(const Shape& shape, int begin, int end);

absl::Status CheckShape(const char* function, const char* argument, const Shape& actual,
                        const Shape& expected);

absl::StatusOr<Shape> MakeShape(absl::Span<const int64_t> dims);

absl::StatusOr<double> ReadEpsilon(const char* function, const Attrs& attrs);

absl::Status CheckComputeType(const char* function, const char* argument,
                              tensorflow::DataType actual, DType x);

struct InputAxis {
  int input, rank, axis;
};
inline constexpr int kNoAxis = -1;
inline constexpr int kMustBeStatic = -2;  // padding would change the result

// Which of an op's two gradients are requested. Its outputs are those, in order.
struct RequestedGradients {
  absl::Status Read(const char* function, const Attrs& attrs, const char* first_name,
                    const char* second_name);
  Shapes Select(const Shape& first_shape, const Shape& second_shape) const;
  void* First(const Buffers& buffers) const { return first ? buffers.outputs.front() : nullptr; }
  void* Second(const Buffers& buffers) const { return second ? buffers.outputs.back() : nullptr; }
  int OutputAxis(InputAxis from, int output) const {
    return from.input == (first && output == 0 ? 0 : 1) ? from.axis : kNoAxis;
  }

  bool first, second;
};

}  // namespace normops

#endif  // NORMOPS_OPS_SIGNATURE_H_
