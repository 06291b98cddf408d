// What the softmax ops ask of a back end. x and y have `dtype`, and other floats its compute type.
#ifndef NORMOPS_CORE_SOFTMAX_ARGS_H_
#define NORMOPS_CORE_SOFTMAX_ARGS_H_

#include <cstdint>

#include "cc/core/types.h"

namespace normops {

// The rows of x are the queries, and those of y the keys. A pair whose ids are equal is left out.
struct SoftmaxPairs {
  DType dtype;
  int64_t x_rows, y_rows, length;
  const void *x, *y;
  const void* bias;  // for each key; it is added to the logits in the queries' sums only
  const int64_t *x_ids, *y_ids;
};

// The logit of a pair is x[i] . y[j]. `dtype` is a compute type.
struct LogSumExp : SoftmaxPairs {
  // For each row of x, whether it is in the columns' sums. Null for no such sums.
  const bool* row_mask;
};

struct LogSumExpArgs : LogSumExp {
  void* rows;      // for each row of x
  void* columns;   // for each row of y
  void* products;  // optional; one for each pair, in an order that only the gradient knows
  // Optional. For each result, how far rounding it to `dtype` has raised it.
  double *row_errors = nullptr, *column_errors = nullptr;
};

struct LogSumExpGradArgs : LogSumExp {
  const void *drows, *dcolumns;
  const void *rows, *columns, *products;  // as the forward op left them
  void *dx, *dy, *dbias;                  // each is optional
};

// Computing the products again is a quarter of all the work. Fetching them takes less time if they
// stay in the last-level cache, and for long points even if they do not.
constexpr bool SavesProducts(DType dtype, int64_t x_rows, int64_t y_rows, int64_t length) {
  const double max_bytes = length >= 256 ? 256 << 20 : length >= 32 ? 16 << 20 : 0;
  return 1.0 * x_rows * y_rows * SizeOf(dtype) <= max_bytes;
}

// The logit of a pair is scale * x[i] . y[j], and a query's loss is
//
//   weights[i] * softplus(the logsumexp of its logits - (the logit of key labels[i] + offsets[i])).
//
// If its label names no key, the loss is weights[i] times the logsumexp alone. A query of weight 0
// has a loss of 0, and adds to no gradient.
struct CrossEntropy : SoftmaxPairs {
  bool normalize;     // whether the points count as scaled to unit length
  const void* scale;  // one value
  const int64_t* labels;
  const void *offsets, *weights;
};

// One for each float input, in that input's shape.
template <class Pointer>
struct CrossEntropyGradients {
  Pointer dx, dy, dscale, dbias, doffsets, dweights;
};

struct CrossEntropyArgs : CrossEntropy {
  void* losses;
  // Those of the losses' sum, all in the compute type. Each is optional.
  CrossEntropyGradients<void*> saved;
  // If false, none of them is computed, and saved.dscale is set to NaN to say so.
  bool saves_gradients;
};

// Scales the saved gradients if all losses have the same gradient, and else computes new ones.
struct CrossEntropyGradArgs : CrossEntropy {
  const void* dlosses;
  CrossEntropyGradients<const void*> saved;
  CrossEntropyGradients<void*> out;  // each is optional; dx and dy have `dtype`
};

}  // namespace normops

#endif  // NORMOPS_CORE_SOFTMAX_ARGS_H_
