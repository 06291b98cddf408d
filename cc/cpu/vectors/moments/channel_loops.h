// The SIMD loops of group and batch normalisation. Each makes one pass over a block, with a few
// factors for each channel. They neither allocate nor thread.
//
//   d = x - pivot
//   z = d * slope + intercept
//   g = dy * activation'(z)
#ifndef NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_LOOPS_H_
#define NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_LOOPS_H_

#include <cstdint>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/vectors/driver/planes.h"

namespace normops::cpu {

// The factors of so many columns stay in the first-level cache.
inline constexpr int64_t kMaxBlockColumns = 1024 + kMaxLanes;
// Rows that a loop sums in registers before it adds to its sums in memory.
inline constexpr int64_t kRowsAtOnce = 4;

// A box of rows x channels x length.
struct Block {
  int64_t offset;  // of its first element
  int64_t rows, channels, length;
  int64_t row_stride, channel_stride;
  // With channels last, so many adjacent rows are taken as one, so that few channels still fill the
  // lanes. The factors are then repeated for each of those rows.
  int64_t rows_abreast;
};

enum Factor { kPivot, kSlope, kIntercept, kInverse, kProjection, kDrift, kFactorCount };

template <class F>
struct LoopOperands {
  const void* x;
  const void* dy;
  void* output;         // may be either input
  int64_t tensor_size;  // in elements
  Planes<F> factors;    // from the block's first channel on
};

// For one storage type and activation.
template <class F>
struct ChannelLoops {
  // It sets two sums for each channel.
  using Sum = void (*)(const LoopOperands<F>&, const Block&, Planes<double> sums);
  using Write = void (*)(const LoopOperands<F>&, const Block&);

  static ChannelLoops For(DType dtype, Activation activation);

  Sum sum_deviations;     // d, and d^2
  Sum sum_gradients;      // g, and g * d * inverse
  Write write_y;          // activation(z)
  Write write_direct_dx;  // g * slope
  Write write_dx;         // g * slope + drift - d * inverse * projection
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_LOOPS_H_
