// The search that the CPU back end offers beyond NeighborArgs, and the codes that make it fast.
#ifndef NORMOPS_CORE_SEARCH_ARGS_H_
#define NORMOPS_CORE_SEARCH_ARGS_H_

#include <cstdint>

#include "cc/core/pair_args.h"

namespace normops {

// What a vector's codes stand for.
enum class CodeForm : int32_t {
  kOffset,     // the vector less a centre, for Euclidean distances
  kDirection,  // the vector at unit length, for the cosine
  kProduct,    // the vector itself, for inner products
};

// The codes of a key are a row of bytes: 128 + b[c] for each coordinate, 128 up to a multiple of
// kCodeChunk, and a CodeTail. Saved models hold such rows, so this format must not change, and it
// is the same on every CPU. The vector is within `residual` of step * b, whose length is n.
struct CodeTail {
  float step;
  float residual;  // NaN if the codes say nothing of the vector
  float size;      // n for inner products; otherwise (n^2 - residual^2) / 2, rounded well down
  float unused;
};
inline constexpr int64_t kCodeChunk = 16;
constexpr int64_t CodeBytes(int64_t length) {
  return RoundUp(length, kCodeChunk) + sizeof(CodeTail);
}

// Points of other lengths, and float64 ones, are not screened, and all their bytes are 255, which
// makes the residual NaN.
constexpr bool HasCodes(DType dtype, int64_t length) {
  return dtype != DType::kFloat64 && 32 <= length && length <= (16 << 10);
}

struct EncodeArgs {
  DType dtype;
  CodeForm form;
  int64_t rows, length;
  const void* keys;
  const void* centre;  // compute
  uint8_t* codes;
};

// `k` may be more than there are candidates. The places left over get index -1 and the worst
// distance.
struct SearchArgs : NeighborArgs {
  bool by_product = false;         // the largest inner products, whatever `metric` says
  const int64_t* ids = nullptr;    // optional; by default a key's id is its index
  const uint8_t* codes = nullptr;  // optional; the keys' codes about `centre`
  const void* centre = nullptr;

  // The rest is optional, and says which keys a query must not get.
  const bool* valid = nullptr;  // for each key, whether any query may get it
  // Ids, in a row for each query or in one for all. Negative ones are padding.
  int64_t excluded_rows = 0, excluded_per_query = 0;
  const int64_t* excluded = nullptr;
  // More ids, of which each query has those from spans[2 * query] to before spans[2 * query + 1].
  int64_t ragged_count = 0;
  const int64_t *ragged = nullptr, *spans = nullptr;
  // A key's attributes must equal a query's `where` in every column where that is not negative. It
  // has a row for each query, or one for all.
  int64_t attribute_count = 0, where_rows = 0;
  const int64_t *attributes = nullptr, *where = nullptr;

  CodeForm code_form() const {
    if (by_product) return CodeForm::kProduct;
    return VisitMetric(metric, [](auto core) {
      return core.kOnDirections ? CodeForm::kDirection : CodeForm::kOffset;
    });
  }
};

// All keys within `radius`, query after query and each one's best first. `k` is the room in
// `distances` and `indices` for all of them together. What is not used, or too little, is 0.
struct WithinArgs : SearchArgs {
  const void* radius = nullptr;  // compute; one value
  int64_t max_pairs = 0;
  int64_t* row_lengths = nullptr;  // for each query; all 0 if the room is too little
  int64_t* total = nullptr;        // or max_pairs + 1, at which the search stops
};

}  // namespace normops

#endif  // NORMOPS_CORE_SEARCH_ARGS_H_
