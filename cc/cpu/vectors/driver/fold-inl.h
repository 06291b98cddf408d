// Sums and repetitions of short runs in padded scratch arrays, for the Packed traversal.
//
// All of them read and write whole SIMD vectors, and so run past the last element, by less than
// kFoldPadding. They depend on neither the op nor the storage type.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_FOLD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_FOLD_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_FOLD_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_FOLD_INL_H_
#endif

#include <algorithm>
#include <utility>

#include "cc/cpu/base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kFoldPadding = kMinRun * kMaxLanes;

// to[r] = the sum of from[r * length ...][: length]. Overwrites `from`.
template <class F>
HWY_NOINLINE void SumRuns(F* from, int64_t runs, int64_t length, F* HWY_RESTRICT to) {
  const Tag<F> d;
  if (length > 4) {
    // Shorten each run to one 128-bit block, in place.
    const hn::Full128<F> block;
    constexpr int64_t kBlock = hn::MaxLanes(block);
    const int64_t last = (length - 1) / kBlock * kBlock;
    const auto inside = hn::FirstN(block, length - last);
    for (int64_t r = 0; r < runs; ++r) {
      const F* run = from + r * length;
      auto sum =
          hn::Add(hn::LoadU(block, run), hn::IfThenElseZero(inside, hn::LoadU(block, run + last)));
      for (int64_t i = kBlock; i < last; i += kBlock) sum = hn::Add(sum, hn::LoadU(block, run + i));
      hn::StoreU(sum, block, from + r * kBlock);
    }
    length = kBlock;
  }
  for (int64_t r = 0; r < runs; r += kLanes<F>) {
    Vec<F> a, b, c, e;
    if (length == 4) {
      hn::LoadInterleaved4(d, from + 4 * r, a, b, c, e);
      a = hn::Add(hn::Add(a, b), hn::Add(c, e));
    } else if (length == 3) {
      hn::LoadInterleaved3(d, from + 3 * r, a, b, c);
      a = hn::Add(hn::Add(a, b), c);
    } else if (length == 2) {
      hn::LoadInterleaved2(d, from + 2 * r, a, b);
      a = hn::Add(a, b);
    } else {
      a = Load(from + r);
    }
    Store(a, to + r);
  }
}

// Rows of three or four, as of points, colours and quaternions, never go through scratch. So many
// SIMD vectors hold as many rows as one has lanes.
template <class F, int kLength>
class ShortRows {
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  HWY_INLINE static Vec<F> Sum(const Vecs<F, kLength>& v) {
    if constexpr (kLength == 3) {
      return SumTriples(v[0], v[1], v[2]);
    } else {
      return SumQuads(v[0], v[1], v[2], v[3]);
    }
  }

  // Each row's value, at the row's elements in one of the vectors.
  HWY_INLINE static Vec<F> Spread(Vec<F> values, int vector) {
    return Pick(values, [&](int i) { return (vector * L + i) / kLength; });
  }

 private:
  // As 3 and L have no common factor, no two vectors hold one coordinate in the same lane.
  HWY_INLINE static Vec<F> SumTriples(Vec<F> a, Vec<F> b, Vec<F> c) {
    const auto coordinate = [&](int k) HWY_ATTR {
      const auto lies_in = [&](int vector) HWY_ATTR {
        return hn::RebindMask(d, hn::Eq(Lanes([&](int i) { return (vector * L + i) % 3; }),
                                        Lanes([&](int) { return k; })));
      };
      const Vec<F> mixed = hn::IfThenElse(lies_in(0), a, hn::IfThenElse(lies_in(1), b, c));
      return Pick(mixed, [&](int row) { return (3 * row + k) % L; });
    };
    return hn::Add(hn::Add(coordinate(0), coordinate(1)), coordinate(2));
  }

  HWY_INLINE static Vec<F> SumQuads(Vec<F> a, Vec<F> b, Vec<F> c, Vec<F> e) {
    if constexpr (sizeof(F) == 4) {
      // A row is a 128-bit block, within which shuffles are cheap. One more puts the sums in order.
      const auto add = [](Vec<F> x, Vec<F> y) HWY_ATTR { return hn::PairwiseAdd128(d, x, y); };
      constexpr int kBlocks = L / 4;
      return Pick(add(add(a, b), add(c, e)),
                  [](int row) { return row % kBlocks * 4 + row / kBlocks; });
    } else {
      const auto add = [](Vec<F> x, Vec<F> y) HWY_ATTR {
        return hn::Add(hn::ConcatEven(d, y, x), hn::ConcatOdd(d, y, x));
      };
      return add(add(a, b), add(c, e));
    }
  }

  // These fold to constants.
  template <class Value>
  HWY_INLINE static auto Lanes(Value value) {
    HWY_ALIGN hwy::MakeSigned<F> lanes[L];
    HWY_UNROLL(16)
    for (int i = 0; i < L; ++i) lanes[i] = value(i);
    return hn::Load(hn::RebindToSigned<Tag<F>>(), lanes);
  }
  template <class Source>
  HWY_INLINE static Vec<F> Pick(Vec<F> v, Source source) {
    return hn::TableLookupLanes(v, hn::IndicesFromVec(d, Lanes(source)));
  }
};

// Adds the four quarters of each slab, the last ones padded with zeros to `quarter` elements.
template <class F>
HWY_INLINE void AddQuarters(const F* from, int64_t slabs, int64_t slab, int64_t quarter,
                            F* HWY_RESTRICT to) {
  const Tag<F> d;
  constexpr int64_t L = kLanes<F>;
  // Backwards, so that what a slab's last vector spills into the next slab is overwritten.
  for (int64_t i = (quarter - 1) / L * L; i >= 0; i -= L) {
    const auto add = [&](auto load) HWY_ATTR {
      for (int64_t s = 0; s < slabs; ++s) {
        const F* at = from + s * slab + i;
        Store(hn::Add(hn::Add(load(at, 0), load(at, 1)), hn::Add(load(at, 2), load(at, 3))),
              to + s * quarter + i);
      }
    };
    if (3 * quarter + i + L <= slab) {
      add([&](const F* at, int q) HWY_ATTR { return Load(at + q * quarter); });
    } else {
      hn::Mask<Tag<F>> inside[4];
      int64_t start[4];  // a quarter that is all padding may lie past the scratch
      for (int q = 0; q < 4; ++q) {
        inside[q] = hn::FirstN(d, std::clamp<int64_t>(slab - q * quarter - i, 0, L));
        start[q] = q * quarter < slab ? q * quarter : 0;
      }
      add([&](const F* at, int q)
              HWY_ATTR { return hn::IfThenElseZero(inside[q], Load(at + start[q])); });
    }
  }
}

// to[s][i] = the sum over r of from[s][r][i], added pairwise. Overwrites `from` and `spare`.
template <class F>
HWY_NOINLINE void SumAcrossRuns(F* from, int64_t slabs, int64_t runs, int64_t length, F* spare,
                                F* HWY_RESTRICT to) {
  if (runs == 1) return Convert(from, slabs * length, to);
  for (; runs > 1; runs = CeilDiv(runs, 4), std::swap(from, spare)) {
    AddQuarters(from, slabs, runs * length, CeilDiv(runs, 4) * length, runs > 4 ? spare : to);
  }
}

// The inverse of SumRuns: to[r * length + i] = from[r].
template <class F>
class RunFiller {
 public:
  explicit RunFiller(int64_t length) : length_(length) {
    for (int64_t lane = 0; lane < kLanes<F>; ++lane) {
      std::fill_n(lanes_ + lane * length, length, lane);
    }
  }

  HWY_NOINLINE void operator()(const F* from, int64_t runs, F* HWY_RESTRICT to) const {
    for (int64_t i = 0; i < length_ * kLanes<F>; i += kLanes<F>) {
      const auto lanes = hn::SetTableIndices(Tag<F>(), lanes_ + i);
      HWY_UNROLL(4)
      for (int64_t r = 0, length = length_; r < runs; r += kLanes<F>) {
        Store(hn::TableLookupLanes(Load(from + r), lanes), to + r * length + i);
      }
    }
  }

 private:
  int64_t length_;
  hwy::MakeSigned<F> lanes_[kMinRun * kLanes<F>];
};

// The inverse of SumAcrossRuns: to[s][r][i] = from[s][i].
template <class F>
HWY_NOINLINE void RepeatRuns(const F* from, int64_t slabs, int64_t runs, int64_t length,
                             F* HWY_RESTRICT to) {
  constexpr int64_t L = kLanes<F>;
  const int64_t slab = runs * length;
  if (length > L) {
    for (int64_t s = 0; s < slabs; ++s) {
      for (int64_t r = 0; r < slab; r += length) {
        for (int64_t i = 0; i < length; i += L) {
          Store(Load(from + s * length + i), to + s * slab + r + i);
        }
      }
    }
    return;
  }
  hwy::MakeSigned<F> cycle[L];
  for (int lane = 0, i = 0; lane < L; ++lane, i = i + 1 == length ? 0 : i + 1) cycle[lane] = i;
  const auto lanes = hn::SetTableIndices(Tag<F>(), cycle);
  const int64_t step = L - L % length;
  for (int64_t s = 0; s < slabs; ++s) {
    const Vec<F> repeated = hn::TableLookupLanes(Load(from + s * length), lanes);
    for (int64_t i = 0; i < slab; i += step) Store(repeated, to + s * slab + i);
  }
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_FOLD_INL_H_
