// Note [Outliers]
//
// The fast paths take plain sums of squares in the compute type. For the rare vector whose sum
// overflows, or is so small that underflow has cost it digits, a slow path rescales the vector
// first. Such a vector, or pair of them, is an *outlier*.
//
// A fast path marks one by giving kOutlier in place of a value that is otherwise never negative: an
// inverse norm or a distance. That needs no branch and no second array, so its loop vectorises.
#ifndef NORMOPS_CORE_OUTLIER_H_
#define NORMOPS_CORE_OUTLIER_H_

#include <cmath>
#include <limits>

#include "cc/core/types.h"

namespace normops {

inline constexpr float kOutlier = -1;

template <class F>
NORMOPS_HOST_DEVICE bool IsOutlier(F marked) {
  return marked < 0;
}

// Each term of a sum of squares may lose the smallest normal number to underflow. From here up, all
// those losses together are an eighth of a rounding error.
template <class F>
F MinTrustedSquare(int64_t terms) {
  return (terms + 1.0) * 8 * std::numeric_limits<F>::min() / std::numeric_limits<F>::epsilon();
}

// False for NaN, which no rescaling would repair.
template <class F>
NORMOPS_HOST_DEVICE bool OutOfRange(F square, F min_square) {
  return (square < min_square) | (square > std::numeric_limits<F>::max());
}

template <class F>
NORMOPS_HOST_DEVICE F RootOrOutlier(F square, F min_square) {
  const F root = std::sqrt(square);
  return OutOfRange(square, min_square) ? F{kOutlier} : root;
}

}  // namespace normops

#endif  // NORMOPS_CORE_OUTLIER_H_
