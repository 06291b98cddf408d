// Rules keys out of a search by products of 8-bit codes, which cost a fraction of float ones.
//
// Note [The screen's bound]
//
// A query q is within r_q of Q = s_q a, and a key k within r_k of K = s_k b, where a and b are
// vectors of small integers. Their product P = a . b is exact. Let t be the distance that a key
// must not exceed to get in, plus r_q. By the triangle inequality the key is out if |Q - K| > t +
// r_k, which is
//
//   s_q s_k P + t r_k - (|K|^2 - r_k^2) / 2  <  (|Q|^2 - t^2) / 2.
//
// For an inner product that must reach p, Cauchy and Schwarz rule the key out if
//
//   s_q s_k P + (|Q| + r_q) r_k + r_q |K|  <  p.
//
// Divided by s_q, each is  s_k P + A r_k + B size_k < C,  with A, B and C the query's own.
//
// Rounding never rules a key out. Each square above is moved by 64 roundings towards letting the
// key in, against some 16 in the test and 24 in the float distance that it stands in for. Each
// residual has 1.5e-5 of the vector's length to spare, which covers the float product, and the
// rounding in centring or normalising. A NaN anywhere lets the key in.
#ifndef NORMOPS_CPU_SEARCH_SCREEN_H_
#define NORMOPS_CPU_SEARCH_SCREEN_H_

#include <cstdint>
#include <vector>

#include "cc/core/search_args.h"
#include "cc/cpu/base/scratch.h"
#include "cc/cpu/search/filter.h"

namespace normops::cpu {

inline constexpr double kSquareSlack = 0x1p-18;  // those 64 roundings

struct CodeSpace {
  CodeForm form;
  int64_t length;
  const float* centre;  // `length` zeros, unless the form is kOffset
};

void EncodeKeys(const CodeSpace& space, const float* keys, int64_t count, uint8_t* codes);

// A pair that the screen could not rule out.
struct Survivor {
  uint16_t query, key;
};

// All queries pass the sketches of so many keys while those are in the first-level cache. So their
// survivors come together too.
inline constexpr int64_t kCachedKeys = 64;

// The queries' side of the test, for a block of queries.
struct QueryBounds {
  // From now on a key is out if its entry, a squared distance or a negated product, is above this.
  void SetBeyond(int64_t query, float entry);
  // From now on every key that has codes is out.
  void RuleOutAll(int64_t query);
  // From now on a key whose signature does not match is out.
  void SetPattern(int64_t query, Pattern pattern);
  // Makes room for so many queries, which let every key through.
  void Reset(int64_t lanes);

  CodeSpace space;
  int64_t count = 0;
  std::vector<CodeTail> tails = {};   // whose size is the query's norm
  std::vector<int32_t> offsets = {};  // -128 times the sum of its codes, which undoes the keys' 128
  std::vector<float> a = {}, b = {}, c = {};
  std::vector<int32_t> pattern_bits = {}, pattern_masks = {};
  Scratch<int8_t> rows = {};  // of codes, without tails
};

// The codes of a block of queries.
struct Screen : QueryBounds {
  // The codes of so many queries are interleaved, four coordinates at a time, to run along the
  // lanes.
  static constexpr int64_t kPanelQueries = 32;
  // So few would leave most lanes empty. The lanes then run along their rows.
  static constexpr int64_t kFewQueries = 4;

  void Load(const float* queries, int64_t query_count);
  // `signatures` is optional. Gives up, and returns false, past `limit` survivors.
  bool Run(const uint8_t* key_codes, const int32_t* signatures, int64_t keys, int64_t limit,
           std::vector<Survivor>& survivors) const;
  // Tests only these pairs, and leaves those that survive.
  void Thin(const uint8_t* key_codes, int64_t keys, std::vector<Survivor>& survivors) const;

  Scratch<int8_t> panels = {};
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_SCREEN_H_
