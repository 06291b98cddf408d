// Tiles of contiguous vectors, each at least kMinRun long: the lanes run along a row.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_ROWS_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_ROWS_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_ROWS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/vectors/driver/planes.h"
#include "cc/cpu/vectors/driver/tensors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A ragged row ends with a whole SIMD vector that overlaps the one before: masked loads and stores
// are slow on many processors, and absent for 16-bit lanes.
template <class Op>
class Rows {
  using F = typename Op::F;
  using Sums = Vecs<F, Op::kSums>;
  using Terms = typename Op::Terms;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Independent chains hide the latency of an addition; short ones bound the rounding error.
  static constexpr int kChains = Op::kSums == 1 ? 4 : 2;
  static constexpr int64_t kBlock = Op::kChainLength * kChains * L;

 public:
  Rows(const Op& op, const Plan& plan)
      : tensors_(op, plan.extents.size(), plan.extents.axis), stride_(plan.extents.axis) {
    assert(plan.extents.inner == 1 && plan.segments.size(0) >= L);
  }

  HWY_INLINE void Reduce(const Op op, const Tile tile, const F* pivots, Planes<F> sums) const {
    const Tensors<Op> tensors = tensors_;
    const auto operands = op.ChannelOperands(tile);
    const int64_t whole = tile.channels - tile.channels % L, ahead = Ahead(tile);
    const auto fresh = FreshLanes(tile);

    for (int64_t row = 0, offset = tile.offset; row < tile.slabs; ++row, offset += stride_) {
      const Vec<F> pivot = Op::kPivots ? hn::Set(d, pivots[row]) : hn::Zero(d);
      const auto add = [&](int64_t c, Sums to) HWY_ATTR {
        return op.Accumulate(Whole{offset + c}, ChannelAt(operands, c), pivot, to);
      };
      const auto sum_block = [&](int64_t c, int64_t end) HWY_ATTR {
        // Named one by one: GCC keeps an array of them in memory.
        Sums first = Sums::Zero(), second = first, third = first, fourth = first;
        if (end == whole && whole < tile.channels) {
          second = add(tile.channels - L, Sums::Zero()).Where(fresh);
        }
        for (; c + 4 * L <= end; c += 4 * L) {
          tensors.PrefetchInputs(offset + c + ahead);
          first = add(c, first);
          second = add(c + L, second);
          if constexpr (kChains == 4) {
            third = add(c + 2 * L, third);
            fourth = add(c + 3 * L, fourth);
          } else {
            first = add(c + 2 * L, first);
            second = add(c + 3 * L, second);
          }
        }
        for (; c < end; c += L) first = add(c, first);
        return kChains == 4 ? (first + second) + (third + fourth) : first + second;
      };
      if (whole <= kBlock) {
        const Sums lanes = sum_block(0, whole);
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) sums[k][row] = hn::ReduceSum(d, lanes[k]);
        continue;
      }
      DoubleSum<F> totals[Op::kSums];
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) totals[k].Clear();
      for (int64_t c = 0; c < whole; c += kBlock) {
        const Sums lanes = sum_block(c, std::min(c + kBlock, whole));
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) totals[k].Add(lanes[k]);
      }
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) sums[k][row] = totals[k].Total();
    }
  }

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors,
                           Planes<F> channel_sums) const {
    const Tensors<Op> tensors = tensors_;
    const auto operands = op.ChannelOperands(tile);
    const int64_t last = tile.channels - L, ahead = Ahead(tile);
    const auto add_terms = [&](int64_t c, const Terms& terms) HWY_ATTR {
      if (channel_sums.data == nullptr) return;
      StorePlanes(LoadPlanes<Op::kChannelTerms>(channel_sums, c) + terms, channel_sums, c);
    };
    Terms last_terms = Terms::Zero();

    for (int64_t row = 0, offset = tile.offset; row < tile.slabs; ++row, offset += stride_) {
      const auto factor =
          Vecs<F, Op::kFactors>::Of([&](int k) HWY_ATTR { return hn::Set(d, factors[k][row]); });
      const auto evaluate = [&](int64_t c) HWY_ATTR {
        return op.Evaluate(Whole{offset + c}, ChannelAt(operands, c), factor);
      };
      last_terms = last_terms + tensors.WriteRun(offset, tile.channels, ahead, evaluate, add_terms);
    }
    add_terms(last, last_terms.Where(FreshLanes(tile)));
    return tile.slabs;
  }

 private:
  // To the next tile, or for long rows as far as the first-level cache has room for.
  int64_t Ahead(const Tile& tile) const {
    return std::min<int64_t>(tile.slabs * stride_, kRowTileBytes / sizeof(typename Op::Stored));
  }

  // The lanes of a row's last SIMD vector that the one before has not covered.
  HWY_INLINE static auto FreshLanes(const Tile& tile) {
    return hn::Not(hn::FirstN(d, L - tile.channels % L));
  }

  template <class Operands>
  HWY_INLINE static auto ChannelAt(const Operands& operands, int64_t channel) {
    return Op::Channel::Of([&](int k) HWY_ATTR { return Load(operands[k] + channel); });
  }

  Tensors<Op> tensors_;
  int64_t stride_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_ROWS_INL_H_
