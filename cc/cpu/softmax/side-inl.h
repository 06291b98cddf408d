// The queries or the keys of a softmax. They stay in their own type and at their own length: to
// normalise a point is to multiply its products by a factor.
#if defined(NORMOPS_CPU_SOFTMAX_SIDE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_SIDE_INL_H_
#undef NORMOPS_CPU_SOFTMAX_SIDE_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_SIDE_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cc/cpu/softmax/grid.h"
#include "cc/cpu/softmax/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
class Side {
  static constexpr Tag<F> d{};

 public:
  Side(const SoftmaxPairs& pairs, const void* points, int64_t count, bool normalize,
       const Grid& grid)
      : dtype_(pairs.dtype),
        points_(points),
        length_(pairs.length),
        normalize_(normalize),
        factors_(RoundUp(count, kMaxLanes), 1),
        units_(count, 1) {
    if (normalize) grid.ForEachPiece(count, [&](Range piece) HWY_ATTR { FindFactors(piece); });
  }

  // Each turns a row of Rows() into the point that counts. They are padded to whole SIMD vectors.
  const F* factors() const { return factors_.data(); }

  // In the compute type, and with outliers rescaled. `copy` holds them if the input cannot.
  HWY_NOINLINE Matrix<F> Rows(Range rows, Scratch<F>& copy) const {
    const auto is_one = [](F unit) { return unit == 1; };
    const bool rescales =
        !std::all_of(units_.data() + rows.begin, units_.data() + rows.end, is_one);
    if (SizeOf(dtype_) == sizeof(F) && !rescales) {
      return {static_cast<const F*>(points_) + rows.begin * length_, rows.size(), length_, length_};
    }
    copy.resize(rows.size() * length_);
    VisitType(dtype_, [&](auto stored) HWY_ATTR {
      using T = decltype(stored);
      if constexpr (std::is_same_v<Compute<T>, F>) {
        Convert(static_cast<const T*>(points_) + rows.begin * length_, copy.size(), copy.data());
      }
    });
    for (size_t i = 0; rescales && i < copy.size(); ++i) {
      copy[i] *= units_[rows.begin + i / length_];
    }
    return {copy.data(), rows.size(), length_, length_};
  }

  // `gradient` is that of row i with its factor and `scale` taken as constants, divided by `scale`.
  // It becomes that of the point as it was given. The result is the row's part of scale's gradient.
  HWY_INLINE F FinishGradient(int64_t i, const F* row, F scale, F* gradient) const {
    const F along = RowSum<Product>(gradient, row, length_);
    const Vec<F> projection = hn::Set(d, along * factors_[i] * factors_[i]);
    // A single coordinate cannot turn, so all that the projection leaves of it is rounding error.
    const Vec<F> scales = hn::Set(d, normalize_ && length_ == 1 ? 0 : scale),
                 unit = hn::Set(d, units_[i]);
    ForEachVec<F>(0, length_, [=, normalize = normalize_](auto at, int64_t) HWY_ATTR {
      const Vec<F> given = at.Load(gradient);
      const Vec<F> across = normalize ? hn::NegMulAdd(at.Load(row), projection, given) : given;
      at.Store(hn::Mul(hn::Mul(across, scales), unit), gradient);
    });
    return along;
  }

 private:
  HWY_NOINLINE void FindFactors(Range piece) {
    Scratch<F> copy;
    const Matrix<F> rows = Rows(piece, copy);
    for (int64_t i = piece.begin; i < piece.end; ++i) {
      const F* const row = rows.data + (i - piece.begin) * length_;
      const F square = RowSum<Product>(row, row, length_);
      // Within these limits, a small weight times the factors of both sides does not underflow.
      factors_[i] = 0x1p-40 < square && square < 0x1p40 ? 1 / std::sqrt(square) : Rescale(i, row);
    }
  }

  // Gives the point a unit, and returns its factor: 0 for a zero point, and NaN for NaN or inf.
  HWY_NOINLINE F Rescale(int64_t i, const F* row) {
    F peak = 0;
    for (int64_t c = 0; c < length_; ++c) {
      if (!std::isfinite(row[c])) return NAN;
      peak = std::max(peak, std::fabs(row[c]));
    }
    if (peak < std::numeric_limits<F>::min()) return 0;
    constexpr int kMaxExponent = std::numeric_limits<F>::max_exponent - 2;
    units_[i] = std::ldexp(F{1}, -std::min(std::ilogb(peak), kMaxExponent));
    double square = 0;
    for (int64_t c = 0; c < length_; ++c) {
      square += double{row[c] * units_[i]} * (row[c] * units_[i]);
    }
    return 1 / std::sqrt(square);
  }

  const DType dtype_;
  const void* const points_;
  const int64_t length_;
  const bool normalize_;
  std::vector<F> factors_;
  // A power of two, by which a point is multiplied exactly. It is 1 except for an outlier.
  std::vector<F> units_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_SIDE_INL_H_
