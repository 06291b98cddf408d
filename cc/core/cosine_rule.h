// Cosines from plain sums, and from the vectors themselves for outliers.
#ifndef NORMOPS_CORE_COSINE_RULE_H_
#define NORMOPS_CORE_COSINE_RULE_H_

#include <cmath>
#include <limits>

#include "cc/core/rescaled_distance.h"

namespace normops {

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
        min_square_(MinTrustedSquare<F>(args.extents.axis)),
        overflow_(OverflowThreshold(args.dtype)) {}

  // Without branches, so that a loop over it vectorises. It marks an outlier in `x.unit`.
  NORMOPS_HOST_DEVICE Factors FromSums(F xx, F yy, F xy) const {
    const F x_square = xx < floor_ ? floor_ : xx, y_square = yy < floor_ ? floor_ : yy;
    const F x_inverse = 1 / std::sqrt(x_square), y_inverse = 1 / std::sqrt(y_square);
    const F cosine = Clamp(xy * x_inverse * y_inverse);
    F unit = OutOfRange(x_square, min_square_) ? kOutlier : 1;
    unit = OutOfRange(y_square, min_square_) ? kOutlier : unit;
    return {MakeSide(unit, x_inverse, xx, xx < floor_ ? 0 : cosine),
            MakeSide(1, y_inverse, yy, yy < floor_ ? 0 : cosine), cosine};
  }

  template <class T>
  NORMOPS_SLOW_PATH Factors FromVectors(const T* all_x, const T* all_y, int64_t vector) const {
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
  NORMOPS_HOST_DEVICE static F Clamp(F cosine) {
    const F below_one = cosine > 1 ? 1 : cosine;
    return below_one < -1 ? -1 : below_one;
  }

  NORMOPS_HOST_DEVICE Side MakeSide(F unit, F inverse, F square, F projection) const {
    const F limit = square == 0 ? overflow_ : std::numeric_limits<F>::quiet_NaN();
    return {unit, inverse * unit >= limit ? 0 : inverse, projection, limit};
  }

  Extents extents_;
  double epsilon_;
  F floor_, min_square_, overflow_;
};

}  // namespace normops

#endif  // NORMOPS_CORE_COSINE_RULE_H_
