// Single elements of each storage type.
#ifndef NORMOPS_CPU_BASE_SCALAR_H_
#define NORMOPS_CPU_BASE_SCALAR_H_

#include "cc/core/types.h"
#include "hwy/base.h"

namespace normops {

template <>
NORMOPS_HOST_DEVICE float Widened(hwy::float16_t stored) {
  return hwy::F32FromF16(stored);
}
template <>
NORMOPS_HOST_DEVICE float Widened(hwy::bfloat16_t stored) {
  return hwy::F32FromBF16(stored);
}

}  // namespace normops

namespace normops::cpu {

// More digits than the compute type F, and the range to hold any square of it.
template <class F>
using Wide = std::conditional_t<std::is_same_v<F, float>, double, long double>;

template <class Visitor>
auto VisitType(DType dtype, Visitor visit) {
  return VisitStorageType<hwy::float16_t, hwy::bfloat16_t>(dtype, visit);
}

template <class T>
Compute<T> LoadScalar(const void* tensor, int64_t i) {
  return Widened(static_cast<const T*>(tensor)[i]);
}

template <class T>
void StoreScalar(double value, void* tensor, int64_t i) {
  static_cast<T*>(tensor)[i] = hwy::ConvertScalarTo<T>(static_cast<Compute<T>>(value));
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_SCALAR_H_
