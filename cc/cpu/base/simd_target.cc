#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/base/simd_target.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

namespace normops::cpu::HWY_NAMESPACE {
const char* Name() { return hwy::TargetName(HWY_TARGET); }
}  // namespace normops::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace normops::cpu {
HWY_EXPORT(Name);
const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(Name)(); }
}  // namespace normops::cpu
#endif
