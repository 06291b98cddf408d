// Products of keys' codes, which are unsigned, with queries' codes, which are signed.
#if defined(NORMOPS_CPU_SEARCH_BYTE_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SEARCH_BYTE_PRODUCTS_INL_H_
#undef NORMOPS_CPU_SEARCH_BYTE_PRODUCTS_INL_H_
#else
#define NORMOPS_CPU_SEARCH_BYTE_PRODUCTS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cc/cpu/search/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr Tag<float> d;
constexpr hn::RebindToSigned<Tag<float>> d32;
constexpr hn::Repartition<int16_t, Tag<float>> d16;
constexpr hn::Repartition<int8_t, Tag<float>> query_bytes;
constexpr hn::Repartition<uint8_t, Tag<float>> key_bytes;
using Sums = hn::Vec<decltype(d32)>;
using QueryBytes = hn::Vec<decltype(query_bytes)>;
using KeyBytes = hn::Vec<decltype(key_bytes)>;
constexpr int64_t L = kLanes<float>;

// A *quad* is four coordinates. With VNNI, one instruction adds a quad's products to a lane. Off
// x86, Highway does that in whatever way the target allows.
constexpr bool kHasQuadProducts = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL;
constexpr int kChunkQuads = kCodeChunk / 4;

// Adds the products of so many quads, keys(i) with queries(i).
//
// Without quad products a quad takes three instructions: products in pairs to 16 bits, pairs of
// those to 32, and the addition. Adding several quads in 16 bits saves nearly one of them.
template <int kQuads, class Keys, class Queries>
HWY_INLINE Sums AddQuads(Keys keys, Queries queries, Sums sums) {
  if constexpr (kHasQuadProducts) {
    HWY_UNROLL(4)
    for (int i = 0; i < kQuads; ++i)
      sums = hn::SumOfMulQuadAccumulate(d32, keys(i), queries(i), sums);
    return sums;
  } else {
    auto pairs = hn::SatWidenMulPairwiseAdd(d16, keys(0), queries(0));
    HWY_UNROLL(4)
    for (int i = 1; i < kQuads; ++i) {
      pairs = hn::Add(pairs, hn::SatWidenMulPairwiseAdd(d16, keys(i), queries(i)));
    }
    return hn::Add(sums, hn::WidenMulPairwiseAdd(d32, pairs, hn::Set(d16, 1)));
  }
}

template <class Keys, class Queries>
HWY_INLINE Sums AddChunk(Keys keys, Queries queries, Sums sums) {
  return AddQuads<kChunkQuads>(keys, queries, sums);
}

HWY_INLINE Sums AddQuad(KeyBytes key, QueryBytes query, Sums sums) {
  return AddQuads<1>([&](int) HWY_ATTR { return key; }, [&](int) HWY_ATTR { return query; }, sums);
}

template <class Bytes>
HWY_INLINE auto BroadcastQuad(Bytes bytes, const void* codes) {
  int32_t quad;
  std::memcpy(&quad, codes, sizeof(quad));
  return hn::BitCast(bytes, hn::Set(d32, quad));
}

// The 16-bit sums of so many quads cannot overflow if, among the codes of a query that meet in such
// a lane, those of either sign add up to 128 at most, since a key's are below 256. This is the peak
// at which they do, with room for each to be rounded up.
inline float PeakForShortSums(const CodeSpace& space, const float* query, int quads) {
  float largest = 0;
  for (int64_t first = 0; first < space.length; first += 4 * quads) {
    float sums[2] = {}, sizes[2] = {};
    for (int64_t c = first; c < std::min(first + 4 * quads, space.length); ++c) {
      sums[c / 2 % 2] += query[c] - space.centre[c];
      sizes[c / 2 % 2] += std::fabs(query[c] - space.centre[c]);
    }
    largest = std::max({largest, sizes[0] + std::fabs(sums[0]), sizes[1] + std::fabs(sums[1])});
  }
  return largest / 2 * 127 / (128 - quads - 0.1f);
}

// Gives query i of `bounds` its row, its offset and its tail, for AddQuads of up to `quads`.
inline void EncodeQuery(const Encoder& encoder, const float* query, int quads, int64_t i,
                        QueryBounds& bounds) {
  float peak = encoder.Peak(query);
  if (!kHasQuadProducts) peak = std::max(peak, PeakForShortSums(encoder.space(), query, quads));
  const int64_t padded = RoundUp(encoder.space().length, kCodeChunk);
  int8_t* const row = &bounds.rows[i * padded];
  const auto [tail, norm] = encoder.Encode(query, peak, reinterpret_cast<uint8_t*>(row));
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t c = 0; c < padded; ++c) {
    row[c] ^= -128;  // which takes 128 off the unsigned byte
    sum += row[c];
  }
  bounds.offsets[i] = -128 * sum;
  bounds.tails[i] = {tail.step, tail.residual, norm, 0};
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SEARCH_BYTE_PRODUCTS_INL_H_
