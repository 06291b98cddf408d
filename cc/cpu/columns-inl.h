// Tiles of strided vectors, at least kMinRun side by side: each lane follows one column.
#if defined(NORMOPS_CPU_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_COLUMNS_INL_H_
#undef NORMOPS_CPU_COLUMNS_INL_H_
#else
#define NORMOPS_CPU_COLUMNS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/planes.h"
#include "cc/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// As in Rows, a ragged run of columns ends with a SIMD vector that overlaps the one before.
template <class Op>
class Columns {
  using F = typename Op::F;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Channels summed in registers at a time, and how far the prefetches run ahead.
  static constexpr int64_t kDepth = 8;

 public:
  explicit Columns(const Plan& plan) : stride_(plan.extents.inner), slab_(plan.extents.slab()) {}

  HWY_INLINE void Reduce(const Op op, const Tile tile, Planes<F> sums) {
    const auto* operand = op.ChannelOperand(tile);
    const int64_t stride = stride_, vecs = CeilDiv(tile.columns, L), last = tile.columns - L;

    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      for (int64_t v = 0; v < vecs; ++v) {
        for (auto& total : totals_[v]) total.Clear();
      }
      const auto add_channels = [&](int64_t first, const int64_t depth) HWY_ATTR {
        const int64_t offset = tile.offset + slab * slab_ + first * stride;
        for (int64_t v = 0; v < vecs; ++v) {
          auto partial = Vecs<F, Op::kSums>::Zero();
          int64_t at = offset + std::min(v * L, last);
          HWY_UNROLL(4)
          for (int64_t c = 0; c < depth; ++c, at += stride) {
            op.Prefetch(at + kDepth * stride);
            partial = op.Accumulate(Whole{at}, Operand(operand, first + c), partial);
          }
          HWY_UNROLL(4)
          for (int k = 0; k < Op::kSums; ++k) totals_[v][k].Add(partial[k]);
        }
      };
      for (int64_t c = 0; c < tile.channels; c += kDepth)
        add_channels(c, std::min(kDepth, tile.channels - c));

      for (int64_t v = 0; v < vecs; ++v) {
        const int64_t vector = slab * tile.columns + std::min(v * L, last);
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) Store(totals_[v][k].Lanes(), sums[k] + vector);
      }
    }
  }

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors, F* channel_sums) const {
    const auto* operand = op.ChannelOperand(tile);
    const int64_t stride = stride_, last = tile.columns - L;
    const auto fresh = hn::Not(hn::FirstN(d, RoundUp(tile.columns, L) - tile.columns));
    const bool sums_channels = Op::kSumsChannels && channel_sums != nullptr;

    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      for (int64_t c = 0; c < tile.channels; ++c) {
        const int64_t offset = tile.offset + slab * slab_ + c * stride;
        const Vec<F> channel = Operand(operand, c);
        const auto evaluate = [&](int64_t column) HWY_ATTR {
          const auto factor = LoadPlanes<Op::kFactors>(factors, slab * tile.columns + column);
          return op.Evaluate(Whole{offset + column}, channel, factor);
        };
        // Evaluated first, because the output may be the input.
        const auto last_result = evaluate(last);
        Vec<F> terms = hn::IfThenElseZero(fresh, op.ChannelTerm(last_result));
        for (int64_t column = 0; column < last; column += L) {
          op.PrefetchOutput(offset + column + 2 * stride);
          const auto result = evaluate(column);
          op.Store(Whole{offset + column}, result);
          if (sums_channels) terms = hn::Add(terms, op.ChannelTerm(result));
        }
        op.Store(Whole{offset + last}, last_result);
        if (sums_channels) channel_sums[c] += hn::ReduceSum(d, terms);
      }
    }
    return tile.slabs;
  }

 private:
  template <class T>
  HWY_INLINE static Vec<F> Operand(const T* operand, int64_t channel) {
    return Op::kReadsChannels ? Broadcast(operand + channel) : hn::Zero(d);
  }

  int64_t stride_, slab_;
  WideSum<F> totals_[CeilDiv(kMaxTileColumns, L)][Op::kSums > 0 ? Op::kSums : 1];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_COLUMNS_INL_H_
