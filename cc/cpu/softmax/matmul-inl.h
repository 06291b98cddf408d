// The matrix products of a softmax, with their operands laid out for a StripProduct.
//
// Every operand starts as a matrix in the compute type. Given a PairKernel, it is rounded to
// bfloat16 as it is laid out. That changes no point, since the points were bfloat16 before.
#if defined(NORMOPS_CPU_SOFTMAX_MATMUL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_MATMUL_INL_H_
#undef NORMOPS_CPU_SOFTMAX_MATMUL_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_MATMUL_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "cc/cpu/base/scratch.h"
#include "cc/cpu/pairs/row_sums-inl.h"
#include "cc/cpu/softmax/strip_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Row by row.
template <class F>
struct Matrix {
  const F* data;
  int64_t rows, columns, stride;
};

// The high half of each lane becomes the nearest bfloat16.
template <class F>
HWY_INLINE auto RoundedHalves(Vec<F> values) {
  const hn::Repartition<uint32_t, Tag<F>> words;
  return hn::BitCast(hn::Repartition<uint16_t, Tag<F>>(),
                     hn::Add(hn::BitCast(words, values), hn::Set(words, 0x8000)));
}

// Copies some columns of a matrix. If `paired`, every two rows become one.
template <class F>
HWY_NOINLINE void CopyColumns(Matrix<F> from, Range columns, bool paired, F* to) {
  const int64_t stride = RoundUp(columns.size(), kLanes<F>);
  for (int64_t r = 0; r < from.rows; r += 1 + paired, to += stride) {
    const F* const row = from.data + r * from.stride;
    const bool has_partner = r + 1 < from.rows;
    ForEachVec<F>(columns.begin, columns.size(), [=](auto at, int64_t c) HWY_ATTR {
      if (!paired) return Store(at.Load(row), to + c);
      const auto even = RoundedHalves<F>(at.Load(row));
      const auto odd =
          RoundedHalves<F>(has_partner ? at.Load(row + from.stride) : hn::Zero(Tag<F>()));
      const hn::DFromV<decltype(even)> halves;
      Store(hn::BitCast(Tag<F>(), hn::InterleaveOdd(halves, even, odd)), to + c);
    });
  }
}

// The left operand. It refers to its matrix, unless that must be rounded.
template <class F>
class LeftOperand {
  static constexpr int64_t L = kLanes<F>;

 public:
  explicit LeftOperand(PairKernel kernel) : paired_(kernel != nullptr) {}

  HWY_NOINLINE void Load(Matrix<F> from) {
    rows_ = from.rows;
    view_ = {from.data, from.stride, 1};
    if (!paired_) return;
    const int64_t stride = RoundUp(from.columns, 2 * L) / 2;
    pairs_.resize(from.rows * stride);
    for (int64_t r = 0; r < from.rows; ++r) {
      const F* const row = from.data + r * from.stride;
      F* const to = pairs_.data() + r * stride;
      const auto store_pairs = [=](auto low, auto high) HWY_ATTR {
        const auto pairs =
            hn::ConcatOdd(hn::Repartition<uint16_t, Tag<F>>(), RoundedHalves<F>(high.Load(row)),
                          RoundedHalves<F>(low.Load(row)));
        Store(hn::BitCast(Tag<F>(), pairs), to + low.offset / 2);
      };
      int64_t c = 0;
      for (; c + 2 * L <= from.columns; c += 2 * L) store_pairs(Whole{c}, Whole{c + L});
      if (c == from.columns) continue;
      const int64_t middle = std::min(c + L, from.columns);
      store_pairs(Partial{c, middle - c}, Partial{middle, from.columns - middle});
    }
    view_ = {pairs_.data(), stride, 1};
  }

  void LoadTransposed(Matrix<F> from) {
    rows_ = from.columns;
    view_ = {from.data, 1, from.stride};
    if (!paired_) return;
    const int64_t stride = RoundUp(from.columns, L);
    pairs_.resize(CeilDiv(from.rows, 2) * stride);
    CopyColumns(from, {0, from.columns}, true, pairs_.data());
    view_ = {pairs_.data(), 1, stride};
  }

  int64_t rows() const { return rows_; }
  StridedMatrix<F> From(int64_t depth) const {
    return {view_.data + depth * view_.column_step, view_.row_step, view_.column_step};
  }

 private:
  const bool paired_;
  int64_t rows_ = 0;
  StridedMatrix<F> view_{};
  Scratch<F> pairs_;
};

// The right operand: a copy of its matrix, in strips.
template <class F>
class RightOperand {
  static constexpr int64_t L = kLanes<F>;
  // So much of a strip fits the first-level cache. It is also the longest chain of additions.
  static constexpr int64_t kChainLength = 128;

 public:
  explicit RightOperand(PairKernel kernel) : kernel_(kernel) {}

  void Load(Matrix<F> from) {
    depth_ = kernel_ ? CeilDiv(from.rows, 2) : from.rows;
    columns_ = from.columns;
    strips_.resize(depth_ * RoundUp(columns_, L));
    ForEachStrip([&](Range columns) {
      CopyColumns(from, columns, kernel_ != nullptr, strips_.data() + columns.begin * depth_);
    });
  }

  // out = left x this, plus what it was if `add`.
  void Multiply(const LeftOperand<F>& left, bool add, F* out, int64_t stride) const {
    // The error of a longer sum would grow past the contract, so its slices are summed apart.
    constexpr int64_t kSliceLength = kChainLength * kChainLength;
    MultiplySlice(left, {0, std::min(depth_, kSliceLength)}, add, out, stride);
    for (int64_t begin = kSliceLength; begin < depth_; begin += kSliceLength) {
      Scratch<F> slice(left.rows() * columns_);
      MultiplySlice(left, {begin, std::min(begin + kSliceLength, depth_)}, false, slice.data(),
                    columns_);
      for (size_t i = 0; i < slice.size(); ++i) {
        out[i / columns_ * stride + i % columns_] += slice[i];
      }
    }
  }

 private:
  // They are about equally wide, since a narrow one would keep too few sums in flight.
  template <class Visitor>
  HWY_INLINE void ForEachStrip(Visitor visit) const {
    const Partition vectors(CeilDiv(columns_, L), kMaxStripVectors, 1);
    for (int64_t i = 0; columns_ > 0 && i < vectors.parts(); ++i) {
      visit(Range{vectors.begin(i) * L, std::min(vectors.begin(i + 1) * L, columns_)});
    }
  }

  HWY_NOINLINE void MultiplySlice(const LeftOperand<F>& left, Range depth, bool add, F* out,
                                  int64_t stride) const {
    int64_t begin = depth.begin;
    do {  // once even without any depth, to store the zeros
      ForEachStrip([&](Range columns) {
        const F* const strip =
            strips_.data() + columns.begin * depth_ + begin * RoundUp(columns.size(), L);
        const StripProduct<F> product{left.From(begin), strip,
                                      left.rows(),      std::min(kChainLength, depth.end - begin),
                                      columns.size(),   out + columns.begin,
                                      stride,           add || begin > depth.begin};
        if constexpr (std::is_same_v<F, float>) {
          if (kernel_) return kernel_(product);
        }
        MultiplyStrip<Product>(product);
      });
    } while ((begin += kChainLength) < depth.end);
  }

  PairKernel kernel_;
  int64_t depth_ = 0, columns_ = 0;
  Scratch<F> strips_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_MATMUL_INL_H_
