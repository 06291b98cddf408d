// Tiles whose runs are too short to fill SIMD vectors: short rows, or few columns.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_PACKED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_PACKED_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_PACKED_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_PACKED_INL_H_
#endif

#include <algorithm>
#include <numeric>

#include "cc/cpu/vectors/driver/fold-inl.h"
#include "cc/cpu/vectors/driver/planes.h"
#include "cc/cpu/vectors/driver/tensors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Such a tile is contiguous, so the op runs over it as one flat array with every lane in use. Its
// terms go to scratch and are folded into sums there; its factors are spread out there beforehand.
// A slab too long for the scratch is taken in chunks of channels.
template <class Op>
class Packed {
  using F = typename Op::F;
  using Sums = Vecs<F, Op::kSums>;
  using Terms = typename Op::Terms;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr int64_t kStride = kPackedElements + kFoldPadding;
  static constexpr int kPlanes =
      std::max(Op::kSums + Op::kPivots, Op::kFactors + Op::kChannelTerms);

 public:
  Packed(const Op& op, const Plan& plan)
      : tensors_(op, plan.extents.size(), plan.grain()),
        axis_(plan.extents.axis),
        inner_(plan.extents.inner),
        chunk_(plan.extents.slab() <= kPackedElements
                   ? plan.extents.axis
                   : kPackedElements / inner_ / kMaxLanes * kMaxLanes),
        fill_runs_(inner_ == 1 ? plan.extents.axis : inner_) {
    assert(inner_ < kMinRun && chunk_ * inner_ <= kPackedElements);
  }

  HWY_INLINE void Reduce(const Op op, const Tile tile, const F* pivots, Planes<F> sums) {
    const Tensors<Op> tensors = tensors_;
    if (HasShortRows(tile, 3)) return ReduceShortRows<3>(op, tile, pivots, sums);
    if (HasShortRows(tile, 4)) return ReduceShortRows<4>(op, tile, pivots, sums);
    const Planes<F> terms{planes_, kStride};
    F* const spread_pivots = terms[Op::kSums];
    if constexpr (Op::kPivots) SpreadOverVectors(pivots, tile, spread_pivots);
    double totals[Op::kSums][kMinRun];
    for (int64_t first = 0; first < tile.channels; first += chunk_) {
      const int64_t channels = std::min(chunk_, tile.channels - first);
      SpreadOperands(op, tile, first, channels);
      const int64_t offset = tile.offset + first * inner_, count = tile.slabs * channels * inner_;
      const auto take_terms = [&](auto at, int64_t i) HWY_ATTR {
        const Vec<F> pivot = Op::kPivots ? Load(spread_pivots + i) : hn::Zero(d);
        StorePlanes(op.Accumulate(at, ChannelAt(i), pivot, Sums::Zero()), terms, i);
      };
      int64_t done = 0;
      for (; done + 4 * L <= count; done += 4 * L) {
        tensors.PrefetchInputs(offset + done + count);
        HWY_UNROLL(4)
        for (int i = 0; i < 4; ++i) take_terms(Whole{offset + done + i * L}, done + i * L);
      }
      ForEachVec<F>(offset + done, count - done,
                    [&](auto at, int64_t i) HWY_ATTR { take_terms(at, done + i); });
      for (int k = 0; k < Op::kSums; ++k) {
        if (inner_ == 1) {
          SumRuns(terms[k], tile.slabs, channels, sums[k]);
        } else {
          SumAcrossRuns(terms[k], tile.slabs, channels, inner_, spare_, sums[k]);
        }
        if (tile.channels <= chunk_) continue;
        for (int64_t i = 0; i < inner_; ++i) {
          sums[k][i] = totals[k][i] = (first == 0 ? 0 : totals[k][i]) + sums[k][i];
        }
      }
    }
  }

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors,
                           Planes<F> channel_sums) {
    const Tensors<Op> tensors = tensors_;
    if (HasShortRows(tile, 3)) return WriteShortRows<3>(op, tile, factors, channel_sums);
    if (HasShortRows(tile, 4)) return WriteShortRows<4>(op, tile, factors, channel_sums);
    const Planes<F> spread{planes_, kStride};
    for (int k = 0; k < Op::kFactors; ++k) SpreadOverVectors(factors[k], tile, spread[k]);
    const Planes<F> terms{spread[Op::kFactors], kStride};
    const int64_t ahead = tile.slabs * std::min(chunk_, tile.channels) * inner_;

    for (int64_t first = 0; first < tile.channels; first += chunk_) {
      const int64_t channels = std::min(chunk_, tile.channels - first);
      SpreadOperands(op, tile, first, channels);
      const int64_t offset = tile.offset + first * inner_, count = tile.slabs * channels * inner_;
      const auto evaluate = [&](auto at, int64_t i) HWY_ATTR {
        return op.Evaluate(at, ChannelAt(i), LoadPlanes<Op::kFactors>(spread, i));
      };
      const auto keep_terms = [&](int64_t i, const Terms& found)
                                  HWY_ATTR { StorePlanes(found, terms, i); };
      const int64_t whole = count - count % L;
      tensors.WriteRun(
          offset, whole, ahead, [&](int64_t i) HWY_ATTR { return evaluate(Whole{offset + i}, i); },
          keep_terms);
      if (whole < count) {
        const Partial rest{offset + whole, count - whole};
        const auto result = evaluate(rest, whole);
        tensors.Store(rest, result);
        keep_terms(whole, TermsOf<Op>(result));
      }
      AddChannelTerms(terms, tile.slabs, channels, channel_sums, first);
    }
    return 1;
  }

 private:
  // All tiles of rows of that length do, but for a ragged last one.
  bool HasShortRows(const Tile& tile, int length) const {
    return inner_ == 1 && axis_ == length && tile.slabs % (2 * L) == 0;
  }

  template <int kLength>
  HWY_INLINE void ReduceShortRows(const Op op, const Tile tile, const F* pivots, Planes<F> sums) {
    using Fold = ShortRows<F, kLength>;
    const Tensors<Op> tensors = tensors_;
    SpreadOperands(op, tile, 0, kLength);
    for (int64_t row = 0; row < tile.slabs; row += L) {
      const int64_t offset = tile.offset + kLength * row;
      tensors.PrefetchInputs(offset + kLength * tile.slabs);
      Sums terms[kLength];
      HWY_UNROLL(4)
      for (int v = 0; v < kLength; ++v) {
        const Vec<F> pivot = Op::kPivots ? Fold::Spread(Load(pivots + row), v) : hn::Zero(d);
        terms[v] = op.Accumulate(Whole{offset + v * L}, ChannelAt(v * L), pivot, Sums::Zero());
      }
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) {
        const auto plane = Vecs<F, kLength>::Of([&](int v) HWY_ATTR { return terms[v][k]; });
        Store(Fold::Sum(plane), sums[k] + row);
      }
    }
  }

  template <int kLength>
  HWY_INLINE int64_t WriteShortRows(const Op op, const Tile tile, Planes<F> factors,
                                    Planes<F> channel_sums) {
    // Vectors are stored in pairs, so an odd length takes twice the rows at a time.
    constexpr int kVectors = std::lcm(kLength, 2);
    const Tensors<Op> tensors = tensors_;
    SpreadOperands(op, tile, 0, kLength);
    Terms terms[kLength];
    HWY_UNROLL(4)
    for (Terms& sum : terms) sum = Terms::Zero();
    for (int64_t row = 0; row < tile.slabs; row += kVectors / kLength * L) {
      const int64_t offset = tile.offset + kLength * row;
      const auto evaluate = [&](int v) HWY_ATTR {
        const int phase = v % kLength;
        const auto spread = Vecs<F, Op::kFactors>::Of([&](int k) HWY_ATTR {
          return ShortRows<F, kLength>::Spread(Load(factors[k] + row + v / kLength * L), phase);
        });
        const auto result = op.Evaluate(Whole{offset + v * L}, ChannelAt(phase * L), spread);
        terms[phase] = terms[phase] + TermsOf<Op>(result);
        return result;
      };
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; v += 2) {
        if (v != 2) tensors.PrefetchOutputs(offset + v * L + kLength * tile.slabs);
        const auto first = evaluate(v), second = evaluate(v + 1);
        tensors.Store(offset + v * L, first, second);
      }
    }
    const Planes<F> stored_terms{planes_, kStride};
    HWY_UNROLL(4)
    for (int v = 0; v < kLength; ++v) StorePlanes(terms[v], stored_terms, v * L);
    AddChannelTerms(stored_terms, L, kLength, channel_sums, 0);
    return 1;
  }

  // Gives each element of a chunk the value of its vector.
  void SpreadOverVectors(const F* values, const Tile& tile, F* to) const {
    if (inner_ == 1) return fill_runs_(values, tile.slabs, to);
    RepeatRuns(values, tile.slabs, std::min(chunk_, tile.channels), inner_, to);
  }

  // Gives each element of a chunk the operands of its channel, for ChannelAt.
  void SpreadOperands(const Op& op, const Tile& tile, int64_t first, int64_t channels) {
    if constexpr (Op::kChannelOperands > 0) {
      const auto sources = op.ChannelOperands(tile);
      const bool are_spread =
          sources[0] + first == operand_source_ && tile.slabs * channels <= operand_channels_;
      if (are_spread) return;
      for (int k = 0; k < Op::kChannelOperands; ++k) {
        F* const one_slab = tile.slabs == 1 ? operands_[k] : slab_;
        Convert(sources[k] + first, channels, inner_ == 1 ? one_slab : spare_);
        if (inner_ > 1) fill_runs_(spare_, channels, one_slab);
        if (tile.slabs > 1) RepeatRuns(one_slab, 1, tile.slabs, channels * inner_, operands_[k]);
      }
      operand_source_ = sources[0] + first;
      operand_channels_ = tile.slabs * channels;
    }
  }

  HWY_INLINE auto ChannelAt(int64_t i) const {
    return Op::Channel::Of([&](int k) HWY_ATTR { return Load(operands_[k] + i); });
  }

  void AddChannelTerms(Planes<F> terms, int64_t slabs, int64_t channels, Planes<F> channel_sums,
                       int64_t first) {
    if (channel_sums.data == nullptr) return;
    for (int k = 0; k < Op::kChannelTerms; ++k) {
      SumAcrossRuns(terms[k], 1, slabs, channels * inner_, spare_, slab_);
      SumRuns(slab_, channels, inner_, spare_);
      for (int64_t c = 0; c < channels; ++c) channel_sums[k][first + c] += spare_[c];
    }
  }

  const Tensors<Op> tensors_;
  const int64_t axis_, inner_, chunk_;
  const RunFiller<F> fill_runs_;
  const void* operand_source_ = nullptr;
  int64_t operand_channels_ = 0;
  HWY_ALIGN F planes_[kPlanes * kStride];
  HWY_ALIGN F operands_[Op::Channel::kSize][kStride];
  HWY_ALIGN F slab_[kStride];
  HWY_ALIGN F spare_[kStride];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_PACKED_INL_H_
