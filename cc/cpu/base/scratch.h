// Working memory for SIMD loops.
#ifndef NORMOPS_CPU_BASE_SCRATCH_H_
#define NORMOPS_CPU_BASE_SCRATCH_H_

#include <cstddef>
#include <new>
#include <vector>

namespace normops::cpu {

// Aligns to a cache line and leaves new elements uninitialised. Unlike Highway's allocator, it
// throws when memory runs out.
template <class T>
struct ScratchAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* data, size_t) { operator delete(data, kAlignment); }
  void construct(T*) {}
  bool operator==(ScratchAllocator) const { return true; }
  bool operator!=(ScratchAllocator) const { return false; }
};

template <class T>
using Scratch = std::vector<T, ScratchAllocator<T>>;

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_SCRATCH_H_
