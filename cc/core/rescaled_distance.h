// The distance and the direction of outliers, over the whole floating-point range.
#ifndef NORMOPS_CORE_RESCALED_DISTANCE_H_
#define NORMOPS_CORE_RESCALED_DISTANCE_H_

#include <cmath>
#include <limits>

#include "cc/core/outlier.h"
#include "cc/core/rescaled_vector.h"

namespace normops {

// A vector as a function from channel to value, which the slow paths below walk on one thread.
template <class T>
struct Strided {
  NORMOPS_HOST_DEVICE double operator()(int64_t channel) const {
    return Widened(first[channel * stride]);
  }

  const T* first;
  int64_t stride;
};

// |x - y|, for when the plain sum of squares is OutOfRange, and so not NaN.
template <class Vector>
NORMOPS_SLOW_PATH double RescaledDistance(Vector x, Vector y, int64_t length) {
  double peak = 0;
  for (int64_t c = 0; c < length; ++c) peak = std::fmax(peak, std::fabs(x(c) - y(c)));
  if (peak == 0 || std::isinf(peak)) return peak;
  const double unit = std::ldexp(1.0, -NormalExponent(peak));
  CompensatedSum sum;
  for (int64_t c = 0; c < length; ++c) sum.Add(((x(c) - y(c)) * unit) * ((x(c) - y(c)) * unit));
  return std::sqrt(sum.value()) / unit;
}

template <class T>
NORMOPS_HOST_DEVICE double RescaledRowDistance(OrientedRows<T> rows, int64_t row, int64_t length) {
  return RescaledDistance(Strided<T>{rows.full + row * length, 1},
                          Strided<T>{rows.other + (rows.broadcasts ? 0 : row * length), 1}, length);
}

// x / sqrt(max(sum(x^2), epsilon)) = x * unit * inverse, where `unit` is a power of two.
template <class F>
struct Direction {
  F unit, inverse;
  F square;  // of x * unit; 0 only for a zero vector, or one that epsilon dwarfs
  bool clamped;
};

template <class F, class Vector>
NORMOPS_SLOW_PATH Direction<F> RescaledDirection(Vector x, int64_t length, double epsilon) {
  double peak = std::sqrt(epsilon);
  for (int64_t c = 0; c < length; ++c) peak = std::fmax(peak, std::fabs(x(c)));
  const double min_normal = std::numeric_limits<F>::min();
  const double unit =
      std::ldexp(1.0, -NormalExponent(std::fmin(std::fmax(peak, min_normal), 1 / min_normal)));
  CompensatedSum sum;
  for (int64_t c = 0; c < length; ++c) sum.Add((x(c) * unit) * (x(c) * unit));
  const double floor = epsilon * unit * unit, square = sum.value() < floor ? floor : sum.value();
  return {F(unit), F(square == 0 ? 0 : 1 / std::sqrt(square)), F(sum.value()), sum.value() < floor};
}

}  // namespace normops

#endif  // NORMOPS_CORE_RESCALED_DISTANCE_H_
