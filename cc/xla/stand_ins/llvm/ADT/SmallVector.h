#ifndef NORMOPS_XLA_STAND_INS_SMALL_VECTOR_H_
#define NORMOPS_XLA_STAND_INS_SMALL_VECTOR_H_

#include <vector>

namespace llvm {
template <class T>
using SmallVector = std::vector<T>;
}

#endif  // NORMOPS_XLA_STAND_INS_SMALL_VECTOR_H_
