// From a vector's plain sums to the factors that its elements are written with.
#ifndef NORMOPS_CORE_NORMALIZE_RULE_H_
#define NORMOPS_CORE_NORMALIZE_RULE_H_

#include <cmath>
#include <limits>

#include "cc/core/outlier.h"
#include "cc/core/vector_args.h"

namespace normops {

// For an outlier, `inverse` is marked (see Note [Outliers]), and RescaledVector takes over.
//
// The formulas have no branches, so that a loop over them vectorises.
template <class F>
class NormalizeRule {
 public:
  // y = x * inverse
  struct Forward {
    F inverse, norm;
  };
  // dx = (g - x * projection) * inverse, where g = dy * scale
  struct Backward {
    F inverse, projection;
  };

  explicit NormalizeRule(const Normalization& args) {
    const auto [epsilon, mode] = args.epsilon;
    floor_ = mode == EpsilonMode::kMaxSquared ? epsilon
             : mode == EpsilonMode::kMaxNorm  ? epsilon * epsilon
                                              : 0;
    offset_ = mode == EpsilonMode::kAddSquared ? epsilon : 0;
    min_square_ = MinTrustedSquare<F>(args.extents.axis);
    // sum|g| overstates the length of g by up to the root of the number of terms.
    min_gradient_ = min_square_ * std::sqrt(args.extents.axis + 1.0);
    overflow_ = OverflowThreshold(args.dtype);
  }

  NORMOPS_HOST_DEVICE Forward ForForward(F sum_xx) const {
    const F square = Square(sum_xx);
    const F norm = std::sqrt(square);
    const F inverse = 1 / norm;
    return {IfInRange(square, inverse), norm};
  }

  NORMOPS_HOST_DEVICE Backward ForBackward(F sum_xx, F sum_gx, F sum_abs_g, F dnorm) const {
    const F square = Square(sum_xx);
    const F norm = std::sqrt(square);
    const F inverse = 1 / norm;
    const F unclamped_projection = sum_gx * inverse * inverse - dnorm;
    const F projection = sum_xx < floor_ ? 0 : unclamped_projection;

    // A zero vector has gradient 0 where 1 / d does not fit, and in each element that overflows.
    const F zero_limit = sum_xx == 0 ? overflow_ : kInfinity;
    F result = inverse < zero_limit ? inverse : 0;
    result = sum_abs_g * result < zero_limit / 2 ? result : kOutlier;

    // No product on the way to dx may overflow, or lose a part that matters to underflow.
    const F size = sum_abs_g + std::fabs(dnorm) * norm;
    const F min_product = size * (norm < inverse ? norm : inverse);
    const F needed = sum_abs_g + std::fabs(dnorm) == 0 ? 0 : min_gradient_;
    result = min_product >= needed ? result : kOutlier;
    result = size <= kMax / 4 ? result : kOutlier;
    result = std::fabs(projection) <= kMax ? result : kOutlier;
    return {IfInRange(square, result), projection};
  }

 private:
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();
  static constexpr F kMax = std::numeric_limits<F>::max();

  // d^2. Written so that a NaN gets through.
  NORMOPS_HOST_DEVICE F Square(F sum_xx) const {
    return (sum_xx < floor_ ? floor_ : sum_xx) + offset_;
  }
  NORMOPS_HOST_DEVICE F IfInRange(F square, F inverse) const {
    return (square >= min_square_) & (square <= kMax) ? inverse : kOutlier;
  }

  F floor_, offset_, min_square_, min_gradient_, overflow_;
};

}  // namespace normops

#endif  // NORMOPS_CORE_NORMALIZE_RULE_H_
