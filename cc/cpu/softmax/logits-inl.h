// From the points of a softmax to its logits, a square at a time.
#if defined(NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#undef NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#endif

#include <algorithm>
#include <limits>
#include <vector>

#include "cc/cpu/base/counters.h"
#include "cc/cpu/pairs/transpose-inl.h"
#include "cc/cpu/softmax/side-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
class Logits {
  using NarrowId = hwy::MakeSigned<F>;
  static constexpr Tag<F> d{};
  static constexpr hn::RebindToSigned<Tag<F>> di{};

 public:
  static constexpr F kNone = -std::numeric_limits<F>::infinity();

  Logits(const SoftmaxPairs& pairs, bool normalize, F scale, const ThreadPool& pool)
      : pairs(pairs),
        scale(scale),
        pair_kernel(pairs.dtype == DType::kBFloat16 && kLanes<F> == 16 ? BFloat16Kernel()
                                                                       : nullptr),
        grid(pairs, pool),
        queries(pairs, pairs.x, pairs.x_rows, normalize, grid),
        keys(pairs, pairs.y, pairs.y_rows, normalize, grid),
        x_ids_(pairs.x_ids, pairs.x_ids + pairs.x_rows),
        y_ids_(pairs.y_ids, pairs.y_ids + pairs.y_rows),
        transposed_queries_(grid.max_slots(), RightOperand<F>(pair_kernel)) {
    // A narrow id is as wide as a logit, so that a SIMD vector holds equally many.
    if (!std::equal(x_ids_.begin(), x_ids_.end(), pairs.x_ids) ||
        !std::equal(y_ids_.begin(), y_ids_.end(), pairs.y_ids)) {
      Renumber();
    }
    x_ids_.resize(RoundUp(pairs.x_rows, kMaxLanes));
    bfloat16_sweeps += pair_kernel != nullptr;
  }

  // It must come before the products of the block's squares.
  void LoadQueries(int64_t block) {
    grid.ForEachSlot(block, [&](int64_t slot, Range piece) HWY_ATTR {
      const int64_t stride = RoundUp(piece.size(), kMaxLanes);
      Scratch<F> copy, transposed(pairs.length * stride);
      if (piece.size() < stride) std::fill(transposed.begin(), transposed.end(), 0);
      Transpose(queries.Rows(piece, copy).data, pairs.length, piece.size(), pairs.length,
                transposed.data(), stride);
      transposed_queries_[slot].Load({transposed.data(), pairs.length, stride, stride});
    });
  }

  // One thread's way to the squares' inner products.
  class Products {
   public:
    explicit Products(const Logits& logits) : logits_(logits), keys_(logits.pair_kernel) {}

    void Compute(const Square& square, F* out) {
      if (square.keys.begin != first_key_) keys_.Load(logits_.keys.Rows(square.keys, copy_));
      first_key_ = square.keys.begin;
      logits_.transposed_queries_[square.slot].Multiply(keys_, false, out, square.stride());
    }

   private:
    const Logits& logits_;
    int64_t first_key_ = -1;
    Scratch<F> copy_;
    LeftOperand<F> keys_;
  };

  // What the logits of a SIMD vector of queries need.
  struct QueryLanes {
    // Without the bias. It is kNone where the pair is left out.
    HWY_INLINE Vec<F> Logit(Vec<F> products, int64_t key) const {
      const auto same = hn::RebindMask(d, hn::Eq(ids, hn::Set(di, key_ids[key])));
      const Vec<F> logit = hn::Mul(hn::Mul(products, hn::Set(d, key_factors[key])), scales);
      return hn::IfThenElse(same, hn::Set(d, kNone), logit);
    }
    HWY_INLINE Vec<F> Bias(int64_t key) const { return hn::Set(d, bias[key]); }

    Vec<F> scales;
    hn::Vec<decltype(di)> ids;
    const F *key_factors, *bias;
    const NarrowId* key_ids;
  };

  HWY_INLINE QueryLanes From(int64_t query) const {
    return {hn::Mul(Load(queries.factors() + query), hn::Set(d, scale)),
            hn::LoadU(di, &x_ids_[query]), keys.factors(), static_cast<const F*>(pairs.bias),
            y_ids_.data()};
  }

  const SoftmaxPairs& pairs;
  const F scale;
  const PairKernel pair_kernel;
  const Grid grid;
  const Side<F> queries, keys;

 private:
  // Each id becomes its place among the sorted ids of x, or -1.
  void Renumber() {
    std::vector<int64_t> sorted(pairs.x_ids, pairs.x_ids + pairs.x_rows);
    std::sort(sorted.begin(), sorted.end());
    const auto narrowed = [&](int64_t id) -> NarrowId {
      const auto found = std::lower_bound(sorted.begin(), sorted.end(), id);
      return found != sorted.end() && *found == id ? found - sorted.begin() : -1;
    };
    std::transform(pairs.x_ids, pairs.x_ids + pairs.x_rows, x_ids_.begin(), narrowed);
    std::transform(pairs.y_ids, pairs.y_ids + pairs.y_rows, y_ids_.begin(), narrowed);
  }

  std::vector<NarrowId> x_ids_, y_ids_;
  std::vector<RightOperand<F>> transposed_queries_;  // for each slot
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
