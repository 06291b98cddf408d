// What pairwise_logsumexp asks of a back end. `dtype` is a compute type, and all floats have it.
#ifndef NORMOPS_CORE_LOGSUMEXP_ARGS_H_
#define NORMOPS_CORE_LOGSUMEXP_ARGS_H_

#include <cstdint>

#include "cc/core/types.h"

namespace normops {

// The logit of a pair is x[i] . y[j], and the pair is left out if x_ids[i] == y_ids[j].
struct LogSumExp {
  DType dtype;
  int64_t x_rows, y_rows, length;
  const void *x, *y;
  const void* bias;  // for each row of y; it is added to the logits in the rows' sums only
  const int64_t *x_ids, *y_ids;
  // For each row of x, whether it is in the columns' sums. Null for no such sums.
  const bool* row_mask;
};

struct LogSumExpArgs : LogSumExp {
  void* rows;      // for each row of x
  void* columns;   // for each row of y
  void* products;  // optional; for the gradient, in strips
  // Optional. For each result, how far rounding it to `dtype` has raised it.
  double *row_errors = nullptr, *column_errors = nullptr;
};

struct LogSumExpGradArgs : LogSumExp {
  const void *drows, *dcolumns;
  const void *rows, *columns, *products;  // as the forward op left them
  void *dx, *dy, *dbias;                  // each is optional
};

// Products are saved as (strips, x_rows, kStripKeys), so that both passes meet them in long runs.
inline constexpr int64_t kStripKeys = 32;

// Computing the products again is a quarter of all the work. Fetching them takes less time if they
// stay in the last-level cache, and for long points even if they do not.
constexpr bool SavesProducts(DType dtype, int64_t x_rows, int64_t y_rows, int64_t length) {
  const double most_bytes = length >= 256 ? 256 << 20 : length >= 32 ? 16 << 20 : 0;
  return 1.0 * x_rows * y_rows * SizeOf(dtype) <= most_bytes;
}

}  // namespace normops

#endif  // NORMOPS_CORE_LOGSUMEXP_ARGS_H_
