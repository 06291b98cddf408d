// The storage types, and the type each is computed in.
#ifndef NORMOPS_CORE_TYPES_H_
#define NORMOPS_CORE_TYPES_H_

#include <cstdint>
#include <limits>
#include <type_traits>

// Both mark a formula that the host and a GPU may call. The first is inlined. The second is called
// so seldom that it is kept out of line, where it costs its caller no registers.
#ifdef __CUDACC__
#define NORMOPS_HOST_DEVICE __host__ __device__ __forceinline__
#define NORMOPS_SLOW_PATH __host__ __device__ __attribute__((noinline))
#else
#define NORMOPS_HOST_DEVICE inline __attribute__((always_inline))
#define NORMOPS_SLOW_PATH __attribute__((noinline))
#endif

namespace normops {

enum class DType : int32_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A back end specialises this for a type that has no such cast.
template <class T>
NORMOPS_HOST_DEVICE Compute<T> Widened(T stored) {
  return Compute<T>(stored);
}

constexpr DType ComputeType(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr int64_t SizeOf(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Magnitudes from here on do not fit `dtype`.
constexpr double OverflowThreshold(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return 0x1.ffep15;
    case DType::kBFloat16:
      return 0x1.ffp127;
    case DType::kFloat32:
      return std::numeric_limits<float>::max();
    case DType::kFloat64:
      break;
  }
  return std::numeric_limits<double>::max();
}

// Calls `visit` with a value of the storage type. Each back end brings its own 16-bit types.
template <class Float16, class BFloat16, class Visitor>
auto VisitStorageType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      break;
  }
  return visit(double{});
}

// The same with a value of the type that `dtype` is computed in.
template <class Visitor>
auto VisitComputeType(DType dtype, Visitor visit) {
  return dtype == DType::kFloat64 ? visit(double{}) : visit(float{});
}

NORMOPS_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
NORMOPS_HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace normops

#endif  // NORMOPS_CORE_TYPES_H_
