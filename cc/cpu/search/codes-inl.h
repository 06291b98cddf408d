// Makes a vector's codes. Past one subtraction and one product all is in integers, so that every
// SIMD target gives the same bytes.
#if defined(NORMOPS_CPU_SEARCH_CODES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SEARCH_CODES_INL_H_
#undef NORMOPS_CPU_SEARCH_CODES_INL_H_
#else
#define NORMOPS_CPU_SEARCH_CODES_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/search/screen.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr float TailSize(CodeForm form, double norm, double residual) {
  if (form == CodeForm::kProduct) return norm;
  return (norm * norm * (1 - kSquareSlack) - residual * residual * (1 + kSquareSlack)) / 2;
}

struct Coded {
  CodeTail tail;
  float norm;
};

// A zero vector is at a cosine distance of 1 from every vector. So it stands as a unit vector that
// is orthogonal to all others, whose codes are 0.
constexpr Coded kNoDirection{{1, 0, TailSize(CodeForm::kDirection, 1, 0), 0}, 1};

class Encoder {
  static constexpr Tag<float> d{};
  static constexpr hn::RebindToSigned<Tag<float>> d32{};
  static constexpr hn::Repartition<int16_t, Tag<float>> d16{};
  static constexpr int64_t L = kLanes<float>;
  // Between these, nothing in the screen's test overflows or underflows.
  static constexpr float kMinPeak = 0x1p-30, kMaxPeak = 0x1p30;

 public:
  explicit Encoder(const CodeSpace& space) : space_(space) {}

  const CodeSpace& space() const { return space_; }

  // The largest size of a coordinate. As integers, the bits of a NaN are above all others.
  HWY_INLINE float Peak(const float* x) const {
    auto peak = hn::Zero(d32);
    ForEachVec<float>(0, space_.length, [&](auto at, int64_t) HWY_ATTR {
      peak = hn::Max(peak, hn::BitCast(d32, hn::Abs(Centred(x, at))));
    });
    return hwy::BitCastScalar<float>(hn::ReduceMax(d32, peak));
  }

  // Writes the bytes that come before the tail. `peak`, which is Peak(x) or more, gets the code
  // 127.
  HWY_INLINE Coded Encode(const float* x, float peak, uint8_t* codes) const {
    const int64_t length = space_.length, padded = RoundUp(length, kCodeChunk);
    if (!(peak <= kMaxPeak)) {
      std::memset(codes, 128, padded);
      return {{1, NAN, 0, 0}, 0};
    }
    if (peak == 0 && space_.form == CodeForm::kDirection) {
      std::memset(codes, 128, padded);
      return kNoDirection;
    }
    // First to 16 bits: the upper byte is then the code, and the lower one what that leaves out.
    const float to_fine = 127 * 256 / std::max(peak, kMinPeak);
    auto code_squares = hn::Zero(d32), rest_squares = code_squares;
    const auto bytes_of = [&](auto first, auto second) HWY_ATTR __attribute__((always_inline)) {
      const auto fine =
          hn::OrderedDemote2To(d16, hn::NearestInt(hn::Mul(Centred(x, first), hn::Set(d, to_fine))),
                               hn::NearestInt(hn::Mul(Centred(x, second), hn::Set(d, to_fine))));
      const auto code = hn::ShiftRight<8>(hn::Add(fine, hn::Set(d16, 128)));
      const auto rest = hn::Sub(fine, hn::ShiftLeft<8>(code));
      code_squares = hn::Add(code_squares, hn::WidenMulPairwiseAdd(d32, code, code));
      rest_squares = hn::Add(rest_squares, hn::WidenMulPairwiseAdd(d32, rest, rest));
      return hn::TruncateTo(
          d8, hn::BitCast(hn::RebindToUnsigned<decltype(d16)>(), hn::Add(code, hn::Set(d16, 128))));
    };
    int64_t c = 0;
    for (; c + 2 * L <= length; c += 2 * L) {
      hn::StoreU(bytes_of(Whole{c}, Whole{c + L}), d8, codes + c);
    }
    for (; c < padded; c += 2 * L) {
      const auto from = [&](int64_t i) {
        return Partial{std::min(i, length), std::clamp<int64_t>(length - i, 0, L)};
      };
      hn::StoreN(bytes_of(from(c), from(c + L)), d8, codes + c, padded - c);
    }
    // In steps. The fine values are off by half a unit each, and the other half is to spare.
    const double rest = (std::sqrt(hn::ReduceSum(d32, rest_squares)) + root_length_) / 256;
    return Describe(256.0 / to_fine, std::sqrt(hn::ReduceSum(d32, code_squares)), rest);
  }

 private:
  static constexpr hn::Rebind<uint8_t, hn::Repartition<int16_t, Tag<float>>> d8{};

  template <class At>
  HWY_INLINE Vec<float> Centred(const float* x, At at) const {
    return hn::Sub(at.Load(x), at.Load(space_.centre));
  }

  // `norm` and `rest` are in steps.
  HWY_INLINE Coded Describe(double step, double norm, double rest) const {
    if (space_.form == CodeForm::kDirection) {
      if (norm <= 2 * rest) return {{1, NAN, 0, 0}, 0};
      // The angle's sine is rest / norm at most, and the chord is shorter than the tangent.
      step = 1 / norm;
      rest *= norm / std::sqrt((norm - rest) * (norm + rest));
    }
    norm *= step;
    rest *= step;
    return {{float(step), float(rest), TailSize(space_.form, norm, rest), 0}, float(norm)};
  }

  const CodeSpace space_;
  const double root_length_ = std::sqrt(space_.length);
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SEARCH_CODES_INL_H_
