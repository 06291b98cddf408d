// What a vector op asks of a back end: validated sizes and dense row-major buffers.
//
// Buffers hold `dtype` unless marked "compute" (float for the 16-bit types). Optional ones are null
// when absent. Only the pairs marked as such may be the same buffer.
#ifndef NORMOPS_CORE_VECTOR_ARGS_H_
#define NORMOPS_CORE_VECTOR_ARGS_H_

#include <cmath>
#include <cstdint>

#include "cc/core/types.h"

namespace normops {

// A tensor seen as (outer, axis, inner). A *vector* runs along `axis`, whose positions are
// *channels*; a *slab* is the `inner` vectors that share an outer index.
struct Extents {
  int64_t outer, axis, inner;

  NORMOPS_HOST_DEVICE int64_t vectors() const { return outer * inner; }
  NORMOPS_HOST_DEVICE int64_t slab() const { return axis * inner; }
  NORMOPS_HOST_DEVICE int64_t size() const { return outer * axis * inner; }
  NORMOPS_HOST_DEVICE int64_t VectorOffset(int64_t vector) const {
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

  NORMOPS_HOST_DEVICE bool squared() const { return mode != EpsilonMode::kMaxNorm; }
  // The d of a zero vector.
  NORMOPS_HOST_DEVICE double MinNorm() const { return squared() ? std::sqrt(value) : value; }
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

  NORMOPS_HOST_DEVICE Compute<T> sign() const { return swapped ? -1 : 1; }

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
  // The gradient that is a sum over rows, if one is asked for.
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

// When an op's input has no elements, one output still may: sums of no terms, or norms of no
// elements. IfEmpty says which, and what it is filled with.
struct Fill {
  Fill(void* data, DType dtype, int64_t count, double value = 0)
      : data(data), dtype(dtype), count(data ? count : 0), value(value) {}

  void* data;
  DType dtype;  // a compute type, unless `value` is 0
  int64_t count;
  double value;
};

inline Fill IfEmpty(const NormalizeArgs& args) {
  return {args.norm, ComputeType(args.dtype), args.extents.vectors(), args.epsilon.MinNorm()};
}
inline Fill IfEmpty(const NormalizeGradArgs& args) {
  return {args.dscale, ComputeType(args.dtype), args.scale_size()};
}
inline Fill IfEmpty(const DistanceArgs& args) { return {args.out, args.out_dtype, args.rows}; }
inline Fill IfEmpty(const DistanceGradArgs& args) {
  return {args.broadcast_gradient(), args.dtype, args.length};
}
inline Fill IfEmpty(const CosineArgs& args) {
  return {args.out, ComputeType(args.dtype), args.extents.vectors()};
}

}  // namespace normops

#endif  // NORMOPS_CORE_VECTOR_ARGS_H_
