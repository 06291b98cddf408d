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
  float rest;      // 0, except in a sketch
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

// Orthonormal directions: the first `width` columns of a matrix with a row for each coordinate.
//
// A vector's *sketch* is the row of codes of its `width` projections on them, with the length of
// all that they leave out as the tail's `rest`. That length counts as one more coordinate in n.
struct Axes {
  // Any other width stands for no axes.
  bool Fit(int64_t length) const {
    return 0 < width && width % kCodeChunk == 0 && width <= columns && width <= length;
  }

  const float* matrix = nullptr;
  int64_t columns = 0, width = 0;
};

// A search reads the sketches of so many keys side by side: first the four bytes with which each
// begins, then the next four of each, and so on. Saved models hold such *panels* too.
inline constexpr int64_t kPanelSketches = 16;
constexpr int64_t SketchesBytes(int64_t keys, int64_t width) {
  return RoundUp(keys, kPanelSketches) * CodeBytes(width);
}

struct EncodeArgs {
  DType dtype;
  CodeForm form;
  int64_t rows, length;
  const void* keys;
  const void* centre;  // compute
  uint8_t* codes;
  Axes axes = {};  // with a matrix, the rows are sketches on all its columns
};

// `k` may be more than there are candidates. The places left over get index -1 and the worst
// distance.
struct SearchArgs : NeighborArgs {
  bool by_product = false;         // the largest inner products, whatever `metric` says
  const int64_t* ids = nullptr;    // optional; by default a key's id is its index
  const uint8_t* codes = nullptr;  // optional; the keys' codes about `centre`
  const void* centre = nullptr;
  const uint8_t* sketches = nullptr;  // optional, beside codes; in panels, about `centre` too
  Axes axes = {};
  bool distinct_ids = false;  // whether only the best key of each id counts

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
