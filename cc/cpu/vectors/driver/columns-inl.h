// Tiles of strided vectors, at least kMinRun side by side: each lane follows one column.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_COLUMNS_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_COLUMNS_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_COLUMNS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/vectors/driver/planes.h"
#include "cc/cpu/vectors/driver/tensors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// As in Rows, a ragged run of columns ends with a SIMD vector that overlaps the one before.
template <class Op>
class Columns {
  using F = typename Op::F;
  using Sums = Vecs<F, Op::kSums>;
  using Terms = typename Op::Terms;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Channels summed in registers. At a stride that is a power of two their cache lines, of two
  // inputs, all fall into one set, which has eight ways.
  static constexpr int64_t kDepth = 4;
  // Channels summed in F.
  static constexpr int64_t kBlock = Op::kChainLength * kDepth;

 public:
  Columns(const Op& op, const Plan& plan)
      : tensors_(op, plan.extents.size(), plan.extents.inner),
        stride_(plan.extents.inner),
        slab_(plan.extents.slab()) {
    assert(plan.extents.inner >= L && plan.At(0, 0).columns <= kMaxTileColumns);
  }

  HWY_INLINE void Reduce(const Op op, const Tile tile, const F* pivots, Planes<F> sums) {
    const int64_t vecs = CeilDiv(tile.columns, L), last = tile.columns - L;
    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      for (int64_t v = 0; v < vecs; ++v) {
        recent_[v] = Sums::Zero();
        for (auto& total : totals_[v]) total.Clear();
      }
      const F* const own_pivots = pivots + slab * tile.columns;
      for (int64_t c = 0; c < tile.channels;) {
        const int64_t end = std::min(c + kBlock, tile.channels);
        for (; c + kDepth <= end; c += kDepth) AddChannels<kDepth>(op, tile, slab, c, own_pivots);
        for (; c < end; ++c) AddChannels<1>(op, tile, slab, c, own_pivots);
        for (int64_t v = 0; v < vecs; ++v) {
          HWY_UNROLL(4)
          for (int k = 0; k < Op::kSums; ++k) totals_[v][k].Add(recent_[v][k]);
          recent_[v] = Sums::Zero();
        }
      }
      for (int64_t v = 0; v < vecs; ++v) {
        const int64_t vector = slab * tile.columns + std::min(v * L, last);
        HWY_UNROLL(4)
        for (int k = 0; k < Op::kSums; ++k) Store(totals_[v][k].Lanes(), sums[k] + vector);
      }
    }
  }

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors,
                           Planes<F> channel_sums) const {
    const Tensors<Op> tensors = tensors_;
    const auto operands = op.ChannelOperands(tile);
    const int64_t stride = stride_;
    const auto fresh = hn::Not(hn::FirstN(d, L - tile.columns % L));

    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      const Planes<F> own{factors.data + slab * tile.columns, factors.stride};
      for (int64_t c = 0; c < tile.channels; ++c) {
        const int64_t offset = tile.offset + slab * slab_ + c * stride;
        const auto channel = ChannelAt(operands, c);
        const auto evaluate = [&](int64_t i) HWY_ATTR {
          return op.Evaluate(Whole{offset + i}, channel, LoadPlanes<Op::kFactors>(own, i));
        };
        // Four chains, taken in turn, keep the rounding error of a wide tile within the contract.
        Terms first = Terms::Zero(), second = first, third = first, fourth = first;
        const auto add_terms = [&](int64_t, const Terms& terms) HWY_ATTR {
          const Terms sum = first + terms;
          first = second;
          second = third;
          third = fourth;
          fourth = sum;
        };
        const Terms last = tensors.WriteRun(offset, tile.columns, 2 * stride, evaluate, add_terms);
        if (channel_sums.data == nullptr) continue;
        const Terms sums = (first + second) + (third + fourth) + last.Where(fresh);
        HWY_UNROLL(2)
        for (int k = 0; k < Op::kChannelTerms; ++k) channel_sums[k][c] += hn::ReduceSum(d, sums[k]);
      }
    }
    return tile.slabs;
  }

 private:
  template <int64_t kChannels>
  HWY_INLINE void AddChannels(const Op& op, const Tile& tile, int64_t slab, int64_t first,
                              const F* pivots) {
    const int64_t stride = stride_, offset = tile.offset + slab * slab_ + first * stride;
    typename Op::Channel channels[kChannels];
    HWY_UNROLL(4)
    for (int c = 0; c < kChannels; ++c)
      channels[c] = ChannelAt(op.ChannelOperands(tile), first + c);
    const auto add = [&](int64_t column, Sums& recent) HWY_ATTR {
      const Vec<F> pivot = Op::kPivots ? Load(pivots + column) : hn::Zero(d);
      Sums partial = Sums::Zero();
      HWY_UNROLL(4)
      for (int c = 0; c < kChannels; ++c) {
        partial = op.Accumulate(Whole{offset + c * stride + column}, channels[c], pivot, partial);
      }
      recent = recent + partial;
    };
    Sums* recent = recent_;
    int64_t column = 0;
    const Tensors<Op> tensors = tensors_;
    for (; column + 4 * L <= tile.columns; column += 4 * L) {
      HWY_UNROLL(4)
      for (int i = 0; i < 4; ++i) {
        // The next channels begin far away, where the processor would not look by itself.
        tensors.PrefetchInputs(offset + (kDepth + i) * stride + column);
        add(column + i * L, *recent++);
      }
    }
    for (; column + L <= tile.columns; column += L) add(column, *recent++);
    if (column < tile.columns) add(tile.columns - L, *recent);
  }

  template <class Operands>
  HWY_INLINE static auto ChannelAt(const Operands& operands, int64_t channel) {
    return Op::Channel::Of([&](int k) HWY_ATTR { return Broadcast(operands[k] + channel); });
  }

  Tensors<Op> tensors_;
  int64_t stride_, slab_;
  Sums recent_[CeilDiv(kMaxTileColumns, L)];
  DoubleSum<F> totals_[CeilDiv(kMaxTileColumns, L)][Sums::kSize];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_COLUMNS_INL_H_
