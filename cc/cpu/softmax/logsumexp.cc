// pairwise_logsumexp: the reducer that keeps a sum of exponentials for each row, and for each
// column.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cc/core/logsumexp_args.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/softmax/logsumexp.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/softmax/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// sum * exp(shift). The shift is one of the logits so far, and none of those is far above it.
template <class F>
struct ExpSum {
  void Add(ExpSum other) {
    if (other.shift > shift) std::swap(*this, other);
    sum += other.shift == shift ? other.sum : other.sum * std::exp(double{other.shift} - shift);
  }
  // Writes result i, and its rounding error if `errors` is not null.
  void StoreLog(int64_t i, void* logs, double* errors) const {
    const F log = static_cast<F*>(logs)[i] = shift + std::log(sum);
    if (errors != nullptr) errors[i] = (double{log} - shift) - std::log(sum);
  }

  F shift = std::numeric_limits<F>::lowest();
  double sum = 0;
};

template <class F>
class LogSumExpPass {
  using Formula = InnerProducts<F, 1>;
  using V = Vec<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // A row's shift is raised only for a logit this far above it, so that this is rare.
  static constexpr F kHeadroom = 8;

 public:
  LogSumExpPass(const LogSumExpArgs& args, const ThreadPool& pool)
      : args_(args),
        pool_(pool),
        formula_(args.x_rows, args.length),
        logits_(args),
        groups_(args.y_rows),
        queries_({args.dtype, args.x, args.length}, formula_.form(), kQueries),
        column_sums_(args.row_mask ? args.y_rows : 0) {}

  void Run() {
    const int threads = ThreadsForPairs(1.0 * args_.x_rows * args_.y_rows, args_.length, pool_);
    const Partition blocks(args_.x_rows, kMaxBlockQueries, kTileRows);
    for (int64_t block = 0; block < blocks.parts(); ++block) {
      queries_.Load(blocks[block]);
      const int64_t count = queries_.count();
      row_sums_.assign(groups_.count() * count, {});
      RunWorkers(pool_, threads, groups_.count(), [&](TaskQueue& queue) HWY_ATTR {
        for (Worker worker(*this); !queue.empty(); queue.pop()) worker.Run(queue.front());
      });
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t group = 1; group < groups_.count(); ++group)
          row_sums_[i].Add(row_sums_[group * count + i]);
        row_sums_[i].StoreLog(queries_.first() + i, args_.rows, args_.row_errors);
      }
    }
    for (size_t i = 0; i < column_sums_.size(); ++i) {
      column_sums_[i].StoreLog(i, args_.columns, args_.column_errors);
    }
  }

 private:
  class Worker {
   public:
    explicit Worker(LogSumExpPass& pass)
        : pass_(pass),
          args_(pass.args_),
          keys_({args_.dtype, args_.y, args_.length}, pass.formula_.form(), kKeys),
          loop_(pass.formula_) {}

    HWY_NOINLINE void Run(int64_t group) {
      const Points<F>& queries = pass_.queries_;
      rows_ = pass_.row_sums_.data() + group * queries.count();
      ForEachBlock(
          pass_.groups_[group], BlockKeys<F>(args_.length), pass_.pool_, [&](Range keys) HWY_ATTR {
            keys_.Load(keys);
            if (args_.row_mask) {
              column_shifts_.assign(keys.size() + kStripKeys, ExpSum<F>().shift);
              column_terms_.assign(keys.size() + kStripKeys, 0);
            }
            loop_.Sweep(queries, {0, queries.count()}, keys_, {0, keys.size()}, *this);
            for (int64_t i = 0; args_.row_mask && i < keys.size(); ++i) {
              pass_.column_sums_[keys.begin + i].Add({column_shifts_[i], column_terms_[i]});
            }
          });
    }

    HWY_INLINE void operator()(const PairTile<F>& tile) {
      const int64_t query = tile.queries->first() + tile.query, key = keys_.first() + tile.key;
      if (args_.products) Save(tile, query, key);
      if (args_.row_mask) {
        AddToColumns(tile, 0, query, key);
        AddToColumns(tile, L, query, key + L);
      }
      const Logits<F>& logits = pass_.logits_;
      const V left_bias = logits.Bias(key), right_bias = logits.Bias(key + L);
      const bool first = tile.key == 0, last = tile.key + tile.kColumns >= keys_.count();
      for (int64_t r = 0, rows = tile.rows; r < rows; ++r) {
        ExpSum<F>& total = rows_[tile.query + r];
        const V left = hn::Add(logits.FromProducts(tile.Entries(r, 0), query + r, key), left_bias);
        const V right =
            hn::Add(logits.FromProducts(tile.Entries(r, L), query + r, key + L), right_bias);
        V terms = first ? hn::Zero(d) : row_terms_[r];
        const V larger = hn::Max(left, right), excess = hn::Sub(larger, hn::Set(d, total.shift));
        if (HWY_UNLIKELY(!hn::AllTrue(d, hn::Le(excess, hn::Set(d, kHeadroom))))) {
          const F shift = std::max(total.shift, hn::ReduceMax(d, larger));
          const V factor = Exp<F>(hn::Set(d, total.shift - shift));
          terms = hn::Mul(terms, factor);
          total = {shift, total.sum * hn::GetLane(factor)};
        }
        const V shift = hn::Set(d, total.shift);
        terms =
            hn::Add(terms, hn::Add(Exp<F>(hn::Sub(left, shift)), Exp<F>(hn::Sub(right, shift))));
        row_terms_[r] = terms;
        if (last) total.sum += hn::ReduceSum(d, terms);
      }
    }

   private:
    HWY_INLINE void Save(const PairTile<F>& tile, int64_t query, int64_t key) const {
      F* to = static_cast<F*>(args_.products) + pass_.logits_.SavedAt(query, key);
      for (int64_t r = 0; r < tile.rows; ++r, to += kStripKeys) {
        Store(tile.Entries(r, 0), to);
        Store(tile.Entries(r, L), to + L);
      }
    }

    // A lane is a column here, so its shift can be the largest logit itself.
    HWY_INLINE void AddToColumns(const PairTile<F>& tile, int64_t column, int64_t query,
                                 int64_t key) {
      F* const shifts = &column_shifts_[tile.key + column];
      F* const terms = &column_terms_[tile.key + column];
      auto logits = Vecs<F, kTileRows>::Zero();
      V shift = Load(shifts);
      HWY_UNROLL(6)
      for (int r = 0; r < kTileRows; ++r) {
        logits[r] = r < tile.rows && args_.row_mask[query + r]
                        ? pass_.logits_.FromProducts(tile.Entries(r, column), query + r, key)
                        : hn::Set(d, Logits<F>::kNone);
        shift = hn::Max(shift, logits[r]);
      }
      V sum = hn::Zero(d);
      HWY_UNROLL(6)
      for (int r = 0; r < kTileRows; ++r) sum = hn::Add(sum, Exp<F>(hn::Sub(logits[r], shift)));
      Store(hn::MulAdd(Load(terms), Exp<F>(hn::Sub(Load(shifts), shift)), sum), terms);
      Store(shift, shifts);
    }

    LogSumExpPass& pass_;
    const LogSumExpArgs& args_;
    Points<F> keys_;
    TileLoop<Formula> loop_;
    ExpSum<F>* rows_ = nullptr;  // this group's
    // What the current block of keys adds to the tile's rows, and to its own columns.
    Vecs<F, kTileRows> row_terms_;
    std::vector<F> column_shifts_, column_terms_;
  };

  const LogSumExpArgs& args_;
  const ThreadPool& pool_;
  const Formula formula_;
  const Logits<F> logits_;
  const KeyGroups groups_;
  Points<F> queries_;
  std::vector<ExpSum<F>> row_sums_;  // (groups, the block's queries)
  std::vector<ExpSum<F>> column_sums_;
};

void LogSumExpOfPairs(const LogSumExpArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    if (args.x_rows > 0 && args.y_rows > 0) return LogSumExpPass<F>(args, pool).Run();
    std::fill_n(static_cast<F*>(args.rows), args.x_rows, Logits<F>::kNone);
    std::fill_n(static_cast<F*>(args.columns), args.row_mask ? args.y_rows : 0, Logits<F>::kNone);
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

}  // namespace normops::cpu
#endif
