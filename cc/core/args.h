// What an op asks of a back end: validated sizes and dense row-major buffers.
//
// Buffers hold `dtype` unless marked "compute" (float for the 16-bit types). Optional ones are null
// when absent. Only the pairs marked as such may be the same buffer.
#ifndef NORMOPS_CORE_ARGS_H_
#define NORMOPS_CORE_ARGS_H_

#include <cmath>
#include <cstdint>

#include "cc/core/types.h"

namespace normops {

// A tensor seen as (outer, axis, inner). A *vector* runs along `axis`, whose positions are
// *channels*; a *slab* is the `inner` vectors that share an outer index.
struct Extents {
  int64_t outer, axis, inner;

  NORMOPS_SHARED int64_t vectors() const { return outer * inner; }
  NORMOPS_SHARED int64_t slab() const { return axis * inner; }
  NORMOPS_SHARED int64_t size() const { return outer * axis * inner; }
  NORMOPS_SHARED int64_t VectorOffset(int64_t vector) const {
    return vector / inner * slab() + vector % inner;
  }
};

// How the denominator d comes from S = sum(x^2).
enum class EpsilonMode : int32_t {
  kMaxSquared,  // sqrt(max(S, epsilon))
  kMaxNorm,     // max(sqrt(S), epsilon)
  kAddSquared,  // sqrt(S + epsilon)
};

struct Epsilon {
  double value;
  EpsilonMode mode;

  NORMOPS_SHARED bool squared() const { return mode != EpsilonMode::kMaxNorm; }
  // The d of a zero vector.
  NORMOPS_SHARED double LeastNorm() const { return squared() ? std::sqrt(value) : value; }
};

// The inputs of y = scale * x / d.
struct Normalization {
  DType dtype;
  Extents extents;
  Epsilon epsilon;
  const void* x;
  const void* scale;  // optional, compute; one value a channel, or one in all if `shared_scale`
  bool shared_scale;

  int64_t scale_size() const { return shared_scale ? 1 : extents.axis; }
};

struct NormalizeArgs : Normalization {
  void* y;     // may be x
  void* norm;  // optional, compute; d of each vector
};

struct NormalizeGradArgs : Normalization {
  const void* dy;
  const void* dnorm;  // optional, compute
  void* dx;           // optional; may be dy
  void* dscale;       // optional, compute
};

// The inputs of out[i] = sum((x[i] - y[i])^2).
struct RowDistance {
  enum class Broadcast : int32_t { kNeither, kX, kY };

  DType dtype;
  DType out_dtype;  // `dtype` or its compute type
  int64_t rows, length;
  Broadcast broadcast;  // the side that has a single row
  const void* x;
  const void* y;

  Extents extents() const { return {rows, length, 1}; }
};

// A RowDistance as x - y = sign * (full - other), so that only `other` is ever broadcast.
template <class T>
struct OrientedRows {
  explicit OrientedRows(const RowDistance& args)
      : swapped(args.broadcast == RowDistance::Broadcast::kX),
        broadcasts(args.broadcast != RowDistance::Broadcast::kNeither),
        full(static_cast<const T*>(swapped ? args.y : args.x)),
        other(static_cast<const T*>(swapped ? args.x : args.y)) {}

  NORMOPS_SHARED Compute<T> sign() const { return swapped ? -1 : 1; }

  bool swapped, broadcasts;
  const T* full;
  const T* other;
};

struct DistanceArgs : RowDistance {
  void* out;         // out_dtype
  void* difference;  // optional
  bool root;         // whether `out` is the distance itself, and not its square
};

struct DistanceGradArgs : RowDistance {
  const void* dout;         // out_dtype
  const void* ddifference;  // optional
  void* dx;                 // optional
  void* dy;                 // optional

  // Those of the two sides of OrientedRows.
  void* dfull() const { return broadcast == Broadcast::kX ? dy : dx; }
  void* dother() const { return broadcast == Broadcast::kX ? dx : dy; }
  // The gradient that is a sum over rows, if one is wanted.
  void* broadcast_gradient() const { return broadcast == Broadcast::kNeither ? nullptr : dother(); }
};

// The inputs of sum(u * v), where u = x / sqrt(max(sum(x^2), epsilon)) and v is the same of y.
struct Cosine {
  DType dtype;
  Extents extents;
  double epsilon;
  const void* x;
  const void* y;
};

struct CosineArgs : Cosine {
  void* out;  // compute
};

struct CosineGradArgs : Cosine {
  const void* dout;  // compute
  void* dx;          // optional
  void* dy;          // optional
};

enum class Metric : int32_t { kEuclidean, kSquaredEuclidean, kCosine };

// Points of `length` coordinates: x is (batch, x_rows, length), and y is (batch, y_rows, length).
struct PointSets {
  DType dtype;
  Metric metric;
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

#endif  // NORMOPS_CORE_ARGS_H_
