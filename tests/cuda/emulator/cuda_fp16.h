#ifndef NORMOPS_EMULATOR_CUDA_FP16_H_
#define NORMOPS_EMULATOR_CUDA_FP16_H_

#include <cmath>
#include <cstdint>

// IEEE binary16, without the compiler's help: not every one has such a type.
struct __half {
  __half() = default;
  explicit __half(float value) : bits(std::signbit(value) ? 0x8000 : 0) {
    const float size = std::fabs(value);
    if (!(size < 65520)) {
      bits |= std::isnan(value) ? 0x7e00 : 0x7c00;
      return;
    }
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    // The leading one of a normal number carries into the exponent's field.
    bits |= ((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent));
  }

  explicit operator float() const {
    const int field = bits >> 10 & 31, fraction = bits & 1023;
    const float size = field == 31  ? (fraction ? NAN : INFINITY)
                       : field == 0 ? fraction * 0x1p-24f
                                    : (fraction + 1024) * 0x1p-25f * (1 << field);
    return bits >> 15 ? -size : size;
  }

  uint16_t bits;
};

struct __half2 {
  __half x, y;
};

inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }

inline __half __ushort_as_half(uint16_t bits) {
  __half value;
  value.bits = bits;
  return value;
}

#endif  // NORMOPS_EMULATOR_CUDA_FP16_H_
