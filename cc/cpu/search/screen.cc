// The products of the screen, which screen.h explains.

// This file alone gains from AVX3_DL, the target with VNNI.
#ifdef NORMOPS_UNUSED_TARGETS
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS NORMOPS_UNUSED_TARGETS
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cc/cpu/search/screen.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/search/screen.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/pairs/row_sums-inl.h"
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
constexpr int64_t L = kLanes<float>;

// A *quad* is four coordinates. With VNNI, one instruction adds a quad's products to a lane. Off
// x86, Highway does that in whatever way the target allows.
constexpr bool kHasQuadProducts = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL;
constexpr int kChunkQuads = kCodeChunk / 4;

// Elsewhere that takes three: products in pairs to 16 bits, pairs of those to 32, and the addition.
// Adding a whole chunk in 16 bits saves nearly one of them. It cannot overflow if, among the eight
// codes of a query that meet in such a lane, those of either sign add up to 128 at most, since a
// key's are below 256. This is the peak at which they do, with room for each to be rounded up.
float PeakForShortSums(const CodeSpace& space, const float* query) {
  float most = 0;
  for (int64_t chunk = 0; chunk < space.length; chunk += kCodeChunk) {
    float sums[2] = {}, sizes[2] = {};
    for (int64_t c = chunk; c < std::min(chunk + kCodeChunk, space.length); ++c) {
      sums[c / 2 % 2] += query[c] - space.centre[c];
      sizes[c / 2 % 2] += std::fabs(query[c] - space.centre[c]);
    }
    most = std::max({most, sizes[0] + std::fabs(sums[0]), sizes[1] + std::fabs(sums[1])});
  }
  return most / 2 * 127 / (128 - kCodeChunk / 4 - 0.1f);
}

void EncodeKeyRows(const CodeSpace& space, const float* keys, int64_t count, uint8_t* codes) {
  const Encoder encoder(space);
  const int64_t length = space.length, bytes = CodeBytes(length);
  for (int64_t i = 0; i < count; ++i, keys += length, codes += bytes) {
    for (int64_t c = 0; c < length; c += 16) Prefetch(keys, 1024 + c);
    const CodeTail tail = encoder.Encode(keys, encoder.Peak(keys), codes).tail;
    std::memcpy(codes + bytes - sizeof(tail), &tail, sizeof(tail));
  }
}

// A query's tail holds its norm as its size.
void LoadQueries(Screen& screen, const float* queries) {
  const CodeSpace& space = screen.space;
  const Encoder encoder(space);
  const bool in_panels = screen.count > Screen::kFewQueries;
  const int64_t padded = RoundUp(space.length, kCodeChunk);
  std::vector<uint8_t> row(padded);
  for (int64_t i = 0; i < screen.count; ++i, queries += space.length) {
    float peak = encoder.Peak(queries);
    if (in_panels && !kHasQuadProducts) peak = std::max(peak, PeakForShortSums(space, queries));
    const auto [tail, norm] = encoder.Encode(queries, peak, row.data());
    screen.tails[i] = {tail.step, tail.residual, norm, 0};
    const int64_t lane = in_panels ? i % Screen::kPanelQueries : 0;
    const int64_t quad_bytes = in_panels ? 4 * Screen::kPanelQueries : 4;
    int8_t* const to = screen.codes.data() + (i - lane) * padded + 4 * lane;
    int32_t sum = 0;
    for (int64_t c = 0; c < padded; ++c) sum += to[c / 4 * quad_bytes + c % 4] = row[c] - 128;
    screen.offsets[i] = -128 * sum;
  }
}

HWY_INLINE CodeTail TailOf(const uint8_t* key, int64_t padded) {
  CodeTail tail;
  std::memcpy(&tail, key + padded, sizeof(tail));
  return tail;
}

void RunByRows(const Screen& screen, const uint8_t* key, const int32_t* signatures, int64_t keys,
               std::vector<Survivor>& survivors) {
  const int64_t padded = RoundUp(screen.space.length, kCodeChunk);
  for (int64_t k = 0; k < keys; ++k, key += padded + sizeof(CodeTail)) {
    const CodeTail tail = TailOf(key, padded);
    for (int64_t q = 0; q < screen.count; ++q) {
      const Pattern pattern{screen.pattern_bits[q], screen.pattern_masks[q]};
      if (signatures && !pattern.Matches(signatures[k])) continue;
      const int8_t* const query = screen.codes.data() + q * padded;
      Sums sums = hn::Zero(d32);
      int64_t c = 0;
      for (; c + 4 * L <= padded; c += 4 * L) {
        Prefetch(key, c + 2048);
        sums = hn::SumOfMulQuadAccumulate(d32, hn::LoadU(key_bytes, key + c),
                                          hn::LoadU(query_bytes, query + c), sums);
      }
      if (c < padded) {
        sums = hn::SumOfMulQuadAccumulate(d32, hn::LoadN(key_bytes, key + c, padded - c),
                                          hn::LoadN(query_bytes, query + c, padded - c), sums);
      }
      const float product = hn::ReduceSum(d32, sums) + screen.offsets[q];
      if (product * tail.step + screen.a[q] * tail.residual + screen.b[q] * tail.size <
          screen.c[q]) {
        continue;
      }
      survivors.push_back({uint16_t(q), uint16_t(k)});
    }
  }
}

// A tile is some keys, whose quads are broadcast, against SIMD vectors of queries.
constexpr int kTileVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 2 : 1;
constexpr int kTileKeys = 8;

HWY_INLINE auto BroadcastQuad(const uint8_t* codes) {
  int32_t quad;
  std::memcpy(&quad, codes, sizeof(quad));
  return hn::BitCast(key_bytes, hn::Set(d32, quad));
}

// Sets a bit for each query that does not rule the key out. Past `count`, the last key is repeated.
HWY_NOINLINE void RunTile(const Screen& screen, int64_t query, const uint8_t* first_key,
                          const int32_t* signatures, int64_t count, uint64_t (&kept)[kTileKeys]) {
  const int64_t padded = RoundUp(screen.space.length, kCodeChunk),
                lane = query % Screen::kPanelQueries;
  const int8_t* panel = screen.codes.data() + (query - lane) * padded + 4 * lane;
  const uint8_t* keys[kTileKeys];
  Sums sums[kTileKeys][kTileVectors];
  HWY_UNROLL(8)
  for (int k = 0; k < kTileKeys; ++k) {
    keys[k] = first_key + std::min<int64_t>(k, count - 1) * (padded + sizeof(CodeTail));
    HWY_UNROLL(2)
    for (int v = 0; v < kTileVectors; ++v) {
      sums[k][v] = hn::LoadU(d32, &screen.offsets[query + v * L]);
    }
  }
  for (int64_t c = 0; c < padded; c += kCodeChunk, panel += kCodeChunk * Screen::kPanelQueries) {
    hn::Vec<decltype(query_bytes)> quads[kChunkQuads][kTileVectors];
    HWY_UNROLL(8)
    for (int i = 0; i < kChunkQuads * kTileVectors; ++i) {
      const int quad = i / kTileVectors, v = i % kTileVectors;
      quads[quad][v] = hn::Load(query_bytes, panel + 4 * (quad * Screen::kPanelQueries + v * L));
    }
    HWY_UNROLL(8)
    for (int k = 0; k < kTileKeys; ++k) {
      hn::Vec<decltype(d16)> short_sums[kTileVectors];
      HWY_UNROLL(8)
      for (int i = 0; i < kChunkQuads * kTileVectors; ++i) {
        const int quad = i / kTileVectors, v = i % kTileVectors;
        const auto key = BroadcastQuad(keys[k] + c + 4 * quad);
        if constexpr (kHasQuadProducts) {
          sums[k][v] = hn::SumOfMulQuadAccumulate(d32, key, quads[quad][v], sums[k][v]);
        } else {
          const auto pairs = hn::SatWidenMulPairwiseAdd(d16, key, quads[quad][v]);
          short_sums[v] = quad == 0 ? pairs : hn::Add(short_sums[v], pairs);
          if (quad < kChunkQuads - 1) continue;
          sums[k][v] =
              hn::Add(sums[k][v], hn::WidenMulPairwiseAdd(d32, short_sums[v], hn::Set(d16, 1)));
        }
      }
    }
  }
  const float *const a = &screen.a[query], *const b = &screen.b[query], *const c = &screen.c[query];
  HWY_UNROLL(8)
  for (int k = 0; k < kTileKeys; ++k) {
    const CodeTail tail = TailOf(keys[k], padded);
    uint64_t bits = 0;
    HWY_UNROLL(2)
    for (int v = 0; v < kTileVectors; ++v) {
      Vec<float> reach = hn::Mul(Load(b + v * L), hn::Set(d, tail.size));
      reach = hn::MulAdd(Load(a + v * L), hn::Set(d, tail.residual), reach);
      reach = hn::MulAdd(hn::ConvertTo(d, sums[k][v]), hn::Set(d, tail.step), reach);
      bits |= hn::BitsFromMask(d, hn::Lt(reach, Load(c + v * L))) << v * L;
    }
    kept[k] = ~bits;
  }
  for (int v = 0; signatures && v < kTileVectors; ++v) {
    const Sums wanted = hn::LoadU(d32, &screen.pattern_bits[query + v * L]);
    const Sums mask = hn::LoadU(d32, &screen.pattern_masks[query + v * L]);
    for (int k = 0; k < count; ++k) {
      const Sums wrong = hn::And(hn::Xor(hn::Set(d32, signatures[k]), wanted), mask);
      kept[k] &= ~(hn::BitsFromMask(d32, hn::Ne(wrong, hn::Zero(d32))) << v * L);
    }
  }
}

bool RunScreen(const Screen& screen, const uint8_t* key_codes, const int32_t* signatures,
               int64_t keys, size_t limit, std::vector<Survivor>& survivors) {
  if (screen.count <= Screen::kFewQueries) {
    RunByRows(screen, key_codes, signatures, keys, survivors);
    return survivors.size() <= limit;
  }
  const int64_t bytes = CodeBytes(screen.space.length);
  for (int64_t query = 0; query < screen.count; query += kTileVectors * L) {
    const uint64_t inside = (uint64_t{1} << std::min(kTileVectors * L, screen.count - query)) - 1;
    for (int64_t key = 0; key < keys; key += kTileKeys) {
      uint64_t kept[kTileKeys];
      const int64_t count = std::min<int64_t>(kTileKeys, keys - key);
      RunTile(screen, query, key_codes + key * bytes, signatures ? signatures + key : nullptr,
              count, kept);
      for (int64_t k = 0; k < count; ++k) {
        for (uint64_t lanes = kept[k] & inside; lanes != 0; lanes &= lanes - 1) {
          survivors.push_back(
              {uint16_t(query + hwy::Num0BitsBelowLS1Bit_Nonzero64(lanes)), uint16_t(key + k)});
        }
      }
    }
    if (survivors.size() > limit) return false;
  }
  return true;
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(EncodeKeyRows);
void EncodeKeys(const CodeSpace& space, const float* keys, int64_t count, uint8_t* codes) {
  assert(HasCodes(DType::kFloat32, space.length));
  HWY_DYNAMIC_DISPATCH(EncodeKeyRows)(space, keys, count, codes);
}

HWY_EXPORT(LoadQueries);
void Screen::Load(const float* queries, int64_t query_count) {
  assert(query_count <= std::numeric_limits<uint16_t>::max());
  count = query_count;
  const int64_t lanes = count > kFewQueries ? RoundUp(count, kPanelQueries) : count;
  codes.assign(lanes * RoundUp(space.length, kCodeChunk), 0);
  tails.resize(lanes);
  for (std::vector<int32_t>* values : {&offsets, &pattern_bits, &pattern_masks}) {
    values->resize(lanes);
  }
  for (std::vector<float>* factors : {&a, &b, &c}) factors->assign(lanes, NAN);
  HWY_DYNAMIC_DISPATCH(LoadQueries)(*this, queries);
}

void Screen::SetBeyond(int64_t query, float entry) {
  const double over_step = 1.0 / tails[query].step, residual = tails[query].residual,
               norm = tails[query].size;
  if (space.form == CodeForm::kProduct) {
    a[query] = (norm + residual) * over_step;
    b[query] = residual * over_step;
    c[query] = std::isfinite(entry) ? -entry * over_step : NAN;
  } else {
    const double reach = std::sqrt(entry * (1 + kSquareSlack)) + residual;
    a[query] = reach * over_step;
    b[query] = -over_step;
    c[query] =
        (norm * norm * (1 - kSquareSlack) - reach * reach * (1 + kSquareSlack)) / 2 * over_step;
  }
}

void Screen::RuleOutAll(int64_t query) {
  a[query] = b[query] = 0;
  c[query] = std::numeric_limits<float>::infinity();
}

void Screen::SetPattern(int64_t query, Pattern pattern) {
  pattern_bits[query] = pattern.bits;
  pattern_masks[query] = pattern.mask;
}

HWY_EXPORT(RunScreen);
bool Screen::Run(const uint8_t* key_codes, const int32_t* signatures, int64_t keys, int64_t limit,
                 std::vector<Survivor>& survivors) const {
  assert(keys <= std::numeric_limits<uint16_t>::max());
  survivors.clear();
  return HWY_DYNAMIC_DISPATCH(RunScreen)(*this, key_codes, signatures, keys, limit, survivors);
}

}  // namespace normops::cpu
#endif
