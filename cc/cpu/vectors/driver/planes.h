// The small arrays that the steps of an op hand each other.
#ifndef NORMOPS_CPU_VECTORS_DRIVER_PLANES_H_
#define NORMOPS_CPU_VECTORS_DRIVER_PLANES_H_

#include <cstdint>

#include "cc/cpu/vectors/driver/plan.h"

namespace normops::cpu {

// A few values for each vector of a tile: planes[k][vector]. Each plane is padded, so that SIMD
// vectors may run past the last value.
template <class F>
struct Planes {
  static constexpr int64_t StrideFor(int64_t vectors) {
    return RoundUp(vectors, kMaxLanes) + kMaxLanes;
  }
  F* operator[](int plane) const { return data + plane * stride; }

  F* data;
  int64_t stride;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_DRIVER_PLANES_H_
