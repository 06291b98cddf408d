// Normalisation of one vector over the whole floating-point range: the slow path for outliers.
#ifndef NORMOPS_CORE_RESCALED_VECTOR_H_
#define NORMOPS_CORE_RESCALED_VECTOR_H_

#include <cmath>

#include "cc/core/vector_args.h"

namespace normops {

// Kahan's sum: its error does not grow with the number of terms.
class CompensatedSum {
 public:
  NORMOPS_HOST_DEVICE void Add(double term) {
    const double corrected = term - excess_;
    const double next = sum_ + corrected;
    excess_ = (next - sum_) - corrected;
    sum_ = next;
  }
  NORMOPS_HOST_DEVICE double value() const { return sum_; }

 private:
  double sum_ = 0, excess_ = 0;
};

// The exponent of `peak`, limited so that 2^exponent and 2^-exponent are both normal.
NORMOPS_HOST_DEVICE int NormalExponent(double peak) {
  return std::ilogb(std::fmin(std::fmax(peak, 0x1p-1022), 0x1p1022));
}

// Works in double on x, dy and scale, each divided by a power of two near its largest element.
class RescaledVector {
 public:
  RescaledVector() = default;

  // `team` stands for the threads that share the vector, which may be just one:
  //   team.ForEach(visit)  calls visit(x, dy, scale) for the caller's share of the elements
  //   team.Max(value), team.Sum(value)  combine one value from each thread, for all of them
  template <class Team>
  NORMOPS_HOST_DEVICE RescaledVector(const Team& team, Epsilon epsilon, double overflow,
                                     double dnorm) {
    double x_peak = 0, dy_peak = 0, scale_peak = 0;
    team.ForEach([&](double x, double dy, double scale) {
      x_peak = std::fmax(x_peak, std::fabs(x));
      dy_peak = std::fmax(dy_peak, std::fabs(dy));
      scale_peak = std::fmax(scale_peak, std::fabs(scale));
    });
    x_peak = team.Max(x_peak);
    const int x_exponent = NormalExponent(std::fmax(x_peak, epsilon.MinNorm()));
    const int dy_exponent = NormalExponent(team.Max(dy_peak));
    const int scale_exponent = NormalExponent(team.Max(scale_peak));
    x_unit_ = std::ldexp(1.0, -x_exponent);
    dy_unit_ = std::ldexp(1.0, -dy_exponent);
    scale_unit_ = std::ldexp(1.0, -scale_exponent);
    // The power that undoes all three may not fit a double, but its thirds do.
    const int dx_exponent = dy_exponent + scale_exponent - x_exponent;
    dx_third_ = std::ldexp(1.0, dx_exponent / 3);
    dx_rest_ = std::ldexp(1.0, dx_exponent - dx_exponent / 3 * 2);

    CompensatedSum xx, gx;
    team.ForEach([&](double x, double dy, double scale) {
      xx.Add((x * x_unit_) * (x * x_unit_));
      gx.Add(ScaledGradient(dy, scale) * (x * x_unit_));
    });
    const double sum_xx = team.Sum(xx.value());
    const double sum_gx = team.Sum(gx.value());

    const double scaled_epsilon = epsilon.value * x_unit_;
    const double min_square = scaled_epsilon * (epsilon.squared() ? x_unit_ : scaled_epsilon);
    const bool added = epsilon.mode == EpsilonMode::kAddSquared;
    const bool clamped = !added && sum_xx < min_square;
    const double norm = std::sqrt(added ? sum_xx + min_square : clamped ? min_square : sum_xx);
    norm_ = norm / x_unit_;
    const bool zero = x_peak == 0 && sum_xx == 0;  // fmax passes over a NaN; the sum does not
    inverse_ = zero && !(1 / norm_ < overflow) ? 0 : 1 / norm;
    projection_ = clamped ? 0 : sum_gx * inverse_ * inverse_;
    dnorm_ = clamped ? 0 : dnorm;
    zero_from_ = zero ? overflow : NAN;
  }

  NORMOPS_HOST_DEVICE double norm() const { return norm_; }

  // x / d
  NORMOPS_HOST_DEVICE double Unit(double x) const { return x * x_unit_ * inverse_; }

  NORMOPS_HOST_DEVICE double Gradient(double x, double dy, double scale) const {
    const double g = ScaledGradient(dy, scale);
    const double scaled = (g - x * x_unit_ * projection_) * inverse_;
    const double dx = scaled * dx_third_ * dx_third_ * dx_rest_ + dnorm_ * Unit(x);
    return std::fabs(dx) >= zero_from_ && std::isfinite(g) ? 0 : dx;
  }

 private:
  NORMOPS_HOST_DEVICE double ScaledGradient(double dy, double scale) const {
    return (dy * dy_unit_) * (scale * scale_unit_);
  }

  double x_unit_, dy_unit_, scale_unit_, dx_third_, dx_rest_;
  double norm_, inverse_, projection_, dnorm_;
  double zero_from_;  // a zero vector's gradient is 0 from this size on; NaN for other vectors
};

}  // namespace normops

#endif  // NORMOPS_CORE_RESCALED_VECTOR_H_
