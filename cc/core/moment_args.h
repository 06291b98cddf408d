// What the normalisations by moments ask of a back end. See vector_args.h for the conventions.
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

// What is applied to y, before it is rounded to its type.
enum class Activation : int32_t { kNone, kRelu, kRelu6, kSilu, kHardSilu };

struct ActivatedArgs : StandardizeArgs {
  Activation activation;
};
struct ActivatedGradArgs : StandardizeGradArgs {
  const void* offset;  // compute; optional without an activation
  Activation activation;
};

// The outer extent is `samples` times some positions. The mean and the variance are those of all
// of a sample's elements in a group of adjacent channels.
struct Groups {
  int64_t samples;
  int64_t groups;  // which divides the channels
};
struct GroupNormArgs : ActivatedArgs, Groups {};
struct GroupNormGradArgs : ActivatedGradArgs, Groups {};

// The moments of all of each channel's elements. There is no scale.
struct BatchMomentsArgs : Standardization {
  void* mean;      // compute; one value a channel
  void* variance;  // the same
  // Compute. Two rows keep what those have lost to rounding or overflow: the exact mean less
  // `mean`, and 1 / sqrt(variance + epsilon).
  void* measured;
};

// As above. With `measured` they are those of x itself, and the gradient by x passes through them.
struct ChannelMoments {
  const void* mean;
  const void* variance;
  const void* measured;  // optional
};
struct BatchNormArgs : ActivatedArgs, ChannelMoments {};
struct BatchNormGradArgs : ActivatedGradArgs, ChannelMoments {
  void* dmean;      // optional, compute; zero with `measured`
  void* dvariance;  // the same
};

inline std::array<Fill, 3> IfEmpty(const BatchMomentsArgs& args) {
  const DType dtype = ComputeType(args.dtype);
  const int64_t channels = args.extents.axis;
  return {Fill(args.mean, dtype, channels), Fill(args.variance, dtype, channels),
          Fill(args.measured, dtype, 2 * channels)};
}

inline std::array<Fill, 2> IfEmpty(const StandardizeGradArgs& args) {
  const DType dtype = ComputeType(args.dtype);
  return {Fill(args.dscale, dtype, args.extents.axis),
          Fill(args.doffset, dtype, args.extents.axis)};
}

}  // namespace normops

#endif  // NORMOPS_CORE_MOMENT_ARGS_H_
