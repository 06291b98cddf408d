// A matrix that may be read either way round.
#ifndef NORMOPS_CPU_BASE_STRIDED_MATRIX_H_
#define NORMOPS_CPU_BASE_STRIDED_MATRIX_H_

#include <cstdint>

namespace normops::cpu {

template <class F>
struct StridedMatrix {
  const F* data;
  int64_t row_step, column_step;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_STRIDED_MATRIX_H_
