// Vectors in the compute type, and their way to and from each storage type.
//
// Like every -inl.h file, this is compiled once for each SIMD target: Highway flips the guard.
#if defined(NORMOPS_CPU_BASE_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_BASE_SIMD_INL_H_
#undef NORMOPS_CPU_BASE_SIMD_INL_H_
#else
#define NORMOPS_CPU_BASE_SIMD_INL_H_
#endif

#include <cstdint>

#include "cc/core/types.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/scalar.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class F>
using Tag = hn::CappedTag<F, kMaxLanes>;
template <class F>
using Vec = hn::Vec<Tag<F>>;
template <class F>
constexpr int64_t kLanes = hn::MaxLanes(Tag<F>());

// A few vectors, passed in registers.
template <class F, int kCount>
struct Vecs {
  static constexpr int kSize = kCount > 0 ? kCount : 1;

  // Vector i is make(i).
  template <class Make>
  HWY_INLINE static Vecs Of(Make make) {
    Vecs vecs = Zero();
    HWY_UNROLL(12)
    for (int i = 0; i < kCount; ++i) vecs[i] = make(i);
    return vecs;
  }
  HWY_INLINE static Vecs Zero() {
    Vecs zero;
    HWY_UNROLL(12)
    for (int i = 0; i < kSize; ++i) zero[i] = hn::Zero(Tag<F>());
    return zero;
  }
  HWY_INLINE Vecs operator+(const Vecs& other) const {
    return Of([&](int i) HWY_ATTR { return hn::Add(at[i], other[i]); });
  }
  // Zero in the other lanes.
  HWY_INLINE Vecs Where(hn::Mask<Tag<F>> mask) const {
    return Of([&](int i) HWY_ATTR { return hn::IfThenElseZero(mask, at[i]); });
  }
  HWY_INLINE Vec<F>& operator[](int i) { return at[i]; }
  HWY_INLINE Vec<F> operator[](int i) const { return at[i]; }

  Vec<F> at[kSize];
};

template <class T>
using StorageTag = hn::Rebind<T, Tag<Compute<T>>>;

template <class T>
HWY_INLINE Vec<Compute<T>> Widen(hn::Vec<StorageTag<T>> stored) {
  if constexpr (sizeof(T) == 2) {
    return hn::PromoteTo(Tag<float>(), stored);
  } else {
    return stored;
  }
}

// To nearest even, like Highway's DemoteTo, in fewer steps: it rounds both vectors at once, as
// 16-bit halves. A NaN must be quiet, as every result of arithmetic is.
HWY_INLINE auto ToBFloat16(Vec<float> first, Vec<float> second) {
  const hn::Repartition<uint64_t, Tag<float>> d64;
  const hn::Repartition<uint16_t, Tag<float>> d16;
  const hn::Repartition<int16_t, Tag<float>> signed16;
  const auto lows_then_highs = hn::Dup128VecFromValues(
      hn::Repartition<uint8_t, Tag<float>>(), 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const auto sorted = [&](Vec<float> v) HWY_ATTR {
    return hn::BitCast(d64, hn::TableLookupBytes(hn::BitCast(d64, v), lows_then_highs));
  };
  const auto low = hn::BitCast(d16, hn::ConcatEven(d64, sorted(second), sorted(first)));
  const auto high = hn::BitCast(d16, hn::ConcatOdd(d64, sorted(second), sorted(first)));
  const auto one = hn::Set(d16, 1);
  const auto past_half = hn::SaturatedSub(hn::Or(low, hn::And(high, one)), hn::Set(d16, 0x8000));
  const auto carry = hn::BitCast(signed16, hn::Min(past_half, one));
  // The saturation and the maximum keep a NaN of either sign from wrapping around to zero.
  return hn::Max(high, hn::BitCast(d16, hn::SaturatedAdd(hn::BitCast(signed16, high), carry)));
}

template <class T>
HWY_INLINE hn::Vec<StorageTag<T>> Narrow(Vec<Compute<T>> v) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    return hn::BitCast(StorageTag<T>(), hn::LowerHalf(ToBFloat16(v, v)));
  } else if constexpr (sizeof(T) == 2) {
    return hn::DemoteTo(StorageTag<T>(), v);
  } else {
    return v;
  }
}

template <class T>
HWY_INLINE Vec<Compute<T>> Load(const T* from) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    // One shuffle, where PromoteTo takes a slower one and a shift. Index 0x80 gives zero.
    const hn::Repartition<uint8_t, Tag<float>> d8;
    alignas(32) static constexpr uint32_t kBytes[] = {0x01008080, 0x03028080, 0x05048080,
                                                      0x07068080, 0x09088080, 0x0B0A8080,
                                                      0x0D0C8080, 0x0F0E8080};
    const auto bytes = hn::Load(hn::RebindToUnsigned<Tag<float>>(), kBytes);
    const auto both_halves = hn::LoadDup128(d8, reinterpret_cast<const uint8_t*>(from));
    return hn::BitCast(Tag<float>(), hn::TableLookupBytesOr0(both_halves, hn::BitCast(d8, bytes)));
  }
#endif
  return Widen<T>(hn::LoadU(StorageTag<T>(), from));
}

template <class T>
HWY_INLINE void Store(Vec<Compute<T>> v, T* to) {
  hn::StoreU(Narrow<T>(v), StorageTag<T>(), to);
}

template <class T>
HWY_INLINE Vec<Compute<T>> Broadcast(const T* from) {
  return Widen<T>(hn::Set(StorageTag<T>(), *from));
}

template <class F>
HWY_INLINE void AddTo(F* sums, Vec<F> terms) {
  Store(hn::Add(Load(sums), terms), sums);
}

// Where in the tensors an op reads and writes: a whole vector's worth of elements.
struct Whole {
  template <class T>
  HWY_INLINE Vec<Compute<T>> Load(const T* tensor) const {
    return HWY_NAMESPACE::Load(tensor + offset);
  }
  template <class T>
  HWY_INLINE void Store(Vec<Compute<T>> v, T* tensor) const {
    HWY_NAMESPACE::Store(v, tensor + offset);
  }

  int64_t offset;
};

// The same for fewer elements. No memory past them is touched, and the other lanes read as zero.
struct Partial {
  template <class T>
  HWY_INLINE Vec<Compute<T>> Load(const T* tensor) const {
    return Widen<T>(hn::LoadN(StorageTag<T>(), tensor + offset, count));
  }
  template <class T>
  HWY_INLINE void Store(Vec<Compute<T>> v, T* tensor) const {
    hn::StoreN(Narrow<T>(v), StorageTag<T>(), tensor + offset, count);
  }

  int64_t offset, count;
};

// Calls visit(at, i) for the elements from offset + i on, until `count` are covered.
template <class F, class Visitor>
HWY_INLINE void ForEachVec(int64_t offset, int64_t count, Visitor visit) {
  int64_t i = 0;
  for (; i + kLanes<F> <= count; i += kLanes<F>) visit(Whole{offset + i}, i);
  if (i < count) visit(Partial{offset + i, count - i}, i);
}

template <class From, class To>
HWY_NOINLINE void Convert(const From* from, int64_t count, To* to) {
  ForEachVec<Compute<From>>(0, count,
                            [=](auto at, int64_t) HWY_ATTR { at.Store(at.Load(from), to); });
}

// May point past the tensor's end, so the address is not formed as a pointer into it.
template <class T>
HWY_INLINE void Prefetch(const T* tensor, int64_t offset) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tensor) + offset * sizeof(T)));
}

// Sums in double precision, lane by lane. Short sums in F are added to one, so that the rounding
// error of a long sum is that of a short one.
template <class F>
class DoubleSum {
 public:
  HWY_INLINE void Add(Vec<F> v) {
    if constexpr (kHalves == 1) {
      halves_[0] = hn::Add(halves_[0], v);
    } else {
      halves_[0] = hn::Add(halves_[0], hn::PromoteLowerTo(D(), v));
      halves_[1] = hn::Add(halves_[1], hn::PromoteUpperTo(D(), v));
    }
  }

  HWY_INLINE void Clear() {
    halves_[0] = hn::Zero(D());
    halves_[kHalves - 1] = hn::Zero(D());
  }

  HWY_INLINE Vec<F> Lanes() const {
    if constexpr (kHalves == 1) {
      return halves_[0];
    } else {
      const hn::Half<Tag<F>> half;
      return hn::Combine(Tag<F>(), hn::DemoteTo(half, halves_[1]), hn::DemoteTo(half, halves_[0]));
    }
  }

  HWY_INLINE F Total() const {
    return hn::ReduceSum(D(),
                         kHalves == 1 ? halves_[0] : hn::Add(halves_[0], halves_[kHalves - 1]));
  }

 private:
  using D = hn::Repartition<double, Tag<F>>;
  static constexpr int kHalves = sizeof(double) / sizeof(F);

  hn::Vec<D> halves_[kHalves];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_BASE_SIMD_INL_H_
