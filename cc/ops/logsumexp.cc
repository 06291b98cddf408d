// The logarithm of a softmax's denominator, over all pairs of two sets of points.
#include <limits>

#include "cc/core/softmax_args.h"
#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

constexpr char kFunction[] = "pairwise_logsumexp";

class LogSumExpSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  enum Input {
    kX,
    kY,
    kBias,
    kXIds,
    kYIds,
    kRowMask,
    kDrows,
    kDcolumns,
    kRows,
    kColumns,
    kProducts
  };

  // A padded key has a bias of -inf, a padded query is false in the row mask, and the result of
  // either is that of an empty sum. So none of them has a share in anything.
  static double Padding(int input) {
    const bool is_log = input == kBias || input == kRows || input == kColumns;
    return is_log ? -std::numeric_limits<double>::infinity() : 0;
  }

  absl::Status ReadAttrs(const Attrs& attrs) {
    by_columns_ = attrs["by_columns"].b();
    TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
    return CheckComputeType(kFunction, "x", attrs["T"].type(), dtype_);
  }

 protected:
  // Those of the rows' results, the columns', and the saved products.
  absl::StatusOr<Shapes> ResultShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shape x, WithRank(kFunction, "x", inputs[kX], 2));
    TF_ASSIGN_OR_RETURN(const Shape y, WithRank(kFunction, "y", inputs[kY], 2));
    const int64_t x_rows = x.dim_size(0), y_rows = y.dim_size(0), length = x.dim_size(1);
    const Shape rows({x_rows}), columns({y_rows});
    if (x_rows > std::numeric_limits<int32_t>::max()) {
      return Invalid(kFunction, "x has ", x_rows, " rows, but must have fewer than 2^31");
    }
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "y", y, Shape({y_rows, length})));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "bias", inputs[kBias], columns));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "x_ids", inputs[kXIds], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "y_ids", inputs[kYIds], columns));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "counted", inputs[kRowMask], rows));
    // The rounding is part of the op's shapes, which saved graphs hold.
    int64_t saved = -1;
    if (x.IsFullyDefined() && y.IsFullyDefined()) {
      saved = SavesProducts(dtype_, x_rows, y_rows, length) ? x_rows * RoundUp(y_rows, 32) : 0;
    }
    return Shapes{rows, by_columns_ ? columns : Shape({0}), Shape({saved})};
  }

  LogSumExp BindInputs(const Shapes& inputs, const Buffers& buffers) const {
    const auto& in = buffers.inputs;
    // An empty tensor's address is null, which would say that no columns are asked for.
    static constexpr bool kNoRows = false;
    const bool* const row_mask = in[kRowMask] ? static_cast<const bool*>(in[kRowMask]) : &kNoRows;
    return {{dtype_, inputs[kX].dim_size(0), inputs[kY].dim_size(0), inputs[kX].dim_size(1), in[kX],
             in[kY], in[kBias], static_cast<const int64_t*>(in[kXIds]),
             static_cast<const int64_t*>(in[kYIds])},
            by_columns_ ? row_mask : nullptr};
  }

  static bool Saves(const LogSumExp& args) {
    return SavesProducts(args.dtype, args.x_rows, args.y_rows, args.length);
  }

 private:
  DType dtype_;
  bool by_columns_;
};

class PairwiseLogSumExp : public LogSumExpSignature {
 public:
  static constexpr char kOp[] = "Normops>PairwiseLogSumExp";
  static constexpr int kFirstSkippableOutput = 2;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const { return ResultShapes(inputs); }
  LogSumExpArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const LogSumExp given = BindInputs(inputs, buffers);
    const auto& out = buffers.outputs;
    return {given, out[0], out[1], Saves(given) ? out[2] : nullptr};
  }
  int OutputAxis(InputAxis from, int output) const {
    return output < 2 && from.input == output && from.axis == 0 ? 0 : kNoAxis;
  }
};

class PairwiseLogSumExpGrad : public LogSumExpSignature {
 public:
  static constexpr char kOp[] = "Normops>PairwiseLogSumExpGrad";
  static constexpr int kFirstSkippableOutput = 0;

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes results, ResultShapes(inputs));
    for (int i = 0; i < 2; ++i) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "a gradient", inputs[kDrows + i], results[i]));
    }
    for (int i = 0; i < 3; ++i) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "a result", inputs[kRows + i], results[i]));
    }
    return Shapes{inputs[kX], inputs[kY], inputs[kBias]};
  }
  LogSumExpGradArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const LogSumExp given = BindInputs(inputs, buffers);
    const auto& [in, out] = buffers;
    return {given,     in[kDrows],   in[kDcolumns],
            in[kRows], in[kColumns], Saves(given) ? in[kProducts] : nullptr,
            out[0],    out[1],       out[2]};
  }
  int OutputAxis(InputAxis from, int output) const {
    return from.input == output ? from.axis : kNoAxis;
  }
};

// rows[i] = log of the sum over j of exp(x[i] . y[j] + bias[j]), without the pairs whose ids are
// equal. With `by_columns`, columns[j] is the same over the i that are counted, without the bias;
// otherwise it is empty. Only PairwiseLogSumExpGrad may read the last output.
NORMOPS_REGISTER_OP(PairwiseLogSumExp)
    .Input("x: T")
    .Input("y: T")
    .Input("bias: T")
    .Input("x_ids: int64")
    .Input("y_ids: int64")
    .Input("counted: bool")
    .Output("rows: T")
    .Output("columns: T")
    .Output("saved_products: T")
    .Attr("by_columns: bool")
    .Attr("T: {float, double}");

NORMOPS_REGISTER_OP(PairwiseLogSumExpGrad)
    .Input("x: T")
    .Input("y: T")
    .Input("bias: T")
    .Input("x_ids: int64")
    .Input("y_ids: int64")
    .Input("counted: bool")
    .Input("drows: T")
    .Input("dcolumns: T")
    .Input("rows: T")
    .Input("columns: T")
    .Input("saved_products: T")
    .Output("dx: T")
    .Output("dy: T")
    .Output("dbias: T")
    .Attr("by_columns: bool")
    .Attr("T: {float, double}");

}  // namespace
}  // namespace normops
