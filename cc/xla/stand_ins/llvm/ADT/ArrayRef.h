#ifndef NORMOPS_XLA_STAND_INS_ARRAY_REF_H_
#define NORMOPS_XLA_STAND_INS_ARRAY_REF_H_

#include "absl/types/span.h"

namespace llvm {
template <class T>
using ArrayRef = absl::Span<const T>;
}

#endif  // NORMOPS_XLA_STAND_INS_ARRAY_REF_H_
