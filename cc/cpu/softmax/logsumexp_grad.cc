// The gradient of pairwise_logsumexp. A logit's gradient is its share of its row's sum times that
// row's gradient, and the same for its column. A square of those is made, and weights the points of
// both sides while it is in cache.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cc/core/logsumexp_args.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/softmax/logsumexp_grad.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/softmax/logits-inl.h"
#include "cc/cpu/softmax/weighted_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// The results of one direction, and their gradients. A logit's share is exp(logit - logs[i]). An
// empty sum, and the padding past the end, get a log of +inf, so that all their shares are 0.
template <class F>
struct Results {
  static constexpr F kEmpty = std::numeric_limits<F>::infinity();
  // Up to this size, rounding a log to float changes its shares by less than 1e-5.
  static constexpr F kLargestPreciseLog = 128;

  Results(const void* logs_given, const void* gradients_given, int64_t count)
      : logs(count + kStripKeys, kEmpty), gradients(count + kStripKeys) {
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
  using Formula = InnerProducts<F, 1>;
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Of the square. It holds whole tiles either way round, and whole strips of saved products.
  static constexpr int64_t kSide = 96;

 public:
  GradientPass(const LogSumExpGradArgs& args, const ThreadPool& pool)
      : args_(args),
        pool_(pool),
        formula_(args.x_rows, args.length),
        logits_(args),
        groups_(args.y_rows),
        rows_(args.rows, args.drows, args.x_rows),
        columns_(args.columns, args.dcolumns, args.row_mask ? args.y_rows : 0),
        queries_({args.dtype, args.x, args.length}, formula_.form(), kQueries),
        dbias_(args.y_rows + kStripKeys) {}

  void Run() {
    if (rows_.HasCoarseLogs() || columns_.HasCoarseLogs()) MakeSharesSumToOne();
    const int64_t length = args_.length;
    const int threads = ThreadsForPairs(1.0 * args_.x_rows * args_.y_rows, length, pool_);
    // Each group's part of a block's dx takes about a MiB at most.
    const int64_t block_rows =
        std::clamp<int64_t>((1 << 20) / sizeof(F) / (length + 1), kSide, 1056);
    const Partition blocks(args_.x_rows, block_rows, kSide);
    part_size_ = args_.dx ? blocks.max_size() * length : 0;
    dx_parts_.resize((groups_.count() - 1) * part_size_);
    for (int64_t block = 0; block < blocks.parts(); ++block) {
      queries_.Load(blocks[block]);
      const int64_t squares = CeilDiv(queries_.count(), kSide);
      query_summands_.resize(squares);
      ParallelFor(pool_, threads, squares, [&](int64_t i) HWY_ATTR {
        query_summands_[i].Load(queries_.row(i * kSide), SquareRows(i).size(), length);
      });
      RunWorkers(pool_, threads, groups_.count(), [&](TaskQueue& queue) HWY_ATTR {
        for (Worker worker(*this); !queue.empty(); queue.pop()) worker.Run(queue.front());
      });
      if (args_.dx)
        ParallelFor(pool_, threads, squares, [&](int64_t i) HWY_ATTR { AddParts(SquareRows(i)); });
    }
    if (args_.dbias) std::copy_n(dbias_.begin(), args_.y_rows, static_cast<F*>(args_.dbias));
  }

 private:
  // Beside an offset such as -1e9, a result has lost the logarithm of its sum to rounding. Only the
  // forward pass can tell how much was lost, so in this rare case it runs again.
  void MakeSharesSumToOne() {
    std::vector<F> rows(args_.x_rows), columns(args_.row_mask ? args_.y_rows : 0);
    std::vector<double> row_errors(rows.size()), column_errors(columns.size());
    cpu::Run(LogSumExpArgs{args_, rows.data(), columns.data(), nullptr, row_errors.data(),
                           column_errors.data()},
             pool_);
    rows_.UndoRounding(row_errors);
    columns_.UndoRounding(column_errors);
  }

  Range SquareRows(int64_t i) const {
    return {i * kSide, std::min((i + 1) * kSide, queries_.count())};
  }

  // The first group's is the output itself.
  F* DxPart(int64_t group) {
    if (group == 0) return static_cast<F*>(args_.dx) + queries_.first() * args_.length;
    return dx_parts_.data() + (group - 1) * part_size_;
  }

  HWY_NOINLINE void AddParts(Range rows) {
    for (int64_t group = 1; group < groups_.count(); ++group) {
      F *const total = DxPart(0), *const part = DxPart(group);
      ForEachVec<F>(rows.begin * args_.length, rows.size() * args_.length,
                    [&](auto at, int64_t)
                        HWY_ATTR { at.Store(hn::Add(at.Load(total), at.Load(part)), total); });
    }
  }

  class Worker {
   public:
    explicit Worker(GradientPass& pass)
        : pass_(pass),
          args_(pass.args_),
          keys_({args_.dtype, args_.y, args_.length}, pass.formula_.form(),
                args_.products ? kRowsOnly : kKeys),
          loop_(pass.formula_),
          square_(kSide * kSide, 0) {}

    HWY_NOINLINE void Run(int64_t group) {
      const Points<F>& queries = pass_.queries_;
      const Range own_keys = pass_.groups_[group];
      const Weights<F> weights{square_.data(), kSide, 1};
      ForEachBlock(own_keys, kSide, pass_.pool_, [&](Range keys) HWY_ATTR {
        keys_.Load(keys);
        if (args_.dx) key_summands_.Load(keys_.row(0), keys.size(), args_.length);
        for (size_t i = 0; i < pass_.query_summands_.size(); ++i) {
          const Range rows = pass_.SquareRows(i);
          FillSquare(rows);
          if (args_.dx) {
            key_summands_.Sum(weights, rows.size(), keys.begin > own_keys.begin,
                              pass_.DxPart(group) + rows.begin * args_.length);
          }
          if (args_.dy) {
            pass_.query_summands_[i].Sum(weights.Transposed(), keys.size(),
                                         queries.first() + rows.begin > 0,
                                         static_cast<F*>(args_.dy) + keys.begin * args_.length);
          }
        }
      });
    }

   private:
    HWY_NOINLINE void FillSquare(Range rows) {
      const Points<F>& queries = pass_.queries_;
      if (args_.products == nullptr) {
        return loop_.Sweep(queries, rows, keys_, {0, keys_.count()},
                           [&](const PairTile<F>& tile) HWY_ATTR {
                             F* const to = &square_[(tile.query - rows.begin) * kSide + tile.key];
                             Weigh(tile.entries, tile.kColumns, queries.first() + tile.query,
                                   tile.rows, keys_.first() + tile.key, to);
                           });
      }
      const int64_t query = queries.first() + rows.begin;
      for (int64_t column = 0; column < keys_.count(); column += kPanelKeys<F>) {
        const int64_t key = keys_.first() + column;
        const F* const saved =
            static_cast<const F*>(args_.products) + pass_.logits_.SavedAt(query, key);
        Weigh(saved, kStripKeys, query, rows.size(), key, &square_[column]);
      }
    }

    // From the products of some queries with a panel of keys, to those logits' gradients.
    HWY_INLINE void Weigh(const F* products, int64_t stride, int64_t query, int64_t rows,
                          int64_t key, F* to) const {
      const Logits<F>& logits = pass_.logits_;
      const F* const logs = &pass_.rows_.logs[query];
      const F* const gradients = &pass_.rows_.gradients[query];
      const bool* const row_mask = args_.row_mask;
      const Vecs<F, 2> bias{logits.Bias(key), logits.Bias(key + L)};
      auto dbias = Vecs<F, 2>::Zero();
      for (int64_t r = 0; r < rows; ++r) {
        HWY_UNROLL(2)
        for (int half = 0; half < 2; ++half) {
          const int64_t first = key + half * L;
          const V logit =
              logits.FromProducts(Load(products + r * stride + half * L), query + r, first);
          const V share = Exp<F>(hn::Sub(hn::Add(logit, bias[half]), hn::Set(d, logs[r])));
          V weight = hn::Mul(share, hn::Set(d, gradients[r]));
          dbias[half] = hn::Add(dbias[half], weight);
          if (row_mask && row_mask[query + r]) {
            weight = hn::MulAdd(Exp<F>(hn::Sub(logit, Load(&pass_.columns_.logs[first]))),
                                Load(&pass_.columns_.gradients[first]), weight);
          }
          Store(weight, to + r * kSide + half * L);
        }
      }
      AddTo(&pass_.dbias_[key], dbias[0]);
      AddTo(&pass_.dbias_[key + L], dbias[1]);
    }

    GradientPass& pass_;
    const LogSumExpGradArgs& args_;
    Points<F> keys_;
    Summands<F> key_summands_;
    TileLoop<Formula> loop_;
    Scratch<F> square_;
  };

  const LogSumExpGradArgs& args_;
  const ThreadPool& pool_;
  const Formula formula_;
  const Logits<F> logits_;
  const KeyGroups groups_;
  Results<F> rows_, columns_;
  Points<F> queries_;
  std::vector<Summands<F>> query_summands_;  // for each square of the block
  int64_t part_size_ = 0;
  Scratch<F> dx_parts_;
  std::vector<F> dbias_;
};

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

HWY_EXPORT(LogSumExpGrad);
template <>
void Run(const LogSumExpGradArgs& args, const ThreadPool& pool) {
  assert(args.dtype == ComputeType(args.dtype));
  HWY_DYNAMIC_DISPATCH(LogSumExpGrad)(args, pool);
}

}  // namespace normops::cpu
#endif
