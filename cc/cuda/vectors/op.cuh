// What the traversals ask of an op.
#ifndef NORMOPS_CUDA_VECTORS_OP_CUH_
#define NORMOPS_CUDA_VECTORS_OP_CUH_

#include "cc/cuda/vectors/plan.h"

namespace normops::cuda {

// An op is a small policy on single elements. It derives from this, and adds
//
//   Accumulate(inputs, operand, sums)              adds an element to its vector's kSums sums;
//   Prepare(vector, sums, leads) -> Factors        in each lane, of which one `leads`;
//   Evaluate(inputs, operand, factors, outputs)    returns the term to sum over vectors.
//
// Outputs are no more than inputs, and at most two. Full-size inputs and outputs may be null: those
// read as zero, and are not written.
template <class Stored, int kInputCount, int kOutputCount, class OperandType>
struct OpBase {
  using T = Stored;
  using F = Compute<T>;
  using Operand = OperandType;
  static constexpr int kInputs = kInputCount, kOutputs = kOutputCount;
  static constexpr bool kStrided = true;  // whether `inner` can exceed 1
  static constexpr bool kSumsChannels = false, kHasOutliers = false;

  NORMOPS_HOST_DEVICE F InputAt(int input, int64_t i) const {
    return input < kInputs ? F(inputs[input % kInputs][i]) : 0;
  }
  NORMOPS_HOST_DEVICE F OperandAt(int64_t channel) const {
    return operand ? F(operand[shared_operand ? 0 : channel]) : absent_operand;
  }
  NORMOPS_HOST_DEVICE bool operand_varies() const { return operand != nullptr && !shared_operand; }
  // The value that every channel has, unless it varies.
  NORMOPS_HOST_DEVICE F CommonOperand() const {
    return shared_operand ? OperandAt(0) : absent_operand;
  }
  NORMOPS_HOST_DEVICE bool writes() const { return outputs[0] || outputs[kOutputs - 1]; }

  Extents extents;
  const T* inputs[kInputs] = {};
  T* outputs[kOutputs] = {};
  const Operand* operand = nullptr;  // a value for each channel, or one if `shared_operand`
  bool shared_operand = false;
  F absent_operand = 0;
  Operand* operand_gradient = nullptr;  // takes the sums over vectors, in the operand's shape
};

template <class Op>
inline constexpr OpShape kShapeOf{sizeof(typename Op::T), Op::kInputs, Op::kOutputs, Op::kSums,
                                  Op::kSumsChannels};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_OP_CUH_
