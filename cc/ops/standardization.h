// What the signatures of layer, RMS, group and batch normalisation share.
#ifndef NORMOPS_OPS_STANDARDIZATION_H_
#define NORMOPS_OPS_STANDARDIZATION_H_

#include "cc/core/moment_args.h"
#include "cc/ops/axis_range.h"
#include "cc/ops/signature.h"

namespace normops {

inline constexpr char kScaleType[] =
    "Tscale: {float, double}";  // float32 beside a 16-bit T, else T
inline constexpr char kActivationAttr[] = "activation: string = ''";

absl::StatusOr<Activation> ReadActivation(const char* function, const Attrs& attrs);

// Its first input is x. The weights have the shape of some adjacent axes of x.
class StandardizationSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  static constexpr bool kKeepsShape = true;

 protected:
  // `function` names the op in messages.
  absl::Status ReadCommonAttrs(const char* function, const Attrs& attrs, int64_t axis_count);

  // That of a weight, as far as it is known, if x has the axes.
  absl::StatusOr<Shape> WeightShape(const Shape& x) const;
  absl::Status CheckWeight(const char* argument, const Shape& weight, const Shape& x) const;
  AxisRange WeightAxes(int rank) const { return *axes_.In(rank); }

  Standardization BindInputs(const Shape& x, const void* values, const void* scale) const;
  // For the inputs (x, scale, offset) and the output y.
  StandardizeArgs BindForward(const Shape& x, const Buffers& buffers) const;
  // For the inputs (x, scale, dy) and the outputs (dx, dscale, doffset).
  StandardizeGradArgs BindGradient(const Shape& x, const Buffers& buffers) const;

  const char* function_;
  AdjacentAxes axes_;

 private:
  DType dtype_;
  double epsilon_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_STANDARDIZATION_H_
