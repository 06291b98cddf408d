// A *metric* says how a pair of points becomes a number. Each distance here is a function of a sum
// of squared differences, so a back end computes those sums and leaves the rest to these members:
//
//   kOnDirections                       whether the points are first scaled to unit length
//   FromSquare(square, min_square)      the distance, or kOutlier
//   SquareBeyond(distance, min_square)  a square from which on the distance is at least that; NaN
//                                       if there is none to be sure of
//   Slope(distance)                     the distance's gradient over the points' difference
#ifndef NORMOPS_CORE_METRICS_H_
#define NORMOPS_CORE_METRICS_H_

#include <algorithm>
#include <cmath>
#include <limits>

#include "cc/core/outlier.h"

namespace normops {

struct Euclidean {
  static constexpr bool kOnDirections = false;

  template <class F>
  NORMOPS_HOST_DEVICE static F FromSquare(F square, F min_square) {
    return RootOrOutlier(square, min_square);
  }
  template <class F>
  static F SquareBeyond(F distance, F min_square) {
    if (distance == 0) return 0;
    // Raised past the roundings of this product and of the root.
    const F square = distance * distance * (1 + 4 * std::numeric_limits<F>::epsilon());
    return std::isfinite(square) ? std::max(square, min_square)
                                 : std::numeric_limits<F>::quiet_NaN();
  }
  template <class F>
  static F Slope(F distance) {
    return distance > 0 ? 1 / distance : 0;
  }
};

struct SquaredEuclidean {
  static constexpr bool kOnDirections = false;

  template <class F>
  NORMOPS_HOST_DEVICE static F FromSquare(F square, F) {
    return square;
  }
  template <class F>
  static F SquareBeyond(F distance, F) {
    return distance;
  }
  template <class F>
  static F Slope(F) {
    return 2;
  }
};

// 1 - cosine is half the squared distance of the two directions, and that form does not cancel.
struct CosineDistance {
  static constexpr bool kOnDirections = true;
  // A zero vector has no direction. It is this far from everything but a NaN.
  static constexpr float kFromZeroVector = 1;

  template <class F>
  NORMOPS_HOST_DEVICE static F FromSquare(F square, F) {
    return square > 4 ? 2 : square / 2;
  }
  template <class F>
  static F SquareBeyond(F distance, F) {
    // FromSquare gives nothing above 2, however large the square.
    return distance > 2 ? std::numeric_limits<F>::quiet_NaN() : 2 * distance;
  }
  template <class F>
  static F Slope(F) {
    return 1;
  }
};

enum class MetricId : int32_t { kEuclidean, kSquaredEuclidean, kCosine };

// Calls `visit` with a value of the metric's type. The compiler refuses an id that is missing here.
template <class Visitor>
auto VisitMetric(MetricId id, Visitor visit) {
  switch (id) {
    case MetricId::kEuclidean:
      return visit(Euclidean{});
    case MetricId::kSquaredEuclidean:
      return visit(SquaredEuclidean{});
    case MetricId::kCosine:
      return visit(CosineDistance{});
  }
  __builtin_unreachable();
}

}  // namespace normops

#endif  // NORMOPS_CORE_METRICS_H_
