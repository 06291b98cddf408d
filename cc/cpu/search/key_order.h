// The order in which a search visits its blocks of keys.
#ifndef NORMOPS_CPU_SEARCH_KEY_ORDER_H_
#define NORMOPS_CPU_SEARCH_KEY_ORDER_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/base/partition.h"

namespace normops::cpu {

// Calls visit(block) once for each block of `size` keys.
//
// A search is fast once it has seen some good keys, since it can then rule out most others. But a
// catalogue often drifts, so that in the order of adding each key is better than all before it. So
// both ends come first, and then the middle, the quarters, the eighths, and so on.
template <class Visitor>
void ForEachBlockSpreadOut(Range keys, int64_t size, Visitor visit) {
  const auto visit_block = [&](int64_t block) {
    const int64_t begin = keys.begin + block * size;
    visit(Range{begin, std::min(begin + size, keys.end)});
  };
  const int64_t last = CeilDiv(keys.size(), size) - 1;
  if (last >= 0) visit_block(0);
  if (last >= 1) visit_block(last);
  int64_t stride = 1;
  while (stride < last) stride *= 2;
  for (; stride >= 2; stride /= 2) {
    for (int64_t block = stride / 2; block < last; block += stride) visit_block(block);
  }
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_KEY_ORDER_H_
