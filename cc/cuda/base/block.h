// The threads of a block, as the host plans with them.
#ifndef NORMOPS_CUDA_BASE_BLOCK_H_
#define NORMOPS_CUDA_BASE_BLOCK_H_

#include <cstdint>

namespace normops::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;

constexpr int Log2(int power) { return power > 1 ? 1 + Log2(power / 2) : 0; }

// The smallest power of two that reaches `count`, but no more than `limit`.
constexpr int PowerOfTwo(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

// `size` threads of a block, each 2^shift from the next. The size is a power of two.
struct Team {
  static constexpr Team Adjacent(int size) { return {0, size}; }
  // Given a team of adjacent threads, the one that has a member in each such team.
  constexpr Team Across(int threads) const { return {Log2(size), threads / size}; }

  int shift, size;
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BASE_BLOCK_H_
