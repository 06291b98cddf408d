// What a pair op asks of a back end: validated sizes and dense row-major buffers.
//
// Buffers hold `dtype` unless marked "compute" (float for the 16-bit types).
#ifndef NORMOPS_CORE_PAIR_ARGS_H_
#define NORMOPS_CORE_PAIR_ARGS_H_

#include <cstdint>

#include "cc/core/metrics.h"
#include "cc/core/types.h"

namespace normops {

// Points of `length` coordinates: x is (batch, x_rows, length), and y is (batch, y_rows, length).
struct PointSets {
  DType dtype;
  MetricId metric;
  int64_t batch, x_rows, y_rows, length;
  const void* x;
  const void* y;

  bool has_pairs() const { return batch > 0 && x_rows > 0 && y_rows > 0; }
  bool has_x_elements() const { return batch > 0 && x_rows > 0 && length > 0; }
};

struct PairwiseArgs : PointSets {
  void* out;  // compute; (batch, x_rows, y_rows)
};

// out[i] = the sum over j of weights[i][j] * (x[i] - y[j]). `dtype` is a compute type.
struct PullArgs : PointSets {
  const void* weights;
  void* out;
};

// For a batch of 1.
struct NeighborArgs : PointSets {
  int64_t k;
  bool exclude_self;  // whether key i is no candidate for query i
  void* distances;    // compute; (x_rows, k)
  int64_t* indices;
};

}  // namespace normops

#endif  // NORMOPS_CORE_PAIR_ARGS_H_
