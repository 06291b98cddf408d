// Walks a block for a *pass*, which is a small policy over storage type T. One that sums has
// Accumulate(at, factors, sums) -> sums, and one that writes has Evaluate(at, factors).
//
// With channels last the lanes run across the channels. Otherwise they run along each channel.
#if defined(NORMOPS_CPU_VECTORS_MOMENTS_BLOCKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_MOMENTS_BLOCKS_INL_H_
#undef NORMOPS_CPU_VECTORS_MOMENTS_BLOCKS_INL_H_
#else
#define NORMOPS_CPU_VECTORS_MOMENTS_BLOCKS_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "cc/cpu/vectors/driver/tensors-inl.h"
#include "cc/cpu/vectors/moments/channel_loops.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A pass need not use them all. The compiler then drops their loads.
template <class F>
using Factors = Vecs<F, kFactorCount>;
template <class F>
using TwoSums = Vecs<F, 2>;

template <class F>
HWY_INLINE Factors<F> BroadcastFactors(Planes<F> factors, int64_t channel) {
  return Factors<F>::Of([&](int k) HWY_ATTR { return Broadcast(factors[k] + channel); });
}

// A block with its channels last, as rows that each hold several of its own.
struct WideRows {
  explicit WideRows(const Block& block)
      : count(block.rows / block.rows_abreast),
        columns(block.channels * block.rows_abreast),
        stride(block.row_stride * block.rows_abreast),
        last_columns(block.rows % block.rows_abreast * block.channels) {
    assert(block.channel_stride == 1 && columns <= kMaxBlockColumns);
  }

  int64_t count, columns, stride;
  int64_t last_columns;  // of one more row, which holds those that are left over
};

// Terms gather in F for kChain steps, and then move to double.
template <class Pass>
class BlockSum {
  using F = typename Pass::F;
  using Sums = TwoSums<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr int64_t kChain = 16;

 public:
  HWY_FLATTEN static void Run(const LoopOperands<F>& operands, const Block& block,
                              Planes<double> sums) {
    for (int k = 0; k < 2; ++k) std::fill_n(sums[k], block.channels, 0);
    const Pass pass(operands);
    if (block.channel_stride == 1) return Across(pass, operands.factors, block, sums);
    int64_t row = 0;
    for (; row + kRowsAtOnce <= block.rows; row += kRowsAtOnce) {
      Along<kRowsAtOnce>(pass, operands.factors, block, row, sums);
    }
    for (; row < block.rows; ++row) Along<1>(pass, operands.factors, block, row, sums);
  }

 private:
  HWY_INLINE static void Across(const Pass pass, Planes<F> factors, const Block& block,
                                Planes<double> sums) {
    const WideRows rows(block);
    HWY_ALIGN F storage[2 * kMaxBlockColumns];
    const Planes<F> recent{storage, kMaxBlockColumns};
    const auto add = [&](auto count, int64_t row, int64_t columns) HWY_ATTR {
      ForEachVec<F>(block.offset + row * rows.stride, columns, [&](auto at, int64_t i) HWY_ATTR {
        constexpr int kRows = decltype(count)::value;
        const Factors<F> f = LoadPlanes<kFactorCount>(factors, i);
        const Sums terms = Step<kRows>(pass, at, rows.stride, kRows * rows.stride, f);
        StorePlanes(LoadPlanes<2>(recent, i) + terms, recent, i);
      });
    };
    const int64_t all_rows = rows.count + (rows.last_columns > 0);
    for (int64_t row = 0; row < all_rows;) {
      for (int64_t i = 0; i < rows.columns; i += L) StorePlanes(Sums::Zero(), recent, i);
      const int64_t end = std::min(row + kChain * kRowsAtOnce, all_rows);
      for (; row + kRowsAtOnce <= std::min(end, rows.count); row += kRowsAtOnce) {
        add(std::integral_constant<int, kRowsAtOnce>(), row, rows.columns);
      }
      for (; row < end; ++row) {
        const int64_t columns = row < rows.count ? rows.columns : rows.last_columns;
        add(std::integral_constant<int, 1>(), row, columns);
      }
      AddColumns(recent, block, sums);
    }
  }

  HWY_NOINLINE static void AddColumns(Planes<F> columns, const Block& block, Planes<double> sums) {
    const int64_t channels = block.channels;
    for (int k = 0; k < 2; ++k) {
      for (int64_t row = 0; row < block.rows_abreast; ++row) {
        const F* const from = columns[k] + row * channels;
        double* const to = sums[k];
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) to[c] += from[c];
      }
    }
  }

  // Over kRows rows. A single one takes as many vectors at a step instead.
  template <int kRows>
  HWY_INLINE static void Along(const Pass pass, Planes<F> factors, const Block& block, int64_t row,
                               Planes<double> sums) {
    constexpr int64_t kStep = kRowsAtOnce / kRows * L;
    const int64_t length = block.length, stride = block.row_stride;
    // Several rows are as many streams from memory, so each need not be fetched as far ahead.
    constexpr int64_t kAheadBytes = kRows == 1 ? 4 << 10 : 512;
    const int64_t whole = length - length % L, ahead = kAheadBytes / sizeof(typename Pass::Stored);
    for (int64_t c = 0; c < block.channels; ++c) {
      const int64_t offset = block.offset + row * stride + c * block.channel_stride;
      const Factors<F> f = BroadcastFactors(factors, c);
      const auto of_rows = [&](auto at)
                               HWY_ATTR { return Step<kRows>(pass, at, stride, ahead, f); };
      Sums lanes = Sums::Zero();
      if (length < L) {
        lanes = of_rows(Partial{offset, length});
      } else if (whole < length) {  // a vector that overlaps the one before, as in Rows
        lanes = of_rows(Whole{offset + length - L}).Where(hn::Not(hn::FirstN(d, L - length % L)));
      }
      int64_t i = 0;
      do {
        const int64_t end = std::min(i + kChain * kStep, whole);
        for (; i + kStep <= end; i += kStep) {
          const int64_t spacing = kRows == 1 ? L : stride;
          lanes = lanes + Step<kRowsAtOnce>(pass, Whole{offset + i}, spacing, ahead, f);
        }
        if constexpr (kStep > L) {
          for (; i < end; i += L) lanes = lanes + of_rows(Whole{offset + i});
        }
        sums[0][c] += hn::ReduceSum(d, lanes[0]);
        sums[1][c] += hn::ReduceSum(d, lanes[1]);
        lanes = Sums::Zero();
      } while (i < whole);
    }
  }

  // The sums of kCount vectors. They start from zero, so that no step waits for the one before.
  template <int kCount, class At>
  HWY_INLINE static Sums Step(const Pass& pass, At at, int64_t spacing, int64_t ahead,
                              const Factors<F>& f) {
    Sums sums = Sums::Zero();
    HWY_UNROLL(4)
    for (int i = 0; i < kCount; ++i, at.offset += spacing) {
      HWY_UNROLL(2)
      for (const auto* input : pass.inputs()) Prefetch(input, at.offset + ahead);
      sums = pass.Accumulate(at, f, sums);
    }
    if constexpr (std::is_same_v<At, Partial>) return sums.Where(hn::FirstN(d, at.count));
    return sums;
  }
};

template <class Pass>
class BlockWrite {
  using F = typename Pass::F;
  static constexpr int64_t L = kLanes<F>;
  static constexpr int64_t kAheadBytes = 2 << 10;

 public:
  HWY_FLATTEN static void Run(const LoopOperands<F>& operands, const Block& block) {
    const Pass pass(operands);
    const Planes<F> factors = operands.factors;
    if (block.channel_stride == 1) {
      const WideRows rows(block);
      const int64_t grain = block.offset | rows.stride | rows.columns | rows.last_columns;
      const Tensors<Pass> tensors(pass, operands.tensor_size, grain);
      const auto factors_at = [=](int64_t i)
                                  HWY_ATTR { return LoadPlanes<kFactorCount>(factors, i); };
      for (int64_t row = 0; row < rows.count + (rows.last_columns > 0); ++row) {
        const int64_t columns = row < rows.count ? rows.columns : rows.last_columns;
        WriteRun(pass, tensors, block.offset + row * rows.stride, columns, factors_at);
      }
    } else {
      const int64_t grain = block.offset | block.channel_stride | block.length;
      const Tensors<Pass> tensors(pass, operands.tensor_size, grain);
      for (int64_t row = 0; row < block.rows; ++row) {
        for (int64_t c = 0; c < block.channels; ++c) {
          const int64_t offset = block.offset + row * block.row_stride + c * block.channel_stride;
          const Factors<F> f = BroadcastFactors(factors, c);
          WriteRun(pass, tensors, offset, block.length, [=](int64_t) HWY_ATTR { return f; });
        }
      }
    }
    hwy::FlushStream();
  }

 private:
  template <class FactorsAt>
  HWY_INLINE static void WriteRun(const Pass& pass, const Tensors<Pass>& tensors, int64_t offset,
                                  int64_t count, FactorsAt factors_at) {
    if (count < L) {
      const Partial at{offset, count};
      return tensors.Store(at, pass.Evaluate(at, factors_at(0)));
    }
    const auto evaluate = [&](int64_t i)
                              HWY_ATTR { return pass.Evaluate(Whole{offset + i}, factors_at(i)); };
    const int64_t ahead = kAheadBytes / sizeof(typename Pass::Stored);
    tensors.WriteRun(offset, count, ahead, evaluate, [](int64_t, const auto&) HWY_ATTR {});
  }
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_BLOCKS_INL_H_
