// The logsumexps of a softmax's rows and columns, and their gradient. A column's sum is complete
// only after the last block, so the gradient takes a second sweep.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cc/core/softmax_args.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/softmax/logsumexp.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/softmax/exp_sums-inl.h"
#include "cc/cpu/softmax/gradients-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Where a square begins in the saved products. It is stored there without its padding.
inline int64_t SavedAt(const Square& square, const SoftmaxPairs& pairs) {
  return square.keys.begin * pairs.x_rows + square.queries.begin * square.keys.size();
}

// For each query, 0 if it is in the columns' sums, and otherwise the -inf that stands for its
// logits.
template <class F>
std::vector<F> ColumnMask(const LogSumExp& args) {
  std::vector<F> mask(args.row_mask ? RoundUp(args.x_rows, kMaxLanes) : 0, Logits<F>::kNone);
  for (int64_t i = 0; args.row_mask && i < args.x_rows; ++i) {
    if (args.row_mask[i]) mask[i] = 0;
  }
  return mask;
}

// A select and not a sum, so that a query that is masked may hold NaN.
template <class F>
HWY_INLINE Vec<F> InColumns(Vec<F> logits, Vec<F> mask) {
  return hn::IfThenElse(hn::IsNegative(mask), mask, logits);
}

template <class F>
class LogSumExpPass {
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  LogSumExpPass(const LogSumExpArgs& args, const ThreadPool& pool)
      : args_(args),
        logits_(args, false, 1, pool),
        rows_(logits_),
        column_mask_(ColumnMask<F>(args)),
        column_parts_(args.row_mask ? logits_.grid.bands() * args.y_rows : 0) {}

  void Run() {
    const Grid& grid = logits_.grid;
    for (int64_t block = 0; block < grid.blocks(); ++block) {
      logits_.LoadQueries(block);
      grid.ForEachSquare<Worker>(block, *this);
      grid.ForEachSlot(block, [&](int64_t slot, Range piece) HWY_ATTR {
        for (int64_t i = 0; i < piece.size(); ++i) {
          StoreLog(rows_.Total(slot, i), piece.begin + i, args_.rows, args_.row_errors);
        }
      });
    }
    for (int64_t key = 0; args_.row_mask && key < args_.y_rows; ++key) {
      ExpSum<F> sum;
      for (int64_t band = 0; band < grid.bands(); ++band) {
        sum.Add(column_parts_[band * args_.y_rows + key]);
      }
      StoreLog(sum, key, args_.columns, args_.column_errors);
    }
  }

 private:
  static void StoreLog(ExpSum<F> sum, int64_t i, void* logs, double* errors) {
    const F log = static_cast<F*>(logs)[i] = sum.peak + std::log(sum.total);
    if (errors != nullptr) errors[i] = (double{log} - sum.peak) - std::log(sum.total);
  }

  class Worker {
   public:
    explicit Worker(LogSumExpPass& pass)
        : pass_(pass),
          products_(pass.logits_),
          values_(kSide * kSide),
          in_columns_(kSide * kSide) {}

    HWY_NOINLINE void Run(const Square& square) {
      products_.Compute(square, values_.data());
      if (pass_.args_.products) Save(square);
      if (pass_.args_.row_mask) AddToColumns(square);
      HWY_ALIGN F peaks[kSide];
      pass_.rows_.Add(square, values_.data(), peaks);
    }

   private:
    HWY_INLINE void Save(const Square& square) const {
      F* const saved = static_cast<F*>(pass_.args_.products) + SavedAt(square, pass_.args_);
      const int64_t count = square.queries.size();
      for (int64_t k = 0; k < square.keys.size(); ++k) {
        Convert(&values_[k * square.stride()], count, saved + k * count);
      }
    }

    HWY_INLINE void AddToColumns(const Square& square) {
      const int64_t stride = square.stride(), keys = square.keys.size();
      const F* HWY_RESTRICT const products = values_.data();
      F* HWY_RESTRICT const logits = in_columns_.data();
      for (int64_t q = 0; q < stride; q += L) {
        const auto queries = pass_.logits_.From(square.queries.begin + q);
        const V mask = Load(&pass_.column_mask_[square.queries.begin + q]);
        for (int64_t k = 0, i = q; k < keys; ++k, i += stride) {
          Store(InColumns<F>(queries.Logit(Load(products + i), square.keys.begin + k), mask),
                logits + i);
        }
      }
      ExpSum<F>* const sums =
          &pass_.column_parts_[square.band * pass_.args_.y_rows + square.keys.begin];
      // In separate loops, so that one key's steps across the lanes overlap the next key's.
      F peaks[kSide], totals[kSide];
      for (int64_t k = 0; k < keys; ++k) {
        V peak = hn::Set(d, sums[k].peak);
        for (int64_t q = 0; q < stride; q += L) peak = hn::Max(peak, Load(logits + k * stride + q));
        peaks[k] = hn::ReduceMax(d, peak);
      }
      for (int64_t k = 0; k < keys; ++k) {
        V total = hn::Zero(d);
        for (int64_t q = 0; q < stride; q += L) {
          total =
              hn::Add(total, Exp<F>(hn::Sub(Load(logits + k * stride + q), hn::Set(d, peaks[k]))));
        }
        totals[k] = hn::ReduceSum(d, total);
      }
      for (int64_t k = 0; k < keys; ++k) sums[k].Add({peaks[k], totals[k]});
    }

    LogSumExpPass& pass_;
    typename Logits<F>::Products products_;
    Scratch<F> values_, in_columns_;
  };

  const LogSumExpArgs& args_;
  Logits<F> logits_;
  QuerySums<F> rows_;
  const std::vector<F> column_mask_;
  std::vector<ExpSum<F>> column_parts_;  // (bands, keys)
};

// The results of one direction, and their gradients. A logit's share is exp(logit - logs[i]). An
// empty sum, and the padding past the end, get a log of +inf, so that all their shares are 0.
template <class F>
struct Results {
  static constexpr F kEmpty = std::numeric_limits<F>::infinity();
  // Up to this size, rounding a log to float changes its shares by less than 1e-5.
  static constexpr F kLargestPreciseLog = 128;

  Results(const void* logs_given, const void* gradients_given, int64_t count)
      : logs(RoundUp(count, kMaxLanes), kEmpty), gradients(logs.size()) {
    for (int64_t i = 0; i < count; ++i) {
      if (static_cast<const F*>(logs_given)[i] == Logits<F>::kNone) continue;
      logs[i] = static_cast<const F*>(logs_given)[i];
      gradients[i] = static_cast<const F*>(gradients_given)[i];
    }
  }

  static bool IsCoarse(F log) { return std::fabs(log) > kLargestPreciseLog && log != kEmpty; }
  bool HasCoarseLogs() const { return std::any_of(logs.begin(), logs.end(), IsCoarse); }

  // A log that was rounded up by e makes all its shares too small by the factor exp(e).
  void UndoRounding(const std::vector<double>& errors) {
    for (size_t i = 0; i < errors.size(); ++i) {
      if (IsCoarse(logs[i])) gradients[i] *= std::exp(errors[i]);
    }
  }

  std::vector<F> logs, gradients;
};

template <class F>
class GradientPass {
  using V = Vec<F>;
  static constexpr Tag<F> d{};

 public:
  GradientPass(const LogSumExpGradArgs& args, const ThreadPool& pool)
      : args_(args),
        pool_(pool),
        logits_(args, false, 1, pool),
        column_mask_(ColumnMask<F>(args)),
        rows_(args.rows, args.drows, args.x_rows),
        columns_(args.columns, args.dcolumns, args.row_mask ? args.y_rows : 0) {}

  void Run() {
    if (rows_.HasCoarseLogs() || columns_.HasCoarseLogs()) MakeSharesSumToOne();
    PointGradients<F> gradients(logits_, static_cast<F*>(args_.dx), static_cast<F*>(args_.dy),
                                nullptr);
    for (int64_t block = 0; block < logits_.grid.blocks(); ++block) {
      if (args_.products == nullptr) logits_.LoadQueries(block);
      gradients.template AddBlock<Shares>(block, *this);
    }
    gradients.Finish(static_cast<F*>(args_.dbias), nullptr);
  }

 private:
  // Beside an offset such as -1e9, a result has lost the logarithm of its sum to rounding. Only the
  // forward pass can tell how much was lost, so in this rare case it runs again.
  void MakeSharesSumToOne() {
    std::vector<F> rows(args_.x_rows), columns(args_.row_mask ? args_.y_rows : 0);
    std::vector<double> row_errors(rows.size()), column_errors(columns.size());
    const LogSumExpArgs again{args_,   rows.data(),       columns.data(),
                              nullptr, row_errors.data(), column_errors.data()};
    LogSumExpPass<F>(again, pool_).Run();
    rows_.UndoRounding(row_errors);
    columns_.UndoRounding(column_errors);
  }

  // A logit's gradient is its share of its row's sum times that row's gradient, and the same for
  // its column.
  class Shares {
   public:
    explicit Shares(const GradientPass& pass)
        : pass_(pass), products_(pass.logits_), values_(kSide * kSide) {}

    HWY_INLINE auto For(const Square& square) {
      if (pass_.args_.products) {
        Restore(square);
      } else {
        products_.Compute(square, values_.data());
      }
      const GradientPass& pass = pass_;
      const F* const products = values_.data();
      return [&pass, products, square](int64_t k, int64_t q) HWY_ATTR -> LogitGradient<F> {
        const int64_t key = square.keys.begin + k, query = square.queries.begin + q;
        const auto queries = pass.logits_.From(query);
        const V logit = queries.Logit(Load(products + k * square.stride() + q), key);
        const V in_row = hn::Sub(hn::Add(logit, queries.Bias(key)), Load(&pass.rows_.logs[query]));
        const V by_row = hn::Mul(Exp<F>(in_row), Load(&pass.rows_.gradients[query]));
        if (pass.column_mask_.empty()) return {by_row, by_row};
        const V in_column = hn::Sub(InColumns<F>(logit, Load(&pass.column_mask_[query])),
                                    hn::Set(d, pass.columns_.logs[key]));
        return {hn::MulAdd(Exp<F>(in_column), hn::Set(d, pass.columns_.gradients[key]), by_row),
                by_row};
      };
    }

   private:
    HWY_INLINE void Restore(const Square& square) {
      const F* const saved =
          static_cast<const F*>(pass_.args_.products) + SavedAt(square, pass_.args_);
      const int64_t count = square.queries.size();
      if (count < square.stride()) std::fill(values_.begin(), values_.end(), 0);
      for (int64_t k = 0; k < square.keys.size(); ++k) {
        Convert(saved + k * count, count, &values_[k * square.stride()]);
      }
    }

    const GradientPass& pass_;
    typename Logits<F>::Products products_;
    Scratch<F> values_;
  };

  const LogSumExpGradArgs& args_;
  const ThreadPool& pool_;
  Logits<F> logits_;
  const std::vector<F> column_mask_;
  Results<F> rows_, columns_;
};

void LogSumExpOfPairs(const LogSumExpArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    if (args.x_rows > 0 && args.y_rows > 0) return LogSumExpPass<F>(args, pool).Run();
    std::fill_n(static_cast<F*>(args.rows), args.x_rows, Logits<F>::kNone);
    std::fill_n(static_cast<F*>(args.columns), args.row_mask ? args.y_rows : 0, Logits<F>::kNone);
  });
}

void LogSumExpGrad(const LogSumExpGradArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    if (args.x_rows > 0 && args.y_rows > 0) return GradientPass<F>(args, pool).Run();
    if (args.dx) std::fill_n(static_cast<F*>(args.dx), args.x_rows * args.length, 0);
    if (args.dy) std::fill_n(static_cast<F*>(args.dy), args.y_rows * args.length, 0);
    if (args.dbias) std::fill_n(static_cast<F*>(args.dbias), args.y_rows, 0);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(LogSumExpOfPairs);
template <>
void Run(const LogSumExpArgs& args, const ThreadPool& pool) {
  assert(args.dtype == ComputeType(args.dtype));
  HWY_DYNAMIC_DISPATCH(LogSumExpOfPairs)(args, pool);
}

HWY_EXPORT(LogSumExpGrad);
template <>
void Run(const LogSumExpGradArgs& args, const ThreadPool& pool) {
  assert(args.dtype == ComputeType(args.dtype));
  HWY_DYNAMIC_DISPATCH(LogSumExpGrad)(args, pool);
}

}  // namespace normops::cpu
#endif
