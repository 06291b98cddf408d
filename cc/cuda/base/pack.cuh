// Adjacent elements that move in one load or store.
#ifndef NORMOPS_CUDA_BASE_PACK_CUH_
#define NORMOPS_CUDA_BASE_PACK_CUH_

#include <cstring>

#include "cc/cuda/base/team.cuh"

namespace normops::cuda {

// Makes the compiler work out again what it has derived from `word`, and not keep it in registers.
template <class Word>
__device__ __forceinline__ void Forget(Word& word) {
  asm volatile("" : "+r"(word));
}

// 16-bit elements stay two to a word. Given an array of them, the compiler takes a register for
// each, and waits for one load to unpack it before it issues the next.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  using F = Compute<T>;
  static constexpr bool kPaired = sizeof(T) == 2 && kCount > 1;
  static constexpr int kWords = kPaired ? kCount / 2 : kCount;

  __device__ __forceinline__ static Pack Rounded(const Values<F, kCount>& values) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (!kPaired) {
        pack.words[w] = T(values[w]);
      } else if constexpr (std::is_same_v<T, __half>) {
        pack.words[w] = Bits(__floats2half2_rn(values[2 * w], values[2 * w + 1]));
      } else {
        pack.words[w] = Bits(__floats2bfloat162_rn(values[2 * w], values[2 * w + 1]));
      }
    }
    return pack;
  }

  __device__ __forceinline__ F operator[](int i) const {
    if constexpr (!kPaired) {
      return F(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return F(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
  }

  __device__ __forceinline__ void ForgetUnpacked() {
    if constexpr (kPaired) {
#pragma unroll
      for (uint32_t& word : words) Forget(word);
    }
  }

  std::conditional_t<kPaired, uint32_t, T> words[kWords];

 private:
  template <class Pair>
  __device__ __forceinline__ static uint32_t Bits(Pair pair) {
    uint32_t bits;
    std::memcpy(&bits, &pair, sizeof bits);
    return bits;
  }
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_BASE_PACK_CUH_
