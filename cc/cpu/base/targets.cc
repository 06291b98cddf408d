// Which SIMD target runs.
//
// Highway's headers leave two functions to its compiled library. We define them here, because that
// library needs a newer libgcc than many systems have, and TensorFlow has symbols of the same
// names.
#include <atomic>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/base/targets.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

namespace normops::cpu::HWY_NAMESPACE {
const char* Name() { return hwy::TargetName(HWY_TARGET); }
}  // namespace normops::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace normops::cpu {
namespace {

HWY_EXPORT(Name);

std::atomic<int64_t> allowed_targets{-1};

// Each needs the features of its HWY_TARGET_STR, in hwy/ops/set_macros-inl.h.
int64_t ProcessorTargets() {
#if HWY_ARCH_X86
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool sse4 = HAS("ssse3") && HAS("sse4.1") && HAS("sse4.2") && HAS("pclmul") && HAS("aes");
  const bool avx2 = sse4 && HAS("avx2") && HAS("bmi") && HAS("bmi2") && HAS("fma") && HAS("f16c");
  const bool avx3 = avx2 && HAS("avx512f") && HAS("avx512cd") && HAS("avx512vl") &&
                    HAS("avx512dq") && HAS("avx512bw");
  const bool avx3_dl = avx3 && HAS("avx512vnni") && HAS("avx512vbmi") && HAS("avx512vbmi2") &&
                       HAS("avx512bitalg") && HAS("avx512vpopcntdq") && HAS("vpclmulqdq") &&
                       HAS("vaes") && HAS("gfni");
  const bool avx3_zen4 = avx3_dl && HAS("avx512bf16");
#undef HAS
  return HWY_SSE2 | sse4 * HWY_SSE4 | avx2 * HWY_AVX2 | avx3 * HWY_AVX3 | avx3_dl * HWY_AVX3_DL |
         avx3_zen4 * HWY_AVX3_ZEN4;
#else
  return HWY_STATIC_TARGET;
#endif
}

}  // namespace

extern "C" {

// Highway's name for the target in use, such as "AVX2".
const char* tf_normops_simd_target() { return HWY_DYNAMIC_DISPATCH(Name)(); }

// For tests: from now on, only the targets whose bits are set.
void tf_normops_allow_simd_targets(int64_t targets) {
  allowed_targets = targets;
  hwy::GetChosenTarget().DeInit();
}

}  // extern "C"

}  // namespace normops::cpu

int64_t hwy::SupportedTargets() {
  return normops::cpu::ProcessorTargets() & normops::cpu::allowed_targets;
}

hwy::ChosenTarget& hwy::GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}
#endif
