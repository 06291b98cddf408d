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
  bool by_product = false;  // the largest inner products, whatever `metric` says
  int64_t excluded_per_query = 0;
  const int64_t* excluded =
      nullptr;                     // (x_rows, excluded_per_query): ids that the query must not get
  const int64_t* ids = nullptr;    // optional; by default a key's id is its index
  const uint8_t* codes = nullptr;  // optional; the keys' codes about `centre`
  const void* centre = nullptr;

  CodeForm code_form() const {
    if (by_product) return CodeForm::kProduct;
    return VisitMetric(metric, [](auto core) {
      return core.kOnDirections ? CodeForm::kDirection : CodeForm::kOffset;
    });
  }
};

}  // namespace normops

#endif  // NORMOPS_CORE_SEARCH_ARGS_H_
