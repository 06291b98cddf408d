// The innermost piece of a matrix product, which a softmax spends nearly all its time in.
#ifndef NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_H_
#define NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_H_

#include <cstdint>

#include "cc/cpu/base/strided_matrix.h"

namespace normops::cpu {

// out = left x strip, plus what it was if `add`. A *strip* is a few SIMD vectors wide and
// contiguous, so that it stays in the first-level cache while all rows of `left` pass over it.
template <class F>
struct StripProduct {
  StridedMatrix<F> left;
  const F* strip;
  int64_t rows, depth, columns;
  F* out;
  int64_t out_stride;
  bool add;
};

// For operands in which each float holds a *pair* of bfloat16 values, neighbours along the depth.
using PairKernel = void (*)(const StripProduct<float>&);

// Null unless the processor has an instruction for that. Its SIMD vectors are those of AVX-512.
PairKernel BFloat16Kernel();

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SOFTMAX_STRIP_PRODUCT_H_
