// Note [Pivots]
//
// One pass gives a variance as mean(d^2) - mean(d)^2, where d = x - pivot for any pivot. The
// subtraction cancels more digits the further the pivot lies from the mean, in standard deviations.
// So the pivot is the median of three of the values themselves. That is nearly always close to the
// mean, however large the mean is, and it makes every d of a constant vector exactly 0.
//
// The sums show whether the pivot was close enough. If it was not, or if they have overflowed or
// underflowed, the values are an outlier, and a scalar loop measures them again in a wider type.
// Only the measuring differs: an outlier is written by the same loop as the others.
//
// Layer normalisation sums dy * d in the same pass, before it knows the deviation. Small factors
// would make that underflow, and no sum would show it. So d is first multiplied by a *gain*, a
// power of two that brings the smallest deviation there can be up to 1. The products may overflow
// instead, but that does show, and they are then summed again in the wider type.
#ifndef NORMOPS_CPU_VECTORS_MOMENTS_MOMENT_RULE_H_
#define NORMOPS_CPU_VECTORS_MOMENTS_MOMENT_RULE_H_

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "cc/core/moment_args.h"
#include "cc/core/outlier.h"
#include "cc/cpu/base/scalar.h"

namespace normops::cpu {

// Where the values that share a mean lie, from the first of them on.
struct Runs {
  int64_t size() const { return count * length; }
  int64_t Offset(int64_t i) const { return i / length * stride + i % length; }

  // Calls visit(offset) for each value.
  template <class Visitor>
  void ForEach(Visitor visit) const {
    for (int64_t run = 0; run < count; ++run) {
      for (int64_t i = 0; i < length; ++i) visit(run * stride + i);
    }
  }

  int64_t count, stride, length;
};

// The mean is pivot + shift, which has twice the digits of F.
template <class F>
struct Moments {
  // u = (x - pivot) * inverse + bias
  F bias() const { return -shift * inverse; }
  Wide<F> Standardized(F x) const { return (Wide<F>{x} - pivot - shift) * inverse; }

  F pivot, shift, variance;
  F inverse;  // 1 / sqrt(variance + epsilon), or kOutlier
};

// Measures sets of values of storage type T that all lie alike.
template <class T>
class MomentRule {
  using F = Compute<T>;

 public:
  MomentRule(Runs runs, double epsilon)
      : runs_(runs), epsilon_(epsilon), weight_(1.0 / runs.size()) {
    const double min_square = std::clamp<double>(epsilon, MinTrustedSquare<F>(1), 1);
    gain_ = std::ldexp(1.0, -std::ilogb(std::sqrt(min_square)));
    inverse_gain_ = 1 / gain_;
    // Not at halves and quarters, which in an image would all be on its border.
    const std::array shares{0.29, 0.54, 0.83};
    for (int i = 0; i < 3; ++i) probes_[i] = runs.Offset(shares[i] * runs.size());
  }

  // What turns a sum into a mean.
  F weight() const { return weight_; }
  F gain() const { return gain_; }

  // The sum of dy * u, from those of dy and of dy * d * gain.
  NORMOPS_HOST_DEVICE F SumDyU(F sum_dy, F sum_dy_d, F inverse, F bias) const {
    return sum_dy_d * (inverse * inverse_gain_) + sum_dy * bias;
  }
  // Whether only the second has overflowed. No wider type would mend a dy that is not finite.
  static NORMOPS_HOST_DEVICE bool ProductsOverflowed(F sum_dy, F sum_dy_d) {
    return (std::abs(sum_dy) <= Limits::max()) & !(std::abs(sum_dy_d) <= Limits::max());
  }

  NORMOPS_HOST_DEVICE F Pivot(const T* x) const {
    const F a = Widened(x[probes_[0]]), b = Widened(x[probes_[1]]), c = Widened(x[probes_[2]]);
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  // It has no branches, so that a loop over it vectorises.
  NORMOPS_HOST_DEVICE Moments<F> FromSums(F pivot, F sum_d, F sum_dd) const {
    const F shift = sum_d * weight_;
    const F variance = sum_dd * weight_ - shift * shift;
    const F square = variance + static_cast<F>(epsilon_);
    const F inverse = 1 / std::sqrt(square);
    const bool close = shift * shift <= kMaxSquaredDeviations * square;
    const bool in_range = (square >= MinTrustedSquare<F>(1)) & (square <= Limits::max());
    return {pivot, shift, std::max(variance, F{0}), close & in_range ? inverse : F{kOutlier}};
  }

  // For an outlier.
  NORMOPS_SLOW_PATH Moments<F> FromValues(const T* x) const {
    const auto mean_about = [&](Wide<F> pivot, auto term) {
      Wide<F> sum = 0;
      runs_.ForEach([&](int64_t i) { sum += term(Widened(x[i]) - pivot); });
      return sum / runs_.size();
    };
    const auto itself = [](Wide<F> d) { return d; };
    const F pivot = Pivot(x) + mean_about(Pivot(x), itself);
    const Wide<F> shift = mean_about(pivot, itself);
    const Wide<F> variance =
        mean_about(pivot, [&](Wide<F> d) { return (d - shift) * (d - shift); });
    const Wide<F> deviation = std::sqrt(variance + epsilon_);

    // Beyond this, x - pivot might overflow, or a scale times the inverse underflow.
    const bool too_wide = std::sqrt(variance) > Limits::max() * Limits::epsilon();
    F inverse = too_wide ? Limits::quiet_NaN() : 1 / deviation;
    if (deviation < Limits::min()) inverse = 0;  // constant values without an epsilon
    return {pivot, static_cast<F>(shift), static_cast<F>(variance), inverse};
  }

 private:
  using Limits = std::numeric_limits<F>;
  // A pivot this far from the mean costs the variance about one digit.
  static constexpr F kMaxSquaredDeviations = 8;

  Runs runs_;
  double epsilon_;
  F weight_, gain_, inverse_gain_;
  int64_t probes_[3];
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_MOMENT_RULE_H_
