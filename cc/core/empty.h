// What each op along an axis leaves in its outputs when its input has no elements.
#ifndef NORMOPS_CORE_EMPTY_H_
#define NORMOPS_CORE_EMPTY_H_

#include "cc/core/args.h"

namespace normops {

// The one output that may still have elements: sums of no terms, or norms of no elements.
struct Fill {
  Fill(void* data, DType dtype, int64_t count, double value = 0)
      : data(data), dtype(dtype), count(data ? count : 0), value(value) {}

  void* data;
  DType dtype;  // a compute type, unless `value` is 0
  int64_t count;
  double value;
};

inline Fill IfEmpty(const NormalizeArgs& args) {
  return {args.norm, ComputeType(args.dtype), args.extents.vectors(), args.epsilon.LeastNorm()};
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

#endif  // NORMOPS_CORE_EMPTY_H_
