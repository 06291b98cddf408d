// The reducer that keeps the k best keys of each query.
//
// Each block of keys goes through the screen where that pays, and otherwise through the tile loop.
// Which it is depends on what the thread has found so far, and the result must not. So wherever
// there is a screen, the tile loop only rules keys out too, and every distance that is kept comes
// from Entry.
#if defined(NORMOPS_CPU_SEARCH_WORKER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SEARCH_WORKER_INL_H_
#undef NORMOPS_CPU_SEARCH_WORKER_INL_H_
#else
#define NORMOPS_CPU_SEARCH_WORKER_INL_H_
#endif

#include <algorithm>
#include <optional>
#include <vector>

#include "cc/core/nearest.h"
#include "cc/cpu/base/counters.h"
#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"
#include "cc/cpu/search/screen.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

class Exclusions {
 public:
  explicit Exclusions(const SearchArgs& args)
      : args_(args), sorted_(args.excluded, args.excluded + args.x_rows * args.excluded_per_query) {
    for (auto row = sorted_.begin(); row < sorted_.end(); row += args.excluded_per_query) {
      std::sort(row, row + args.excluded_per_query);
    }
  }

  bool Has(int64_t query, int64_t key) const {
    if (args_.exclude_self && key == query) return true;
    const auto row = sorted_.begin() + query * args_.excluded_per_query;
    return !sorted_.empty() && std::binary_search(row, row + args_.excluded_per_query,
                                                  args_.ids ? args_.ids[key] : key);
  }

 private:
  const SearchArgs& args_;
  std::vector<int64_t> sorted_;
};

// What the threads of a search share.
template <class F>
struct SearchJob {
  const SearchArgs& args;
  const ThreadPool& pool;
  const NearestParts<F>& nearest;
  const Exclusions& exclusions;
  std::optional<CodeSpace> codes;  // if there is a screen
};

template <class Metric>
class SearchWorker {
  using F = typename Metric::F;
  static constexpr Tag<F> d{};
  // A survivor costs about as much as this many pairs of the tile loop.
  static constexpr int64_t kSurvivorCost = 6;
  static constexpr int64_t kLongestPause = 32;

 public:
  explicit SearchWorker(const SearchJob<F>& job)
      : job_(job),
        args_(job.args),
        blocks_(args_),
        metric_(blocks_.metric),
        remeasures_((job.codes || args_.by_product) && metric_.method() == SumMethod::kProducts),
        given_queries_({args_.dtype, args_.x, args_.length}, {}, kRowsOnly),
        given_keys_({args_.dtype, args_.y, args_.length}, {}, kRowsOnly),
        key_rows_({args_.dtype, args_.y, args_.length}, {metric_.form().unit_length}, kRowsOnly) {
    if (job.codes) screen_ = Screen{*job.codes};
  }

  void Run(const PairTask& task) {
    task_ = task;
    blocks_.LoadQueries(task);
    for (int64_t query = 0; query < task.queries.size(); ++query) Heap(query).Clear();
    if constexpr (std::is_same_v<F, float>) {
      if (screen_) {
        given_queries_.Load(task.queries);
        screen_->Load(given_queries_.row(0), task.queries.size());
      }
    }
    // While the heaps fill, and on data that defeats it, the screen is tried less and less often.
    int64_t pause = 1, next_pause = 1, screened = 0;
    ForEachBlock(task.keys, BlockKeys<F>(args_.length), job_.pool, [&](Range keys) HWY_ATTR {
      if (!screen_ || pause-- > 0) return Sweep(keys);
      const bool paid = TryScreen(keys);
      pause = paid ? 0 : next_pause;
      next_pause = paid ? 1 : std::min(next_pause + next_pause / 2 + 1, kLongestPause);
      screened += paid;
    });
    if (screened > 0) ++screened_tasks;
  }

  HWY_INLINE void operator()(const PairTile<F>& tile) {
    for (int64_t row = 0, rows = tile.rows; row < rows; ++row) {
      const Vec<F> limit = hn::Set(d, tile_beyond_[tile.query + row]);
      const auto far =
          hn::And(hn::Ge(tile.Entries(row, 0), limit), hn::Ge(tile.Entries(row, kLanes<F>), limit));
      if (HWY_UNLIKELY(!hn::AllTrue(d, far))) OfferRow(tile, row);
    }
  }

 private:
  Nearest<F> Heap(int64_t query) const {
    return job_.nearest.At(task_.part, task_.queries.begin + query);
  }

  // The entry from which on a key cannot get in. Keys come in ascending order, so a tie loses.
  F Beyond(int64_t query) const { return metric_.EntryBeyond(Heap(query).bound()); }

  void UpdateTileBeyond(int64_t query) {
    const F beyond = Beyond(query);
    tile_beyond_[query] =
        remeasures_ ? metric_.TileEntryBeyond(beyond, blocks_.queries, query, largest_key_)
                    : beyond;
  }

  HWY_NOINLINE void Sweep(Range keys) {
    blocks_.keys.Load(keys);
    if (remeasures_) largest_key_ = metric_.LargestKey(blocks_.keys);
    if (remeasures_ || screen_ || keys.begin == task_.keys.begin) {
      for (int64_t query = 0; query < task_.queries.size(); ++query) UpdateTileBeyond(query);
    }
    blocks_.Sweep(keys, *this);
    screen_is_behind_ = true;
  }

  HWY_NOINLINE void OfferRow(const PairTile<F>& tile, int64_t row) {
    const int64_t query = tile.query + row;
    for (int64_t column = 0; column < tile.columns; column += kLanes<F>) {
      const auto near = hn::AndNot(
          hn::Ge(tile.Entries(row, column), hn::Set(d, tile_beyond_[query])), tile.Inside(column));
      if (hn::AllFalse(d, near)) continue;
      F distances[kLanes<F>];
      if (!remeasures_) Store(metric_.Distances(tile, row, column), distances);
      ForEachLane<F>(near, [&](int64_t lane) HWY_ATTR {
        const int64_t key = tile.key + column + lane;
        Offer(query, tile.keys->first() + key,
              remeasures_ ? Measure(query, *tile.keys, key) : distances[lane]);
      });
    }
    UpdateTileBeyond(query);
  }

  // Searches the block one way or the other, and returns whether the screen did it.
  HWY_NOINLINE bool TryScreen(Range keys) {
    for (int64_t query = 0; screen_is_behind_ && query < task_.queries.size(); ++query) {
      screen_->SetBeyond(query, Beyond(query));
    }
    screen_is_behind_ = false;
    const int64_t pairs = task_.queries.size() * keys.size();
    const int64_t limit =
        metric_.method() == SumMethod::kByRows ? pairs / 2 : pairs / kSurvivorCost;
    if (!screen_->Run(CodesOf(keys), keys.size(), limit, survivors_)) {
      Sweep(keys);
      return false;
    }
    // Loading may mean normalising, which is not worth it for a whole block if few keys are needed.
    const bool few = static_cast<int64_t>(survivors_.size()) < keys.size();
    for (const auto [query, place] : survivors_) {
      const int64_t key = keys.begin + place;
      key_rows_.Load(few ? Range{key, key + 1} : keys);
      const F distance = Measure(query, key_rows_, key - key_rows_.first());
      if (Offer(query, key, distance)) screen_->SetBeyond(query, Beyond(query));
    }
    return true;
  }

  const uint8_t* CodesOf(Range keys) {
    if (args_.codes) return args_.codes + keys.begin * CodeBytes(args_.length);
    if constexpr (std::is_same_v<F, float>) {
      given_keys_.Load(keys);
      key_codes_.resize(keys.size() * CodeBytes(args_.length));
      EncodeKeys(*job_.codes, given_keys_.row(0), keys.size(), key_codes_.data());
    }
    return key_codes_.data();
  }

  HWY_INLINE F Measure(int64_t query, const Points<F>& keys, int64_t key) const {
    const F entry = metric_.Entry(blocks_.queries.row(query), keys.row(key));
    return metric_.Distance(entry, blocks_.queries, query, keys, key);
  }

  // Returns whether the heap may have changed.
  HWY_INLINE bool Offer(int64_t query, int64_t key, F distance) const {
    const Nearest<F> heap = Heap(query);
    if (distance >= heap.bound() || job_.exclusions.Has(task_.queries.begin + query, key))
      return false;
    heap.Offer(distance, key);
    return true;
  }

  const SearchJob<F>& job_;
  const SearchArgs& args_;
  PairTask task_;
  BlockPair<Metric> blocks_;
  const Metric& metric_;

  const bool remeasures_;
  F largest_key_ = 0;
  F tile_beyond_[kMaxBlockQueries];

  std::optional<Screen> screen_;
  bool screen_is_behind_ = true;  // the heaps
  Points<F> given_queries_, given_keys_, key_rows_;
  Scratch<uint8_t> key_codes_;
  std::vector<Survivor> survivors_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SEARCH_WORKER_INL_H_
