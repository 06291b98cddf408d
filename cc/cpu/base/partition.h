// Ranges of indices.
#ifndef NORMOPS_CPU_BASE_PARTITION_H_
#define NORMOPS_CPU_BASE_PARTITION_H_

#include <algorithm>
#include <cassert>
#include <cstdint>

#include "cc/core/types.h"

namespace normops::cpu {

// SIMD vectors are capped at this many lanes, so a range that begins at a multiple of it begins at
// a whole vector on every target.
inline constexpr int64_t kMaxLanes = 16;

struct Range {
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

// [0, size) in nearly equal parts of at most `limit` + `step`, which begin at multiples of `step`.
class Partition {
 public:
  Partition() = default;
  Partition(int64_t size, int64_t limit, int64_t step)
      : size_(size),
        step_(step),
        parts_(std::max<int64_t>(1, CeilDiv(size / step, limit / step))),
        steps_(size / step / parts_),
        longer_parts_(size / step % parts_) {
    assert(size >= 0 && 0 < step && step <= limit);
  }

  int64_t parts() const { return parts_; }
  int64_t begin(int64_t part) const {
    return part == parts_ ? size_ : step_ * (steps_ * part + std::min(part, longer_parts_));
  }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
  Range operator[](int64_t part) const { return {begin(part), begin(part + 1)}; }
  int64_t max_size() const { return std::max(size(0), size(parts_ - 1)); }

 private:
  int64_t size_, step_, parts_, steps_, longer_parts_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_PARTITION_H_
