// Cosines and Euclidean distances from plain sums, and from the vectors when those are out of
// range.
#ifndef NORMOPS_CORE_PAIR_RULES_H_
#define NORMOPS_CORE_PAIR_RULES_H_

#include <cmath>
#include <limits>

#include "cc/core/normalize_rule.h"
#include "cc/core/rescaled_vector.h"

namespace normops {

// A vector as a function from channel to value, which the slow paths below walk on one thread.
template <class T>
struct Strided {
  NORMOPS_SHARED double operator()(int64_t channel) const {
    return Widened(first[channel * stride]);
  }

  const T* first;
  int64_t stride;
};

template <class F>
NORMOPS_SHARED bool OutOfRange(F square, F least_square) {
  return (square < least_square) | (square > std::numeric_limits<F>::max());
}

// |x - y|, for when the plain sum of squares is OutOfRange, and so not NaN.
template <class Vector>
NORMOPS_RARE double RescaledDistance(Vector x, Vector y, int64_t length) {
  double peak = 0;
  for (int64_t c = 0; c < length; ++c) peak = std::fmax(peak, std::fabs(x(c) - y(c)));
  if (peak == 0 || std::isinf(peak)) return peak;
  const double unit = std::ldexp(1.0, -NormalExponent(peak));
  CompensatedSum sum;
  for (int64_t c = 0; c < length; ++c) sum.Add(((x(c) - y(c)) * unit) * ((x(c) - y(c)) * unit));
  return std::sqrt(sum.value()) / unit;
}

template <class T>
NORMOPS_SHARED double RescaledRowDistance(OrientedRows<T> rows, int64_t row, int64_t length) {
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
NORMOPS_RARE Direction<F> RescaledDirection(Vector x, int64_t length, double epsilon) {
  double peak = std::sqrt(epsilon);
  for (int64_t c = 0; c < length; ++c) peak = std::fmax(peak, std::fabs(x(c)));
  const double least = std::numeric_limits<F>::min();
  const double unit =
      std::ldexp(1.0, -NormalExponent(std::fmin(std::fmax(peak, least), 1 / least)));
  CompensatedSum sum;
  for (int64_t c = 0; c < length; ++c) sum.Add((x(c) * unit) * (x(c) * unit));
  const double floor = epsilon * unit * unit, square = sum.value() < floor ? floor : sum.value();
  return {F(unit), F(square == 0 ? 0 : 1 / std::sqrt(square)), F(sum.value()), sum.value() < floor};
}

template <class F>
class CosineRule {
 public:
  // With u and v the two directions, dx = (v - u * projection) * dout * inverse * unit. It is 0
  // from `limit` on, which is NaN except for a zero vector.
  struct Side {
    F unit, inverse, projection, limit;
  };
  struct Factors {
    Side x, y;
    F cosine;
  };

  explicit CosineRule(const Cosine& args)
      : extents_(args.extents),
        epsilon_(args.epsilon),
        floor_(args.epsilon),
        least_square_(LeastTrustedSquare<F>(args.extents.axis)),
        overflow_(OverflowThreshold(args.dtype)) {}

  // Without branches, so that a loop over it vectorises. `x.unit` is 0 if the sums are of no use.
  NORMOPS_SHARED Factors FromSums(F xx, F yy, F xy) const {
    const F x_square = xx < floor_ ? floor_ : xx, y_square = yy < floor_ ? floor_ : yy;
    const F x_inverse = 1 / std::sqrt(x_square), y_inverse = 1 / std::sqrt(y_square);
    const F cosine = Clamp(xy * x_inverse * y_inverse);
    F unit = OutOfRange(x_square, least_square_) ? 0 : 1;
    unit = OutOfRange(y_square, least_square_) ? 0 : unit;
    return {MakeSide(unit, x_inverse, xx, xx < floor_ ? 0 : cosine),
            MakeSide(1, y_inverse, yy, yy < floor_ ? 0 : cosine), cosine};
  }

  template <class T>
  NORMOPS_RARE Factors FromVectors(const T* all_x, const T* all_y, int64_t vector) const {
    const int64_t offset = extents_.VectorOffset(vector);
    const Strided<T> x{all_x + offset, extents_.inner}, y{all_y + offset, extents_.inner};
    const Direction<F> u = RescaledDirection<F>(x, extents_.axis, epsilon_);
    const Direction<F> v = RescaledDirection<F>(y, extents_.axis, epsilon_);
    CompensatedSum xy;
    for (int64_t c = 0; c < extents_.axis; ++c) xy.Add((x(c) * u.unit) * (y(c) * v.unit));
    const F cosine = Clamp(xy.value() * u.inverse * v.inverse);
    return {MakeSide(u.unit, u.inverse, u.square, u.clamped ? 0 : cosine),
            MakeSide(v.unit, v.inverse, v.square, v.clamped ? 0 : cosine), cosine};
  }

 private:
  // Written so that a NaN gets through.
  NORMOPS_SHARED static F Clamp(F cosine) {
    const F below_one = cosine > 1 ? 1 : cosine;
    return below_one < -1 ? -1 : below_one;
  }

  NORMOPS_SHARED Side MakeSide(F unit, F inverse, F square, F projection) const {
    const F limit = square == 0 ? overflow_ : std::numeric_limits<F>::quiet_NaN();
    return {unit, inverse * unit >= limit ? 0 : inverse, projection, limit};
  }

  Extents extents_;
  double epsilon_;
  F floor_, least_square_, overflow_;
};

}  // namespace normops

#endif  // NORMOPS_CORE_PAIR_RULES_H_
