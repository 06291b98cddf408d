// How the traversals fetch the full-size inputs of an op and store its outputs.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_TENSORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_TENSORS_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_TENSORS_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_TENSORS_INL_H_
#endif

#include <array>
#include <numeric>

#include "cc/cpu/base/counters.h"
#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/vectors/driver/planes.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <int kCount, class F>
HWY_INLINE Vecs<F, kCount> LoadPlanes(Planes<F> planes, int64_t i) {
  return Vecs<F, kCount>::Of([&](int k) HWY_ATTR { return Load(planes[k] + i); });
}

template <int kCount, class F>
HWY_INLINE void StorePlanes(const Vecs<F, kCount>& values, Planes<F> planes, int64_t i) {
  HWY_UNROLL(4)
  for (int k = 0; k < kCount; ++k) Store(values[k], planes[k] + i);
}

// What an op on storage type T gives for each SIMD vector of its inputs: a vector for each of its
// outputs, and then terms that are summed for each channel.
template <class T, int kOutputCount, int kTermCount = 0>
struct Outputs {
  using Stored = T;
  using Terms = Vecs<Compute<T>, kTermCount>;
  using Result = Vecs<Compute<T>, kOutputCount + kTermCount>;

  static constexpr int kOutputs = kOutputCount;
  static constexpr int kChannelTerms = kTermCount;
  static constexpr bool kOptionalOutputs = false;  // whether one may be null
};

template <class Op>
HWY_INLINE typename Op::Terms TermsOf(const typename Op::Result& result) {
  return Op::Terms::Of([&](int k) HWY_ATTR { return result[Op::kOutputs + k]; });
}

template <class Op>
class Tensors {
  using T = typename Op::Stored;
  using Result = typename Op::Result;
  static constexpr int64_t L = kLanes<typename Op::F>;
  static constexpr int64_t kLine = 64 / sizeof(T);
  // Set by timing the op together with a reader: below this, the next op loses more by fetching the
  // output from memory than streaming saves.
  static constexpr size_t kMinStreamedBytes = 24 << 20;
  static constexpr int kStreamBytes = 16;

 public:
  // Each has `size` elements. Any power of two that divides `grain` also divides every offset that
  // a whole SIMD vector will be stored at.
  Tensors(const Op& op, int64_t size, int64_t grain)
      : inputs_(op.inputs()), outputs_(op.outputs()) {
    streams_ =
        size * sizeof(T) >= kMinStreamedBytes && std::gcd(grain, L) * sizeof(T) % kStreamBytes == 0;
    for (const T* output : outputs_) {
      // An output that took over an input is in cache already.
      for (const T* input : inputs_) streams_ &= output != input;
      streams_ &= reinterpret_cast<uintptr_t>(output) % kStreamBytes == 0;
    }
    if (streams_) ++streamed_tasks;
  }

  // Both ask for four SIMD vectors. Reducing fetches inputs and writing outputs, so that memory is
  // busy in either phase.
  HWY_INLINE void PrefetchInputs(int64_t offset) const {
    HWY_UNROLL(2)
    for (const T* input : inputs_) PrefetchLines(input, offset);
  }
  HWY_INLINE void PrefetchOutputs(int64_t offset) const {
    if (streams_) return;
    HWY_UNROLL(2)
    for (const T* output : outputs_) {
      if (IsPresent(output)) PrefetchLines(output, offset);
    }
  }

  // Stores evaluate(i) for `count` elements from `offset` on, in whole SIMD vectors, and
  // calls add_terms(i, its channel terms). A ragged run ends with a vector that overlaps the one
  // before, whose terms are returned instead; other runs return zeros.
  template <class Evaluate, class AddTerms>
  HWY_INLINE auto WriteRun(int64_t offset, int64_t count, int64_t ahead, Evaluate evaluate,
                           AddTerms add_terms) const {
    const bool ragged = count % L != 0;
    // Evaluated first, because the output may be the input.
    const Result last = ragged ? evaluate(count - L) : Result::Zero();
    const auto write_two = [&](int64_t i) HWY_ATTR {
      const Result first = evaluate(i), second = evaluate(i + L);
      Store(offset + i, first, second);
      add_terms(i, TermsOf<Op>(first));
      add_terms(i + L, TermsOf<Op>(second));
    };
    int64_t i = 0;
    for (; i + 4 * L <= count; i += 4 * L) {
      PrefetchOutputs(offset + i + ahead);
      write_two(i);
      write_two(i + 2 * L);
    }
    for (; i + L <= count; i += L) {
      const Result result = evaluate(i);
      Store(Whole{offset + i}, result);
      add_terms(i, TermsOf<Op>(result));
    }
    if (ragged) Store(Whole{offset + count - L}, last);
    return TermsOf<Op>(last);
  }

  HWY_INLINE void Store(Partial at, const Result& result) const {
    ForOutputs([&](T* output, int k) HWY_ATTR { at.Store(result[k], output); });
  }
  HWY_INLINE void Store(Whole at, const Result& result) const {
    ForOutputs([&](T* output, int k) HWY_ATTR { Put(Narrow<T>(result[k]), output + at.offset); });
  }
  // Two adjacent vectors.
  HWY_INLINE void Store(int64_t offset, const Result& first, const Result& second) const {
    ForOutputs([&](T* output, int k) HWY_ATTR {
      if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
        Put(ToBFloat16(first[k], second[k]), output + offset);
      } else if (streams_) {
        Stream(Bytes(Narrow<T>(first[k])), output + offset);
        Stream(Bytes(Narrow<T>(second[k])), output + offset + L);
      } else {
        HWY_NAMESPACE::Store(first[k], output + offset);
        HWY_NAMESPACE::Store(second[k], output + offset + L);
      }
    });
  }

 private:
  HWY_INLINE static bool IsPresent(const T* output) { return !Op::kOptionalOutputs || output; }

  template <class Visitor>
  HWY_INLINE void ForOutputs(Visitor visit) const {
    HWY_UNROLL(2)
    for (int k = 0; k < Op::kOutputs; ++k) {
      if (IsPresent(outputs_[k])) visit(outputs_[k], k);
    }
  }

  HWY_INLINE static void PrefetchLines(const T* tensor, int64_t offset) {
    HWY_UNROLL(4)
    for (int64_t i = 0; i < 4 * L; i += kLine) Prefetch(tensor, offset + i);
  }

  template <class V>
  HWY_INLINE static auto Bytes(V v) {
    return hn::BitCast(hn::Repartition<uint8_t, hn::DFromV<V>>(), v);
  }

  template <class V>
  HWY_INLINE void Put(V v, T* to) const {
    if (streams_) return Stream(Bytes(v), to);
    hn::StoreU(Bytes(v), hn::DFromV<decltype(Bytes(v))>(), reinterpret_cast<uint8_t*>(to));
  }

  // Past the cache, which saves reading each line only to overwrite it. In pieces, since they must
  // be aligned to their size.
  template <class V>
  HWY_INLINE static void Stream(V bytes, T* to) {
    const hn::DFromV<V> d;
    if constexpr (hn::MaxLanes(d) == kStreamBytes) {
      hn::Stream(bytes, d, reinterpret_cast<uint8_t*>(to));
    } else if constexpr (hn::MaxLanes(d) > kStreamBytes) {
      const hn::Half<decltype(d)> half;
      Stream(hn::LowerHalf(half, bytes), to);
      Stream(hn::UpperHalf(half, bytes), to + hn::MaxLanes(half) / sizeof(T));
    }
  }

  decltype(std::declval<Op>().inputs()) inputs_;
  std::array<T*, Op::kOutputs> outputs_;
  bool streams_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_TENSORS_INL_H_
