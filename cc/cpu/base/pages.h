// Large outputs are often fresh memory, whose page faults cost more than the op itself.
#ifndef NORMOPS_CPU_BASE_PAGES_H_
#define NORMOPS_CPU_BASE_PAGES_H_

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace normops::cpu {

// Asks for the whole 2 MiB pages inside a buffer that is about to be written in full, so no memory
// is wasted. It is only advice, and NumPy gives the same: a refusal changes nothing but speed.
inline void PreferHugePages(void* data, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage,
                  end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_PAGES_H_
