// out[i] = sum((x[i] - y[i])^2), and its gradient dx = 2 * dout * (x - y) + ddifference = -dy.
#include "cc/core/rescaled_distance.h"
#include "cc/cuda/vectors/fill.cuh"
#include "cc/cuda/vectors/traverse.cuh"

namespace normops::cuda {
namespace {

// The other side is input 1, or the operand if it is broadcast. Whichever it is not reads as zero.
template <class T, int kInputs, int kOutputs>
struct RowDistanceOp : OpBase<T, kInputs, kOutputs, T> {
  using F = Compute<T>;
  static constexpr bool kStrided = false;

  explicit RowDistanceOp(const RowDistance& args)
      : rows(args), out_has_compute_type(args.out_dtype != args.dtype) {
    this->extents = args.extents();
    this->inputs[0] = rows.full;
    (rows.broadcasts ? this->operand : this->inputs[1]) = rows.other;
  }

  // full - other
  NORMOPS_HOST_DEVICE static F Difference(Values<F, kInputs> inputs, F broadcast) {
    return inputs[0] - inputs[1] - broadcast;
  }

  OrientedRows<T> rows;
  bool out_has_compute_type;
};

template <class T>
struct DistanceOp : RowDistanceOp<T, 2, 1> {
  using F = Compute<T>;
  struct Factors {};
  static constexpr int kSums = 1;

  explicit DistanceOp(const DistanceArgs& args)
      : RowDistanceOp<T, 2, 1>(args),
        out(args.out),
        root(args.root),
        min_square(MinTrustedSquare<F>(args.length)) {
    this->outputs[0] = static_cast<T*>(args.difference);
  }

  NORMOPS_HOST_DEVICE void Accumulate(Values<F, 2> inputs, F broadcast, F* sums) const {
    const F difference = this->Difference(inputs, broadcast);
    sums[0] += difference * difference;
  }

  NORMOPS_HOST_DEVICE Factors Prepare(int64_t row, const F* sums, bool leads) const {
    if (!leads) return {};
    F value = root ? RootOrOutlier(sums[0], min_square) : sums[0];
    if (IsOutlier(value)) value = RescaledRowDistance(this->rows, row, this->extents.axis);
    if (this->out_has_compute_type) {
      static_cast<F*>(out)[row] = value;
    } else {
      static_cast<T*>(out)[row] = T(value);
    }
    return {};
  }

  NORMOPS_HOST_DEVICE F Evaluate(Values<F, 2> inputs, F broadcast, Factors,
                                 Values<F, 1>& difference) const {
    difference[0] = this->rows.sign() * this->Difference(inputs, broadcast);
    return 0;
  }

  void* out;
  bool root;
  F min_square;
};

template <class T, bool kBroadcastGradient>
struct DistanceGradOp : RowDistanceOp<T, 3, 2> {
  using F = Compute<T>;
  using Factors = F;  // dout
  static constexpr int kSums = 0;
  static constexpr bool kSumsChannels = kBroadcastGradient;

  explicit DistanceGradOp(const DistanceGradArgs& args)
      : RowDistanceOp<T, 3, 2>(args), dout(args.dout) {
    this->inputs[2] = static_cast<const T*>(args.ddifference);
    this->outputs[0] = static_cast<T*>(args.dfull());
    (this->operand ? this->operand_gradient : this->outputs[1]) = static_cast<T*>(args.dother());
  }

  NORMOPS_HOST_DEVICE F Prepare(int64_t row, const F*, bool) const {
    return this->out_has_compute_type ? static_cast<const F*>(dout)[row]
                                      : F(static_cast<const T*>(dout)[row]);
  }

  NORMOPS_HOST_DEVICE F Evaluate(Values<F, 3> inputs, F broadcast, F row_dout,
                                 Values<F, 2>& gradients) const {
    gradients[0] =
        2 * (this->Difference(inputs, broadcast) * row_dout) + this->rows.sign() * inputs[2];
    return gradients[1] = -gradients[0];
  }

  const void* dout;
};

}  // namespace

template <>
Error Run(const DistanceArgs& args, const Device& device) {
  if (args.extents().size() == 0) return Run(IfEmpty(args), device);
  return VisitType(args.dtype, [&](auto stored) {
    return Traverse(DistanceOp<decltype(stored)>(args), device);
  });
}

template <>
Error Run(const DistanceGradArgs& args, const Device& device) {
  if (args.extents().size() == 0) return Run(IfEmpty(args), device);
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    return args.broadcast_gradient() ? Traverse(DistanceGradOp<T, true>(args), device)
                                     : Traverse(DistanceGradOp<T, false>(args), device);
  });
}

}  // namespace normops::cuda
