// The products of the screen, which screen.h explains.

// This file and sketches.cc alone gain from AVX3_DL, the target with VNNI.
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

#include "cc/cpu/search/byte_products-inl.h"
#include "cc/cpu/search/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

void EncodeKeyRows(const CodeSpace& space, const float* keys, int64_t count, uint8_t* codes) {
  const Encoder encoder(space);
  const int64_t length = space.length, bytes = CodeBytes(length);
  for (int64_t i = 0; i < count; ++i, keys += length, codes += bytes) {
    for (int64_t c = 0; c < length; c += 16) Prefetch(keys, 1024 + c);
    const CodeTail tail = encoder.Encode(keys, encoder.Peak(keys), codes).tail;
    std::memcpy(codes + bytes - sizeof(tail), &tail, sizeof(tail));
  }
}

void LoadQueries(Screen& screen, const float* queries) {
  const CodeSpace& space = screen.space;
  const Encoder encoder(space);
  const bool in_panels = screen.count > Screen::kFewQueries;
  const int64_t padded = RoundUp(space.length, kCodeChunk);
  for (int64_t i = 0; i < screen.count; ++i, queries += space.length) {
    EncodeQuery(encoder, queries, in_panels ? kChunkQuads : 1, i, screen);
    if (!in_panels) continue;
    const int64_t lane = i % Screen::kPanelQueries;
    int8_t* const to = screen.panels.data() + (i - lane) * padded + 4 * lane;
    for (int64_t c = 0; c < padded; c += 4) {
      std::memcpy(to + c * Screen::kPanelQueries, &screen.rows[i * padded + c], 4);
    }
  }
}

HWY_INLINE CodeTail TailOf(const uint8_t* key, int64_t padded) {
  CodeTail tail;
  std::memcpy(&tail, key + padded, sizeof(tail));
  return tail;
}

// With the lanes along the two rows. Meanwhile it may ask for the row so many bytes ahead.
template <bool kPrefetches>
HWY_INLINE bool RulesOut(const Screen& screen, int64_t q, const uint8_t* key, int64_t ahead) {
  const int64_t padded = RoundUp(screen.space.length, kCodeChunk);
  const int8_t* const query = screen.rows.data() + q * padded;
  Sums even = hn::Zero(d32), odd = even;
  const auto add = [&](int64_t c, Sums sums) HWY_ATTR {
    return AddQuad(hn::LoadU(key_bytes, key + c), hn::LoadU(query_bytes, query + c), sums);
  };
  int64_t c = 0;
  for (; c + 8 * L <= padded; c += 8 * L) {
    for (int64_t line = 0; kPrefetches && line < 8 * L; line += 64) Prefetch(key, ahead + c + line);
    even = add(c, even);
    odd = add(c + 4 * L, odd);
  }
  if (kPrefetches) {
    Prefetch(key, ahead + c);
    Prefetch(key, ahead + padded + sizeof(CodeTail) - 1);
  }
  if (c + 4 * L <= padded) {
    even = add(c, even);
    c += 4 * L;
  }
  for (; c < padded; c += kCodeChunk) {
    const auto chunk = [&](auto d8, const auto* row) HWY_ATTR {
      const hn::Full128<hn::TFromD<decltype(d8)>> block;
      return hn::ZeroExtendResizeBitCast(d8, block, hn::LoadU(block, row + c));
    };
    odd = AddQuad(chunk(key_bytes, key), chunk(query_bytes, query), odd);
  }
  const float product = hn::ReduceSum(d32, hn::Add(even, odd)) + screen.offsets[q];
  const CodeTail tail = TailOf(key, padded);
  return product * tail.step + screen.a[q] * tail.residual + screen.b[q] * tail.size < screen.c[q];
}

void RunByRows(const Screen& screen, const uint8_t* codes, const int32_t* signatures, int64_t keys,
               std::vector<Survivor>& survivors) {
  const int64_t bytes = CodeBytes(screen.space.length);
  for (int64_t k = 0; k < keys; ++k) {
    for (int64_t q = 0; q < screen.count; ++q) {
      const Pattern pattern{screen.pattern_bits[q], screen.pattern_masks[q]};
      if (signatures && !pattern.Matches(signatures[k])) continue;
      if (RulesOut<true>(screen, q, codes + k * bytes, 2048)) continue;
      survivors.push_back({uint16_t(q), uint16_t(k)});
    }
  }
}

// Where most keys have a survivor, their codes are fetched in order, a little ahead of the need.
void ThinManySurvivors(const Screen& screen, const uint8_t* codes, int64_t keys,
                       std::vector<Survivor>& survivors) {
  const int64_t bytes = CodeBytes(screen.space.length);
  const int64_t step = CeilDiv(keys * bytes, 64 * survivors.size()) * 64;
  int64_t fetched = 0;
  const auto fetch_up_to = [&](int64_t end) {
    for (; fetched < std::min(end, keys * bytes); fetched += 64) Prefetch(codes, fetched);
  };
  fetch_up_to(kCachedKeys * bytes);
  size_t kept = 0;
  for (const Survivor pair : survivors) {
    fetch_up_to(fetched + step);
    survivors[kept] = pair;
    kept += !RulesOut<false>(screen, pair.query, codes + pair.key * bytes, 0);
  }
  survivors.resize(kept);
}

void ThinSurvivors(const Screen& screen, const uint8_t* codes, int64_t keys,
                   std::vector<Survivor>& survivors) {
  if (static_cast<int64_t>(survivors.size()) > keys)
    return ThinManySurvivors(screen, codes, keys, survivors);
  // The keys lie far apart, so the processor would not fetch the next ones by itself.
  constexpr size_t kAhead = 4;
  const int64_t bytes = CodeBytes(screen.space.length);
  const size_t count = survivors.size();
  for (size_t i = 0; i < std::min(kAhead, count); ++i) {
    for (int64_t c = 0; c < bytes; c += 64) Prefetch(codes, survivors[i].key * bytes + c);
  }
  size_t kept = 0;
  for (size_t i = 0; i < count; ++i) {
    const Survivor pair = survivors[i];
    const int64_t ahead = (survivors[std::min(i + kAhead, count - 1)].key - pair.key) * bytes;
    survivors[kept] = pair;
    kept += !RulesOut<true>(screen, pair.query, codes + pair.key * bytes, ahead);
  }
  survivors.resize(kept);
}

// A tile is some keys, whose quads are broadcast, against SIMD vectors of queries.
constexpr int kTileVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 2 : 1;
constexpr int kTileKeys = 8;

// Sets a bit for each query that does not rule the key out. Past `count`, the last key is repeated.
HWY_NOINLINE void RunTile(const Screen& screen, int64_t query, const uint8_t* first_key,
                          const int32_t* signatures, int64_t count, uint64_t (&kept)[kTileKeys]) {
  const int64_t padded = RoundUp(screen.space.length, kCodeChunk),
                lane = query % Screen::kPanelQueries;
  const int8_t* panel = screen.panels.data() + (query - lane) * padded + 4 * lane;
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
    QueryBytes quads[kTileVectors][kChunkQuads];
    HWY_UNROLL(8)
    for (int i = 0; i < kChunkQuads * kTileVectors; ++i) {
      const int quad = i / kTileVectors, v = i % kTileVectors;
      quads[v][quad] = hn::Load(query_bytes, panel + 4 * (quad * Screen::kPanelQueries + v * L));
    }
    HWY_UNROLL(8)
    for (int k = 0; k < kTileKeys; ++k) {
      HWY_UNROLL(2)
      for (int v = 0; v < kTileVectors; ++v) {
        sums[k][v] = AddChunk(
            [&](int quad) HWY_ATTR { return BroadcastQuad(key_bytes, keys[k] + c + 4 * quad); },
            [&](int quad) HWY_ATTR { return quads[v][quad]; }, sums[k][v]);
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
  const bool in_panels = count > kFewQueries;
  const int64_t lanes = in_panels ? RoundUp(count, kPanelQueries) : count;
  const int64_t padded = RoundUp(space.length, kCodeChunk);
  Reset(lanes);
  rows.resize(count * padded);
  panels.assign(in_panels ? lanes * padded : 0, 0);
  HWY_DYNAMIC_DISPATCH(LoadQueries)(*this, queries);
}

void QueryBounds::Reset(int64_t lanes) {
  tails.resize(lanes);
  for (std::vector<int32_t>* values : {&offsets, &pattern_bits, &pattern_masks}) {
    values->resize(lanes);
  }
  for (std::vector<float>* factors : {&a, &b, &c}) factors->assign(lanes, NAN);
}

void QueryBounds::SetBeyond(int64_t query, float entry) {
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

void QueryBounds::RuleOutAll(int64_t query) {
  a[query] = b[query] = 0;
  c[query] = std::numeric_limits<float>::infinity();
}

void QueryBounds::SetPattern(int64_t query, Pattern pattern) {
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

HWY_EXPORT(ThinSurvivors);
void Screen::Thin(const uint8_t* key_codes, int64_t keys, std::vector<Survivor>& survivors) const {
  HWY_DYNAMIC_DISPATCH(ThinSurvivors)(*this, key_codes, keys, survivors);
}

}  // namespace normops::cpu
#endif
