// The StripProduct of bfloat16 pairs.

// This file alone gains from AVX3_ZEN4, which is Highway's name for AVX-512 with the bfloat16 dot
// instruction. Intel's processors that have it run that target too.
#ifdef NORMOPS_UNUSED_TARGETS
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS ((NORMOPS_UNUSED_TARGETS & ~HWY_AVX3_ZEN4) | HWY_AVX3_DL)
#endif

#include "cc/cpu/softmax/strip_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/softmax/bfloat16_kernel.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/softmax/strip_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

#if HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16
struct PairProduct {
  HWY_INLINE static Vec<float> AddTo(Vec<float> sum, Vec<float> a, Vec<float> b) {
    const hn::Repartition<hwy::bfloat16_t, Tag<float>> halves;
    Vec<float> unused = sum;  // only an emulation of the instruction needs a second sum
    return hn::ReorderWidenMulAccumulate(Tag<float>(), hn::BitCast(halves, a),
                                         hn::BitCast(halves, b), sum, unused);
  }
};

PairKernel KernelOfTarget() { return MultiplyStrip<PairProduct, float>; }
#else
PairKernel KernelOfTarget() { return nullptr; }
#endif

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(KernelOfTarget);
PairKernel BFloat16Kernel() { return HWY_DYNAMIC_DISPATCH(KernelOfTarget)(); }

}  // namespace normops::cpu
#endif
