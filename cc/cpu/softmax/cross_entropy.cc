// The softmax cross-entropy and all its gradients, in one sweep.
#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <vector>

#include "cc/core/softmax_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/base/counters.h"
#include "cc/cpu/base/pages.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/softmax/cross_entropy.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/base/scale-inl.h"
#include "cc/cpu/softmax/exp_sums-inl.h"
#include "cc/cpu/softmax/gradients-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

using Gradients = CrossEntropyGradients<void*>;

// `losses` and each of the gradients are optional. All are in the compute type.
template <class F>
class CrossEntropyPass {
  using V = Vec<F>;
  static constexpr Tag<F> d{};

 public:
  CrossEntropyPass(const CrossEntropy& args, void* losses, const Gradients& out,
                   const ThreadPool& pool)
      : args_(args),
        losses_(static_cast<F*>(losses)),
        out_(out),
        logits_(args, args.normalize, *static_cast<const F*>(args.scale), pool),
        grid_(logits_.grid),
        sums_(logits_),
        peaks_(RoundUp(args.x_rows, kMaxLanes)),
        dtotals_(peaks_.size()),
        rights_(args.x_rows),
        kept_size_((std::min(kSide, args.y_rows) + 1) * grid_.widest_stride()) {}

  void Run() {
    std::unique_ptr<PointGradients<F>> gradients;
    // The gradient of the scale is a by-product of dx.
    Scratch<F> spare_dx(out_.dscale && !out_.dx ? args_.x_rows * args_.length : 0);
    if (out_.dx || out_.dy || out_.dscale || out_.dbias) {
      gradients = std::make_unique<PointGradients<F>>(
          logits_, out_.dx ? static_cast<F*>(out_.dx) : spare_dx.data(), static_cast<F*>(out_.dy),
          rights_.data());
      kept_.resize(grid_.key_pieces() * grid_.max_slots() * kept_size_);
      PreferHugePages(kept_.data(), kept_.size() * sizeof(F));
    }
    for (int64_t block = 0; block < grid_.blocks(); ++block) {
      logits_.LoadQueries(block);
      grid_.ForEachSquare<Worker>(block, *this);
      grid_.ForEachSlot(block, [&](int64_t slot, Range piece) HWY_ATTR { Finish(slot, piece); });
      if (gradients) gradients->template AddBlock<Shares>(block, *this);
    }
    if (gradients) gradients->Finish(static_cast<F*>(out_.dbias), static_cast<F*>(out_.dscale));
  }

 private:
  // Where a square is kept: first the peak of each query, and then the exponentials.
  int64_t KeptAt(const Square& square) const {
    return (square.keys.begin / kSide * grid_.max_slots() + square.slot) * kept_size_;
  }

  class Worker {
   public:
    explicit Worker(CrossEntropyPass& pass)
        : pass_(pass), products_(pass.logits_), own_(pass.kept_.empty() ? pass.kept_size_ : 0) {}

    void Run(const Square& square) {
      F* const peaks = own_.empty() ? &pass_.kept_[pass_.KeptAt(square)] : own_.data();
      products_.Compute(square, peaks + square.stride());
      pass_.sums_.Add(square, peaks + square.stride(), peaks);
    }

   private:
    CrossEntropyPass& pass_;
    typename Logits<F>::Products products_;
    Scratch<F> own_;  // for a square that is not kept
  };

  // A logit's gradient is its exponential times the gradient of its query's total.
  class Shares {
   public:
    explicit Shares(const CrossEntropyPass& pass) : pass_(pass) {}

    HWY_INLINE auto For(const Square& square) {
      const int64_t first = square.queries.begin, stride = square.stride();
      const F* const peaks = &pass_.kept_[pass_.KeptAt(square)];
      for (int64_t q = 0; q < stride; q += kLanes<F>) {
        const V dtotals = Load(&pass_.dtotals_[first + q]);
        const V shrink = Exp<F>(hn::Sub(Load(peaks + q), Load(&pass_.peaks_[first + q])));
        Store(hn::IfThenZeroElse(hn::Eq(dtotals, hn::Zero(d)), hn::Mul(shrink, dtotals)),
              factors_ + q);
      }
      return [this, stride, terms = peaks + stride](int64_t k, int64_t q)
                 HWY_ATTR -> LogitGradient<F> {
                   Prefetch(terms, (k + 8) * stride + q);
                   const V gradient = hn::Mul(Load(terms + k * stride + q), Load(factors_ + q));
                   return {gradient, gradient};
                 };
    }

   private:
    const CrossEntropyPass& pass_;
    HWY_ALIGN F factors_[kSide];
  };

  // From the complete sums of some queries to their losses, and to those losses' gradients.
  HWY_NOINLINE void Finish(int64_t slot, Range piece) {
    Scratch<F> copy, key_copy;
    const F* row = logits_.queries.Rows(piece, copy).data;
    for (int64_t i = piece.begin; i < piece.end; ++i, row += args_.length) {
      const ExpSum<F> sum = sums_.Total(slot, i - piece.begin);
      const F weight = static_cast<const F*>(args_.weights)[i];
      const int64_t label = args_.labels[i];
      double loss = sum.peak + std::log(sum.total), slope = 1, doffset = 0;
      if (0 <= label && label < args_.y_rows) {
        const F* const key = logits_.keys.Rows({label, label + 1}, key_copy).data;
        const double factors = double{logits_.queries.factors()[i]} * logits_.keys.factors()[label];
        const double right = RowSum<Product>(row, key, args_.length) * factors * logits_.scale +
                             static_cast<const F*>(args_.offsets)[i];
        // Unlike logsumexp(all) - right, this stays accurate as the loss nears 0.
        const double gap = (sum.peak - right) + std::log(sum.total);
        const double ratio = std::exp(-std::fabs(gap));
        loss = std::max(gap, 0.0) + std::log1p(ratio);
        slope = (gap < 0 ? ratio : 1) / (1 + ratio);
        doffset = weight == 0 ? 0 : -slope * weight;
        rights_[i] = {label, static_cast<F>(doffset * factors)};
      }
      peaks_[i] = sum.peak;
      dtotals_[i] = weight == 0 || sum.total == 0 ? 0 : slope * weight / sum.total;
      if (losses_) losses_[i] = weight == 0 ? 0 : loss * weight;
      if (out_.dweights) static_cast<F*>(out_.dweights)[i] = weight == 0 ? 0 : loss;
      if (out_.doffsets) static_cast<F*>(out_.doffsets)[i] = doffset;
    }
  }

  const CrossEntropy& args_;
  F* const losses_;
  const Gradients out_;
  Logits<F> logits_;
  const Grid& grid_;
  QuerySums<F> sums_;
  std::vector<F> peaks_, dtotals_;  // of each query
  std::vector<RightPair<F>> rights_;
  const int64_t kept_size_;
  Scratch<F> kept_;  // the squares of the current block, if there are gradients
};

template <class F>
void Fill(void* output, int64_t count, F value) {
  if (output != nullptr) std::fill_n(static_cast<F*>(output), count, value);
}

// Without keys no label names one, and each sum is empty.
template <class F>
void WithoutPairs(const CrossEntropy& args, void* losses, const Gradients& out) {
  for (int64_t i = 0; i < args.x_rows; ++i) {
    const F weight = static_cast<const F*>(args.weights)[i];
    const F loss = weight == 0 ? 0 : Logits<F>::kNone;
    if (losses) static_cast<F*>(losses)[i] = loss * weight;
    if (out.dweights) static_cast<F*>(out.dweights)[i] = loss;
  }
  Fill<F>(out.dx, args.x_rows * args.length, 0);
  Fill<F>(out.dy, args.y_rows * args.length, 0);
  Fill<F>(out.dscale, 1, 0);
  Fill<F>(out.dbias, args.y_rows, 0);
  Fill<F>(out.doffsets, args.x_rows, 0);
}

template <class F>
HWY_NOINLINE void Sweep(const CrossEntropy& args, void* losses, const Gradients& out,
                        const ThreadPool& pool) {
  if (args.x_rows == 0 || args.y_rows == 0) return WithoutPairs<F>(args, losses, out);
  CrossEntropyPass<F>(args, losses, out, pool).Run();
  ++(out.dx || out.dy ? gradient_sweeps : value_sweeps);
}

void CrossEntropyOfPairs(const CrossEntropyArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    Sweep<F>(args, args.losses, args.saves_gradients ? args.saved : Gradients{}, pool);
    if (!args.saves_gradients) Fill<F>(args.saved.dscale, 1, NAN);
  });
}

// The gradient that the losses of all present queries have, if they have the same.
template <class F>
std::optional<F> SharedGradient(const CrossEntropyGradArgs& args) {
  std::optional<F> shared;
  for (int64_t i = 0; i < args.x_rows; ++i) {
    if (static_cast<const F*>(args.weights)[i] == 0) continue;
    const F gradient = static_cast<const F*>(args.dlosses)[i];
    if (shared.value_or(gradient) != gradient) return std::nullopt;
    shared = gradient;
  }
  return shared.value_or(0);
}

// For all but dweights.
template <class T, class Pointer>
void ScaleGradients(const CrossEntropyGradArgs& args, const CrossEntropyGradients<Pointer>& from,
                    Compute<T> factor, const ThreadPool& pool) {
  using F = Compute<T>;
  ScaleInto<T>(from.dx, factor, args.x_rows * args.length, args.out.dx, pool);
  ScaleInto<T>(from.dy, factor, args.y_rows * args.length, args.out.dy, pool);
  ScaleInto<F>(from.dscale, factor, 1, args.out.dscale, pool);
  ScaleInto<F>(from.dbias, factor, args.y_rows, args.out.dbias, pool);
  ScaleInto<F>(from.doffsets, factor, args.x_rows, args.out.doffsets, pool);
}

template <class T>
void CrossEntropyGradIn(const CrossEntropyGradArgs& args, const ThreadPool& pool) {
  using F = Compute<T>;
  const F* const weights = static_cast<const F*>(args.weights);
  const F* const dlosses = static_cast<const F*>(args.dlosses);
  const F* unweighted_losses = static_cast<const F*>(args.saved.dweights);
  const std::optional<F> shared = SharedGradient<F>(args);
  if (shared && !std::isnan(*static_cast<const F*>(args.saved.dscale))) {
    ScaleGradients<T>(args, args.saved, *shared, pool);
  } else {
    std::vector<F> products(args.x_rows);
    for (int64_t i = 0; i < args.x_rows; ++i) {
      products[i] = weights[i] == 0 ? 0 : weights[i] * dlosses[i];
    }
    CrossEntropy reweighted = args;
    reweighted.weights = products.data();
    // A 16-bit output has no room for the sums.
    Scratch<F> dx(sizeof(T) == 2 && args.out.dx ? args.x_rows * args.length : 0);
    Scratch<F> dy(sizeof(T) == 2 && args.out.dy ? args.y_rows * args.length : 0);
    Gradients sums = args.out;
    if (sizeof(T) == 2) sums.dx = dx.data(), sums.dy = dy.data();
    Sweep<F>(reweighted, nullptr, sums, pool);
    if (sizeof(T) == 2) ScaleGradients<T>(args, sums, 1, pool);
    unweighted_losses = static_cast<const F*>(sums.dweights);
  }
  for (int64_t i = 0; args.out.dweights && i < args.x_rows; ++i) {
    const bool counts = weights[i] != 0 && dlosses[i] != 0;
    static_cast<F*>(args.out.dweights)[i] = counts ? unweighted_losses[i] * dlosses[i] : 0;
  }
}

void CrossEntropyGrad(const CrossEntropyGradArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) { CrossEntropyGradIn<decltype(stored)>(args, pool); });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(CrossEntropyOfPairs);
template <>
void Run(const CrossEntropyArgs& args, const ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(CrossEntropyOfPairs)(args, pool);
}

HWY_EXPORT(CrossEntropyGrad);
template <>
void Run(const CrossEntropyGradArgs& args, const ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(CrossEntropyGrad)(args, pool);
}

}  // namespace normops::cpu
#endif
