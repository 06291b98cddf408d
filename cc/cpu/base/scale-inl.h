// The last step of a loss's gradient op, whose forward op has done the work.
#if defined(NORMOPS_CPU_BASE_SCALE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_BASE_SCALE_INL_H_
#undef NORMOPS_CPU_BASE_SCALE_INL_H_
#else
#define NORMOPS_CPU_BASE_SCALE_INL_H_
#endif

#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// From the compute type to T. `to` may be null, or `from` itself.
template <class T>
HWY_NOINLINE void ScaleInto(const void* from, Compute<T> factor, int64_t count, void* to,
                            const ThreadPool& pool) {
  using F = Compute<T>;
  if (to == nullptr) return;
  const Partition parts(count, 64 << 10, kMaxLanes);
  ParallelFor(pool, pool.threads, parts.parts(), [&](int64_t part) HWY_ATTR {
    ForEachVec<F>(parts.begin(part), parts.size(part), [=](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Mul(at.Load(static_cast<const F*>(from)), hn::Set(Tag<F>(), factor)),
               static_cast<T*>(to));
    });
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_BASE_SCALE_INL_H_
