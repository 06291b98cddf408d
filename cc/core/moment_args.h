// What layer, RMS and group normalisation ask of a back end. See vector_args.h for the conventions.
#ifndef NORMOPS_CORE_MOMENT_ARGS_H_
#define NORMOPS_CORE_MOMENT_ARGS_H_

#include <array>
#include <cstdint>

#include "cc/core/types.h"
#include "cc/core/vector_args.h"

namespace normops {

// The inputs of y = u * scale + offset, where u = (x - mean) / sqrt(variance + epsilon).
struct Standardization {
  DType dtype;
  Extents extents;
  double epsilon;
  const void* x;
  const void* scale;  // compute; one value a channel
};

struct StandardizeArgs : Standardization {
  const void* offset;  // compute; one value a channel
  void* y;             // may be x
};

struct StandardizeGradArgs : Standardization {
  const void* dy;
  void* dx;       // may be dy
  void* dscale;   // optional, compute
  void* doffset;  // optional, compute
};

// The mean and the variance are those of each vector.
struct LayerNormArgs : StandardizeArgs {};
struct LayerNormGradArgs : StandardizeGradArgs {};

// The same about a mean of 0. There is no offset.
struct RmsNormArgs : StandardizeArgs {};
struct RmsNormGradArgs : StandardizeGradArgs {};

// The outer extent is `samples` times some positions. The mean and the variance are those of all
// of a sample's elements in a group of adjacent channels.
struct Groups {
  int64_t samples;
  int64_t groups;  // which divides the channels
};
struct GroupNormArgs : StandardizeArgs, Groups {};
struct GroupNormGradArgs : StandardizeGradArgs, Groups {};

inline std::array<Fill, 2> IfEmpty(const StandardizeGradArgs& args) {
  const DType dtype = ComputeType(args.dtype);
  return {Fill(args.dscale, dtype, args.extents.axis),
          Fill(args.doffset, dtype, args.extents.axis)};
}

}  // namespace normops

#endif  // NORMOPS_CORE_MOMENT_ARGS_H_
