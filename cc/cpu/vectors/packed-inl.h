// Tiles whose runs are too short to fill SIMD vectors: short rows, or few columns.
#if defined(NORMOPS_CPU_VECTORS_PACKED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_PACKED_INL_H_
#undef NORMOPS_CPU_VECTORS_PACKED_INL_H_
#else
#define NORMOPS_CPU_VECTORS_PACKED_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/vectors/fold-inl.h"
#include "cc/cpu/vectors/planes.h"
#include "cc/cpu/vectors/tensors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Such a tile is contiguous, so the op runs over it as one flat array with every lane in use. Its
// terms go to scratch and are folded into sums there; its factors are spread out there beforehand.
// A slab too long for the scratch is taken in chunks of channels.
template <class Op>
class Packed {
  using F = typename Op::F;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr int64_t kStride = kPackedElements + kFoldPadding;
  static constexpr int kPlanes = std::max(Op::kSums, Op::kFactors + 1);

 public:
  Packed(const Op& op, const Plan& plan)
      : tensors_(op, plan, plan.grain()),
        axis_(plan.extents.axis),
        inner_(plan.extents.inner),
        chunk_(plan.extents.slab() <= kPackedElements
                   ? plan.extents.axis
                   : kPackedElements / inner_ / kMaxLanes * kMaxLanes),
        fill_runs_(inner_ == 1 ? plan.extents.axis : inner_) {
    assert(inner_ < kMinRun && chunk_ * inner_ <= kPackedElements);
  }

  HWY_INLINE void Reduce(const Op op, const Tile tile, Planes<F> sums) {
    const Tensors<Op> tensors = tensors_;
    if (HasTriples(tile)) return ReduceTriples(op, tile, sums);
    const Planes<F> terms{planes_, kStride};
    double totals[Op::kSums][kMinRun];
    for (int64_t first = 0; first < tile.channels; first += chunk_) {
      const int64_t channels = std::min(chunk_, tile.channels - first);
      const F* operand = SpreadOperand(op, tile, first, channels);
      const int64_t offset = tile.offset + first * inner_, count = tile.slabs * channels * inner_;
      const auto take_terms = [&](auto at, int64_t i) HWY_ATTR {
        const auto term = op.Accumulate(at, Operand(operand, i), Vecs<F, Op::kSums>::Zero());
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) Store(term[k], terms[k] + i);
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

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors, F* channel_sums) {
    const Tensors<Op> tensors = tensors_;
    if (HasTriples(tile)) return WriteTriples(op, tile, factors, channel_sums);
    const Planes<F> spread{planes_, kStride};
    for (int k = 0; k < Op::kFactors; ++k) {
      if (inner_ == 1) {
        fill_runs_(factors[k], tile.slabs, spread[k]);
      } else {
        RepeatRuns(factors[k], tile.slabs, std::min(chunk_, tile.channels), inner_, spread[k]);
      }
    }
    F* const terms = spread[Op::kFactors];
    const bool sums_channels = Op::kSumsChannels && channel_sums != nullptr;
    const int64_t ahead = tile.slabs * std::min(chunk_, tile.channels) * inner_;

    for (int64_t first = 0; first < tile.channels; first += chunk_) {
      const int64_t channels = std::min(chunk_, tile.channels - first);
      const F* operand = SpreadOperand(op, tile, first, channels);
      const int64_t offset = tile.offset + first * inner_, count = tile.slabs * channels * inner_;
      const auto evaluate = [&](auto at, int64_t i) HWY_ATTR {
        return op.Evaluate(at, Operand(operand, i), LoadPlanes<Op::kFactors>(spread, i));
      };
      const auto keep_term = [&](int64_t i, Vec<F> term) HWY_ATTR {
        if (Op::kSumsChannels) Store(term, terms + i);
      };
      const int64_t whole = count - count % L;
      tensors.WriteRun(
          offset, whole, ahead, [&](int64_t i) HWY_ATTR { return evaluate(Whole{offset + i}, i); },
          keep_term);
      if (whole < count) {
        const Partial rest{offset + whole, count - whole};
        const auto result = evaluate(rest, whole);
        tensors.Store(rest, result);
        keep_term(whole, result[result.kSize - 1]);
      }
      if (sums_channels) AddChannelTerms(terms, tile.slabs, channels, channel_sums + first);
    }
    return 1;
  }

 private:
  // All tiles of rows of three do, but for a ragged last one.
  bool HasTriples(const Tile& tile) const {
    return inner_ == 1 && axis_ == 3 && tile.slabs % (2 * L) == 0;
  }

  HWY_INLINE void ReduceTriples(const Op op, const Tile tile, Planes<F> sums) {
    const Tensors<Op> tensors = tensors_;
    const F* operand = SpreadOperand(op, tile, 0, 3);
    for (int64_t row = 0; row < tile.slabs; row += L) {
      const int64_t offset = tile.offset + 3 * row;
      tensors.PrefetchInputs(offset + 3 * tile.slabs);
      const auto terms = [&](int64_t i) HWY_ATTR {
        return op.Accumulate(Whole{offset + i}, Operand(operand, i), Vecs<F, Op::kSums>::Zero());
      };
      const auto a = terms(0), b = terms(L), c = terms(2 * L);
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) Store(Triples<F>::Sum(a[k], b[k], c[k]), sums[k] + row);
    }
  }

  HWY_INLINE int64_t WriteTriples(const Op op, const Tile tile, Planes<F> factors,
                                  F* channel_sums) {
    const Tensors<Op> tensors = tensors_;
    const F* operand = SpreadOperand(op, tile, 0, 3);
    auto terms = Vecs<F, 3>::Zero();
    // Six vectors at a time, since they are stored in pairs.
    for (int64_t row = 0; row < tile.slabs; row += 2 * L) {
      const int64_t offset = tile.offset + 3 * row;
      const auto evaluate = [&](int v) HWY_ATTR {
        auto spread = LoadPlanes<Op::kFactors>(factors, row + v / 3 * L);
        HWY_UNROLL(12)
        for (int k = 0; k < Op::kFactors; ++k) spread[k] = Triples<F>::Spread(spread[k], v % 3);
        const auto result = op.Evaluate(Whole{offset + v * L}, Operand(operand, v % 3 * L), spread);
        if (Op::kSumsChannels) terms[v % 3] = hn::Add(terms[v % 3], result[result.kSize - 1]);
        return result;
      };
      HWY_UNROLL(3)
      for (int v = 0; v < 6; v += 2) {
        if (v != 2) tensors.PrefetchOutputs(offset + v * L + 3 * tile.slabs);
        const auto first = evaluate(v), second = evaluate(v + 1);
        tensors.Store(offset + v * L, first, second);
      }
    }
    if (Op::kSumsChannels && channel_sums != nullptr) {
      HWY_UNROLL(3)
      for (int v = 0; v < 3; ++v) Store(terms[v], planes_ + v * L);
      AddChannelTerms(planes_, L, 3, channel_sums);
    }
    return 1;
  }

  // The op's channel operand, with a value for each element of the chunk.
  const F* SpreadOperand(const Op& op, const Tile& tile, int64_t first, int64_t channels) {
    if constexpr (Op::kReadsChannels) {
      const auto* source = op.ChannelOperand(tile) + first;
      if (source != operand_source_ || tile.slabs * channels > operand_channels_) {
        F* const one_slab = tile.slabs == 1 ? operand_ : slab_;
        Convert(source, channels, inner_ == 1 ? one_slab : spare_);
        if (inner_ > 1) fill_runs_(spare_, channels, one_slab);
        if (tile.slabs > 1) RepeatRuns(one_slab, 1, tile.slabs, channels * inner_, operand_);
        operand_source_ = source;
        operand_channels_ = tile.slabs * channels;
      }
    }
    return operand_;
  }

  HWY_INLINE static Vec<F> Operand(const F* operand, int64_t i) {
    return Op::kReadsChannels ? Load(operand + i) : hn::Zero(d);
  }

  void AddChannelTerms(F* terms, int64_t slabs, int64_t channels, F* channel_sums) {
    SumAcrossRuns(terms, 1, slabs, channels * inner_, spare_, slab_);
    SumRuns(slab_, channels, inner_, spare_);
    for (int64_t c = 0; c < channels; ++c) channel_sums[c] += spare_[c];
  }

  const Tensors<Op> tensors_;
  const int64_t axis_, inner_, chunk_;
  const RunFiller<F> fill_runs_;
  const void* operand_source_ = nullptr;
  int64_t operand_channels_ = 0;
  HWY_ALIGN F planes_[kPlanes * kStride];
  HWY_ALIGN F operand_[kStride];
  HWY_ALIGN F slab_[kStride];
  HWY_ALIGN F spare_[kStride];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_PACKED_INL_H_
