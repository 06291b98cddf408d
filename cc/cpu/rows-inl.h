// Tiles of contiguous vectors, each at least kMinRun long: the lanes run along a row.
#if defined(NORMOPS_CPU_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_ROWS_INL_H_
#undef NORMOPS_CPU_ROWS_INL_H_
#else
#define NORMOPS_CPU_ROWS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/planes.h"
#include "cc/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A ragged row ends with a whole SIMD vector that overlaps the one before: masked loads and stores
// are slow on many processors, and absent for 16-bit lanes.
template <class Op>
class Rows {
  using F = typename Op::F;
  using Sums = Vecs<F, Op::kSums>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  explicit Rows(const Plan& plan) : stride_(plan.extents.axis) {}

  HWY_INLINE void Reduce(const Op op, const Tile tile, Planes<F> sums) const {
    // Independent chains hide the latency of an addition; short ones bound the rounding error.
    constexpr int kChains = Op::kSums == 1 ? 4 : 2;
    constexpr int64_t kBlock = 8 * kChains * L;
    const auto* operand = op.ChannelOperand(tile);
    const int64_t whole = tile.channels - tile.channels % L;
    const auto fresh = FreshLanes(tile);

    for (int64_t row = 0; row < tile.slabs; ++row) {
      const int64_t offset = tile.offset + row * stride_;
      const auto add = [&](int64_t c, Sums to) HWY_ATTR {
        return op.Accumulate(Whole{offset + c}, Operand(operand, c), to);
      };
      WideSum<F> totals[Op::kSums];
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) totals[k].Clear();
      for (int64_t c = 0; c < whole;) {
        const int64_t end = std::min(c + kBlock, whole);
        // Named one by one: GCC keeps an array of them in memory.
        Sums first = Sums::Zero(), second = first, third = first, fourth = first;
        if (end == whole && whole < tile.channels) {
          const Sums last = add(tile.channels - L, Sums::Zero());
          HWY_UNROLL(4)
          for (int k = 0; k < Op::kSums; ++k) second[k] = hn::IfThenElseZero(fresh, last[k]);
        }
        for (; c + kChains * L <= end; c += kChains * L) {
          first = add(c, first);
          second = add(c + L, second);
          if constexpr (kChains == 4) {
            third = add(c + 2 * L, third);
            fourth = add(c + 3 * L, fourth);
          }
        }
        for (; c < end; c += L) first = add(c, first);
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) {
          const Vec<F> sum = hn::Add(first[k], second[k]);
          totals[k].Add(kChains == 4 ? hn::Add(sum, hn::Add(third[k], fourth[k])) : sum);
        }
      }
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) sums[k][row] = totals[k].Total();
    }
  }

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors, F* channel_sums) const {
    const auto* operand = op.ChannelOperand(tile);
    const int64_t last = tile.channels - L;
    // The next tile, or for long rows as far ahead as the first-level cache has room for.
    const int64_t ahead = std::min<int64_t>(tile.slabs * stride_, 4096);
    const bool sums_channels = Op::kSumsChannels && channel_sums != nullptr;
    Vec<F> last_terms = hn::Zero(d);

    for (int64_t row = 0; row < tile.slabs; ++row) {
      const int64_t offset = tile.offset + row * stride_;
      Vecs<F, Op::kFactors> factor;
      HWY_UNROLL(12)
      for (int k = 0; k < Op::kFactors; ++k) factor[k] = hn::Set(d, factors[k][row]);
      // Evaluated first, because the output may be the input.
      const auto last_result = op.Evaluate(Whole{offset + last}, Operand(operand, last), factor);
      HWY_UNROLL(2)
      for (int64_t c = 0; c < last; c += L) {
        op.Prefetch(offset + c + ahead);
        op.PrefetchOutput(offset + c + ahead);
        const auto result = op.Evaluate(Whole{offset + c}, Operand(operand, c), factor);
        op.Store(Whole{offset + c}, result);
        if (sums_channels) AddTo(channel_sums + c, op.ChannelTerm(result));
      }
      op.Store(Whole{offset + last}, last_result);
      if (sums_channels) last_terms = hn::Add(last_terms, op.ChannelTerm(last_result));
    }
    if (sums_channels) AddTo(channel_sums + last, hn::IfThenElseZero(FreshLanes(tile), last_terms));
    return tile.slabs;
  }

 private:
  // The lanes of a row's last SIMD vector that the one before has not covered.
  HWY_INLINE static auto FreshLanes(const Tile& tile) {
    return hn::Not(hn::FirstN(d, RoundUp(tile.channels, L) - tile.channels));
  }

  template <class T>
  HWY_INLINE static Vec<F> Operand(const T* operand, int64_t channel) {
    return Op::kReadsChannels ? Load(operand + channel) : hn::Zero(d);
  }

  int64_t stride_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_ROWS_INL_H_
