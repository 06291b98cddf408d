// Tiles of strided vectors, at least kMinRun side by side: each lane follows one column.
#if defined(NORMOPS_CPU_VECTORS_COLUMNS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_COLUMNS_INL_H_
#undef NORMOPS_CPU_VECTORS_COLUMNS_INL_H_
#else
#define NORMOPS_CPU_VECTORS_COLUMNS_INL_H_
#endif

#include <algorithm>

#include "cc/cpu/vectors/planes.h"
#include "cc/cpu/vectors/tensors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// As in Rows, a ragged run of columns ends with a SIMD vector that overlaps the one before.
template <class Op>
class Columns {
  using F = typename Op::F;
  using Sums = Vecs<F, Op::kSums>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Channels summed in registers. At a stride that is a power of two their cache lines, of two
  // inputs, all fall into one set, which has eight ways.
  static constexpr int64_t kDepth = 4;
  // Channels summed in F.
  static constexpr int64_t kBlock = Op::kChainLength * kDepth;

 public:
  Columns(const Op& op, const Plan& plan)
      : tensors_(op, plan, plan.extents.inner),
        stride_(plan.extents.inner),
        slab_(plan.extents.slab()) {
    assert(plan.extents.inner >= L && plan.At(0, 0).columns <= kMaxTileColumns);
  }

  HWY_INLINE void Reduce(const Op op, const Tile tile, Planes<F> sums) {
    const int64_t vecs = CeilDiv(tile.columns, L), last = tile.columns - L;
    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      for (int64_t v = 0; v < vecs; ++v) {
        recent_[v] = Sums::Zero();
        for (auto& total : totals_[v]) total.Clear();
      }
      for (int64_t c = 0; c < tile.channels;) {
        const int64_t end = std::min(c + kBlock, tile.channels);
        for (; c + kDepth <= end; c += kDepth) AddChannels<kDepth>(op, tile, slab, c);
        for (; c < end; ++c) AddChannels<1>(op, tile, slab, c);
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

  HWY_INLINE int64_t Write(const Op op, const Tile tile, Planes<F> factors, F* channel_sums) const {
    const Tensors<Op> tensors = tensors_;
    const auto* operand = op.ChannelOperand(tile);
    const int64_t stride = stride_;
    const auto fresh = hn::Not(hn::FirstN(d, L - tile.columns % L));

    for (int64_t slab = 0; slab < tile.slabs; ++slab) {
      const Planes<F> own{factors.data + slab * tile.columns, factors.stride};
      for (int64_t c = 0; c < tile.channels; ++c) {
        const int64_t offset = tile.offset + slab * slab_ + c * stride;
        const Vec<F> channel = Operand(operand, c);
        // Four chains, taken in turn, keep the rounding error of a wide tile within the contract.
        auto terms = Vecs<F, 4>::Zero();
        const Vec<F> last_terms = tensors.WriteRun(
            offset, tile.columns, 2 * stride,
            [&](int64_t i) HWY_ATTR {
              return op.Evaluate(Whole{offset + i}, channel, LoadPlanes<Op::kFactors>(own, i));
            },
            [&](int64_t, Vec<F> term)
                HWY_ATTR { terms = {terms[1], terms[2], terms[3], hn::Add(terms[0], term)}; });
        if (Op::kSumsChannels && channel_sums != nullptr) {
          const Vec<F> sum = hn::Add(hn::Add(terms[0], terms[1]), hn::Add(terms[2], terms[3]));
          channel_sums[c] += hn::ReduceSum(d, hn::Add(sum, hn::IfThenElseZero(fresh, last_terms)));
        }
      }
    }
    return tile.slabs;
  }

 private:
  template <int64_t kChannels>
  HWY_INLINE void AddChannels(const Op& op, const Tile& tile, int64_t slab, int64_t first) {
    const int64_t stride = stride_, offset = tile.offset + slab * slab_ + first * stride;
    Vecs<F, kChannels> operands;
    HWY_UNROLL(4)
    for (int c = 0; c < kChannels; ++c) operands[c] = Operand(op.ChannelOperand(tile), first + c);
    const auto add = [&](int64_t column, Sums& recent) HWY_ATTR {
      Sums partial = Sums::Zero();
      HWY_UNROLL(4)
      for (int c = 0; c < kChannels; ++c) {
        partial = op.Accumulate(Whole{offset + c * stride + column}, operands[c], partial);
      }
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kSums; ++k) recent[k] = hn::Add(recent[k], partial[k]);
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

  template <class T>
  HWY_INLINE static Vec<F> Operand(const T* operand, int64_t channel) {
    return Op::kReadsChannels ? Broadcast(operand + channel) : hn::Zero(d);
  }

  Tensors<Op> tensors_;
  int64_t stride_, slab_;
  Sums recent_[CeilDiv(kMaxTileColumns, L)];
  DoubleSum<F> totals_[CeilDiv(kMaxTileColumns, L)][Sums::kSize];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_COLUMNS_INL_H_
