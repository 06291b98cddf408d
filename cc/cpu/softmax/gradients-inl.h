// From the gradients of a softmax's logits to those of its points. A square of the former is made,
// and weights the points of both sides while it is in cache.
#if defined(NORMOPS_CPU_SOFTMAX_GRADIENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_GRADIENTS_INL_H_
#undef NORMOPS_CPU_SOFTMAX_GRADIENTS_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_GRADIENTS_INL_H_
#endif

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "cc/cpu/base/pages.h"
#include "cc/cpu/softmax/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// The gradient of a SIMD vector of logits. The part of it that the bias shares is given apart.
template <class F>
struct LogitGradient {
  Vec<F> whole, with_bias;
};

// What a query's right key adds, which is in no square: a weight on the product of the two rows.
template <class F>
struct RightPair {
  int64_t key = -1;
  F weight = 0;
};

template <class F>
class PointGradients {
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  // dx and dy are optional. `rights` is null, or has one for each query by the time of its block.
  PointGradients(const Logits<F>& logits, F* dx, F* dy, const RightPair<F>* rights)
      : logits_(logits),
        grid_(logits.grid),
        length_(logits.pairs.length),
        keys_(logits.pairs.y_rows),
        block_queries_(std::min(grid_.max_slots() * kSide, logits.pairs.x_rows)),
        dx_(dx),
        dy_(dy),
        rights_(rights),
        queries_(grid_.max_slots(), RightOperand<F>(logits.pair_kernel)),
        dx_parts_(dx ? (grid_.groups() - 1) * block_queries_ * length_ : 0),
        dy_parts_(dy ? (grid_.bands() - 1) * keys_ * length_ : 0),
        dbias_parts_(grid_.bands() * keys_),
        dscale_parts_(CeilDiv(logits.pairs.x_rows, kSide)) {
    PreferHugePages(dx_parts_.data(), dx_parts_.size() * sizeof(F));
    PreferHugePages(dy_parts_.data(), dy_parts_.size() * sizeof(F));
  }

  // Each thread makes one Source(pass), whose For(square) gives a function. That takes a key and a
  // first query of the square, and gives their LogitGradient, which must be 0 past the last query.
  template <class Source, class Pass>
  void AddBlock(int64_t block, const Pass& pass) {
    if (dy_) {
      grid_.ForEachSlot(block, [&](int64_t slot, Range piece) HWY_ATTR {
        Scratch<F> copy;
        queries_[slot].Load(logits_.queries.Rows(piece, copy));
      });
    }
    if (dy_ && block + 1 == grid_.blocks()) right_queries_ = RightQueries(rights_, logits_.pairs);
    const Job<Pass> job{*this, pass};
    grid_.ForEachSquare<Worker<Source>>(block, job);
    if (!dx_) return;
    grid_.ForEachSlot(block, [&](int64_t slot, Range piece) HWY_ATTR { FinishDx(slot, piece); });
  }

  // After the last block. Each output is optional, and dscale needs dx.
  void Finish(F* dbias, F* dscale) {
    if (dy_ && grid_.bands() > 1) {
      grid_.ForEachPiece(keys_, [&](Range piece) HWY_ATTR { FinishDy(piece); });
    }
    for (int64_t key = 0; dbias && key < keys_; ++key) {
      dbias[key] = 0;
      for (int64_t band = 0; band < grid_.bands(); ++band) {
        dbias[key] += dbias_parts_[band * keys_ + key];
      }
    }
    if (dscale) *dscale = std::accumulate(dscale_parts_.begin(), dscale_parts_.end(), 0.0);
  }

 private:
  template <class Pass>
  struct Job {
    PointGradients& gradients;
    const Pass& pass;
  };

  template <class Source>
  class Worker {
   public:
    template <class Pass>
    explicit Worker(const Job<Pass>& job)
        : sums_(job.gradients),
          logits_(sums_.logits_),
          source_(job.pass),
          weights_(kSide * kSide),
          left_(logits_.pair_kernel),
          keys_(logits_.pair_kernel) {}

    HWY_NOINLINE void Run(const Square& square) {
      Weigh(square);
      const Matrix<F> weights{weights_.data(), square.keys.size(), square.queries.size(),
                              square.stride()};
      const Grid& grid = sums_.grid_;
      if (sums_.dy_) {
        left_.Load(weights);
        sums_.queries_[square.slot].Multiply(left_, !grid.StartsBand(square),
                                             sums_.DyPart(square.band, square.keys), sums_.length_);
        // With a single band, as for a table of many classes, that spares a pass over memory.
        if (grid.bands() == 1 && square.queries.end == logits_.pairs.x_rows) {
          sums_.FinishDy(square.keys);
        }
      }
      if (sums_.dx_) {
        if (square.keys.begin != first_key_) keys_.Load(logits_.keys.Rows(square.keys, copy_));
        first_key_ = square.keys.begin;
        left_.LoadTransposed(weights);
        keys_.Multiply(left_, !grid.StartsGroup(square),
                       sums_.DxPart(square.group, square.slot, square.queries), sums_.length_);
      }
    }

   private:
    // A weight is a logit's gradient times the factors of both its points.
    HWY_INLINE void Weigh(const Square& square) {
      const auto gradient_of = source_.For(square);
      const int64_t stride = square.stride(), keys = square.keys.size();
      const F* const query_factors = logits_.queries.factors() + square.queries.begin;
      const F* const key_factors = logits_.keys.factors() + square.keys.begin;
      F* HWY_RESTRICT const weights = weights_.data();
      F* const dbias_part = &sums_.dbias_parts_[square.band * sums_.keys_ + square.keys.begin];
      for (int64_t k = 0; k < keys; ++k) {
        const V key_factor = hn::Set(d, key_factors[k]);
        V dbias = hn::Zero(d);
        for (int64_t q = 0; q < stride; q += L) {
          const LogitGradient<F> gradient = gradient_of(k, q);
          const V factors = hn::Mul(Load(query_factors + q), key_factor);
          Store(hn::Mul(gradient.whole, factors), weights + k * stride + q);
          dbias = hn::Add(dbias, gradient.with_bias);
        }
        dbias_part[k] += hn::ReduceSum(d, dbias);
      }
    }

    PointGradients& sums_;
    const Logits<F>& logits_;
    Source source_;
    Scratch<F> weights_, copy_;
    LeftOperand<F> left_;
    RightOperand<F> keys_;
    int64_t first_key_ = -1;
  };

  // For each key, a linked list of the queries that it is right for. It ends with -1.
  struct RightQueries {
    RightQueries() = default;
    RightQueries(const RightPair<F>* rights, const SoftmaxPairs& pairs)
        : first(pairs.y_rows, -1), next(pairs.x_rows) {
      for (int64_t query = 0; rights != nullptr && query < pairs.x_rows; ++query) {
        if (rights[query].key >= 0) next[query] = std::exchange(first[rights[query].key], query);
      }
    }

    std::vector<int32_t> first, next;
  };

  // The first part of each is the output itself.
  F* DxPart(int64_t group, int64_t slot, Range queries) {
    if (group == 0) return dx_ + queries.begin * length_;
    return dx_parts_.data() + ((group - 1) * block_queries_ + slot * kSide) * length_;
  }
  F* DyPart(int64_t band, Range keys) {
    return (band == 0 ? dy_ : dy_parts_.data() + (band - 1) * keys_ * length_) +
           keys.begin * length_;
  }

  HWY_INLINE static void AddMultiple(const F* terms, F factor, int64_t count, F* sums) {
    ForEachVec<F>(0, count, [=](auto at, int64_t) HWY_ATTR {
      at.Store(hn::MulAdd(at.Load(terms), hn::Set(d, factor), at.Load(sums)), sums);
    });
  }

  HWY_NOINLINE void FinishDx(int64_t slot, Range piece) {
    F* gradient = DxPart(0, slot, piece);
    for (int64_t group = 1; group < grid_.groups(); ++group) {
      AddMultiple(DxPart(group, slot, piece), 1, piece.size() * length_, gradient);
    }
    Scratch<F> copy, key_copy;
    const F* row = logits_.queries.Rows(piece, copy).data;
    double dscale = 0;
    for (int64_t i = piece.begin; i < piece.end; ++i, row += length_, gradient += length_) {
      if (rights_ != nullptr && rights_[i].key >= 0) {
        const Range key{rights_[i].key, rights_[i].key + 1};
        AddMultiple(logits_.keys.Rows(key, key_copy).data, rights_[i].weight, length_, gradient);
      }
      dscale += logits_.queries.FinishGradient(i, row, logits_.scale, gradient);
    }
    dscale_parts_[piece.begin / kSide] = dscale;
  }

  HWY_NOINLINE void FinishDy(Range piece) {
    F* gradient = DyPart(0, piece);
    for (int64_t band = 1; band < grid_.bands(); ++band) {
      AddMultiple(DyPart(band, piece), 1, piece.size() * length_, gradient);
    }
    Scratch<F> copy, query_copy;
    const F* row = logits_.keys.Rows(piece, copy).data;
    for (int64_t key = piece.begin; key < piece.end; ++key, row += length_, gradient += length_) {
      for (int64_t i = right_queries_.first[key]; i >= 0; i = right_queries_.next[i]) {
        AddMultiple(logits_.queries.Rows({i, i + 1}, query_copy).data, rights_[i].weight, length_,
                    gradient);
      }
      logits_.keys.FinishGradient(key, row, logits_.scale, gradient);
    }
  }

  const Logits<F>& logits_;
  const Grid& grid_;
  const int64_t length_, keys_, block_queries_;
  F *const dx_, *const dy_;
  const RightPair<F>* const rights_;
  RightQueries right_queries_;
  std::vector<RightOperand<F>> queries_;  // for each slot
  Scratch<F> dx_parts_, dy_parts_;
  std::vector<F> dbias_parts_;
  std::vector<double> dscale_parts_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_GRADIENTS_INL_H_
