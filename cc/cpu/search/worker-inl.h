// The reducer that keeps the k best keys of each query.
//
// Each block of keys goes through the sketches and then the screen, or through the screen alone, as
// far as those pay, and otherwise through the tile loop. Which it is depends on what the thread has
// found so far, and the result must not. So wherever there is a screen, the tile loop only rules
// keys out too, and every distance that is kept comes from Entry.
//
// A search within a radius is the same with k = 1, and a heap that holds the radius and never
// changes.
#if defined(NORMOPS_CPU_SEARCH_WORKER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SEARCH_WORKER_INL_H_
#undef NORMOPS_CPU_SEARCH_WORKER_INL_H_
#else
#define NORMOPS_CPU_SEARCH_WORKER_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "cc/core/nearest.h"
#include "cc/cpu/base/counters.h"
#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"
#include "cc/cpu/search/backoff.h"
#include "cc/cpu/search/key_order.h"
#include "cc/cpu/search/matches.h"
#include "cc/cpu/search/screen.h"
#include "cc/cpu/search/sketches.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// What the threads of a search share.
template <class F>
struct SearchJob {
  const SearchArgs& args;
  const ThreadPool& pool;
  const NearestParts<F>& nearest;
  const Filter& filter;
  Matches<F>* matches;             // if the search is within a radius
  std::optional<CodeSpace> codes;  // if there is a screen
};

template <class F>
HWY_INLINE void OfferToHeap(const SearchArgs& args, Nearest<F> heap, F distance, int64_t key) {
  if (args.distinct_ids && args.ids) return heap.OfferDistinct(distance, key, args.ids);
  heap.Offer(distance, key);
}

template <class Metric>
class SearchWorker {
  using F = typename Metric::F;
  using Limits = std::numeric_limits<F>;
  static constexpr Tag<F> d{};
  // A survivor costs about as much as this many pairs of the tile loop.
  static constexpr int64_t kSurvivorCost = 6;
  // The sketches take whole blocks, of about so many keys together.
  static constexpr int64_t kMinSketchedKeys = 512, kMaxSketchedKeys = 2048;
  // The nominees come from one key in so many, but from so many at least for each of the k.
  static constexpr int64_t kKeysForASample = 32, kMinSamples = 32;
  // The processor goes on through a longer key by itself.
  static constexpr int64_t kMaxPrefetchedBytes = 4096;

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
    if (job.codes) screen_ = Screen{{*job.codes}};
    if (job.codes && args_.sketches) sketches_ = SketchScreen{{*job.codes}, args_.axes};
    if (job.filter.has_signatures()) signatures_.resize(StretchKeys());
  }

  void Run(const PairTask& task) {
    task_ = task;
    blocks_.LoadQueries(task);
    for (int64_t query = 0; query < task.queries.size(); ++query) {
      Heap(query).Clear();
      settled_[query] = false;
      patterns_[query] = job_.filter.PatternOf(task.queries.begin + query);
      if (job_.matches) {
        Heap(query).distances[0] = job_.matches->radius();
      } else if (TiesWithAllKeys(query)) {
        Settle(query);
      }
    }
    if constexpr (std::is_same_v<F, float>) {
      if (screen_) {
        given_queries_.Load(task.queries);
        screen_->Load(given_queries_.row(0), task.queries.size());
        if (sketches_) sketches_->Load(given_queries_.row(0), task.queries.size());
        for (int64_t query = 0; query < task.queries.size(); ++query) {
          screen_->SetPattern(query, patterns_[query]);
          if (sketches_) sketches_->SetPattern(query, patterns_[query]);
        }
        screen_is_behind_ = true;
      }
    }
    // A heap that is empty rules nothing out.
    const bool has_bounds = job_.matches || BoundByNominees();
    Backoff by_screen(has_bounds ? 0 : 1), by_sketches(has_bounds ? 0 : 1);
    ForEachBlockSpreadOut(task.keys, StretchKeys(), [&](Range stretch) HWY_ATTR {
      job_.pool.ThrowIfCancelled();
      if (job_.matches) job_.matches->Add(found_);
      if (sketches_ && by_sketches.Try([&]() HWY_ATTR { return TrySketches(stretch); })) return;
      const int64_t block = BlockKeys<F>(args_.length);
      for (int64_t first = stretch.begin; first < stretch.end; first += block) {
        const Range keys{first, std::min(first + block, stretch.end)};
        if (!screen_ || !by_screen.Try([&]() HWY_ATTR { return TryScreen(keys); })) Sweep(keys);
      }
    });
    if (job_.matches) job_.matches->Add(found_);
    sketched_tasks += by_sketches.has_paid();
    screened_tasks += by_sketches.has_paid() || by_screen.has_paid();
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

  // The keys are visited in stretches of whole blocks.
  int64_t StretchKeys() const {
    const int64_t block = BlockKeys<F>(args_.length);
    if (!sketches_) return block;
    // A few queries wait on memory at the start of each stretch, so long ones suit them. But the
    // first stretch gets no help from the sketches, and must stay a small share of the keys.
    const int64_t wanted = args_.x_rows <= Screen::kFewQueries ? args_.y_rows / 256 : 0;
    return RoundUp(std::clamp(wanted, kMinSketchedKeys, kMaxSketchedKeys), block);
  }

  // A zero query has the same cosine, or product, with every finite key.
  bool TiesWithAllKeys(int64_t query) const {
    if (args_.code_form() == CodeForm::kOffset) return false;
    return RowIsZero(blocks_.queries.row(query), args_.length);
  }

  // No bound can rule out a key that ties, so each would be measured. But ties go to the lower
  // index, so the first keys that fill the heap are this query's answer.
  HWY_NOINLINE void Settle(int64_t query) {
    for (int64_t key = task_.keys.begin; key < task_.keys.end; ++key) {
      if (!Allows(query, key)) continue;
      key_rows_.Load({key, key + 1});
      Offer(query, key, Measure(query, key_rows_, 0));
      if (!std::isnan(Heap(query).bound())) break;
    }
    settled_[query] = true;
  }

  // Fills each heap with the distance that its query's nominees reach, but with no keys. The search
  // will meet the nominees again, or better keys. Returns false where that would not pay.
  HWY_NOINLINE bool BoundByNominees() {
    if (!sketches_ || args_.x_rows <= Screen::kFewQueries) return false;
    const int64_t sampled = std::max(task_.keys.size() / kKeysForASample, kMinSamples * args_.k);
    if (sampled > task_.keys.size() / 4 && !screen_is_forced) return false;
    CatchUpScreen();
    nominees_.Reset(task_.queries.size(), args_.k);
    int64_t seen = 0;
    ForEachBlockSpreadOut(task_.keys, StretchKeys(), [&](Range stretch) HWY_ATTR {
      if (seen > sampled) return;
      job_.pool.ThrowIfCancelled();
      stretch.end -= stretch.size() % kPanelSketches;
      sketches_->Nominate(args_.sketches, Sign(stretch), stretch, nominees_);
      seen += stretch.size();
    });
    std::vector<int64_t> keys;
    for (int64_t query = 0; query < task_.queries.size(); ++query) {
      if (settled_[query]) continue;
      nominees_.List(query, keys);
      const F bound = KthDistanceAmong(query, keys);
      Heap(query).Clear();
      std::fill_n(Heap(query).distances, args_.k, bound);
    }
    screen_is_behind_ = true;
    return true;
  }

  // Of as many of these keys as fill the query's heap, and a few more. NaN if they do not fill it.
  F KthDistanceAmong(int64_t query, const std::vector<int64_t>& keys) {
    const size_t enough = args_.k + args_.k / 4;
    for (size_t i = 0; i < keys.size() && (i < enough || std::isnan(Heap(query).bound())); ++i) {
      if (i + 1 < std::min(enough, keys.size())) PrefetchKey(keys[i + 1]);
      if (!Allows(query, keys[i])) continue;
      key_rows_.Load({keys[i], keys[i] + 1});
      Offer(query, keys[i], Measure(query, key_rows_, 0));
    }
    return Heap(query).bound();
  }

  HWY_INLINE void PrefetchKey(int64_t key) const {
    const int64_t bytes = args_.length * SizeOf(args_.dtype);
    const auto* const keys = static_cast<const uint8_t*>(args_.y);
    for (int64_t i = 0; i < std::min(bytes, kMaxPrefetchedBytes); i += 64)
      Prefetch(keys, key * bytes + i);
  }

  // The entry from which on a key of the block that is being swept cannot get in; NaN if any may.
  F TileBeyond(int64_t query) const {
    if (settled_[query]) return -Limits::infinity();
    const Nearest<F> heap = Heap(query);
    F distance = heap.bound();
    if (heap.Admits(distance, blocks_.keys.first())) {
      // This block comes before the heap's worst key, and so wins a tie with it.
      if (!std::isfinite(distance)) return Limits::quiet_NaN();
      distance += std::fabs(distance) * Limits::epsilon() + Limits::min();
    }
    const F beyond = metric_.EntryBeyond(distance);
    return remeasures_ ? metric_.TileEntryBeyond(beyond, blocks_.queries, query, largest_key_)
                       : beyond;
  }

  // The screen always lets a tie through.
  void UpdateScreen(int64_t query) {
    const F beyond = metric_.EntryBeyond(Heap(query).bound());
    const auto update = [&](QueryBounds& bounds) {
      settled_[query] ? bounds.RuleOutAll(query) : bounds.SetBeyond(query, beyond);
    };
    update(*screen_);
    if (sketches_) update(*sketches_);
  }

  void CatchUpScreen() {
    if (!std::exchange(screen_is_behind_, false)) return;
    for (int64_t query = 0; query < task_.queries.size(); ++query) UpdateScreen(query);
  }

  // Null if the filter has none.
  const int32_t* Sign(Range keys) {
    if (signatures_.empty()) return nullptr;
    job_.filter.Sign(keys, signatures_.data());
    return signatures_.data();
  }

  HWY_NOINLINE void Sweep(Range keys) {
    Sign(keys);
    blocks_.keys.Load(keys);
    if (remeasures_) largest_key_ = metric_.LargestKey(blocks_.keys);
    for (int64_t query = 0; query < task_.queries.size(); ++query) {
      tile_beyond_[query] = TileBeyond(query);
    }
    blocks_.Sweep(keys, *this);
    screen_is_behind_ = true;
  }

  HWY_NOINLINE void OfferRow(const PairTile<F>& tile, int64_t row) {
    const int64_t query = tile.query + row;
    bool changed = false;
    for (int64_t column = 0; column < tile.columns; column += kLanes<F>) {
      auto near = hn::AndNot(hn::Ge(tile.Entries(row, column), hn::Set(d, tile_beyond_[query])),
                             tile.Inside(column));
      if (!signatures_.empty()) near = hn::And(near, Matching(query, tile.key + column));
      if (hn::AllFalse(d, near)) continue;
      F distances[kLanes<F>];
      if (!remeasures_) Store(metric_.Distances(tile, row, column), distances);
      ForEachLane<F>(near, [&](int64_t lane) HWY_ATTR {
        const int64_t key = tile.key + column + lane;
        if (!Allows(query, tile.keys->first() + key)) return;
        changed |= Offer(query, tile.keys->first() + key,
                         remeasures_ ? Measure(query, *tile.keys, key) : distances[lane]);
      });
    }
    if (changed) tile_beyond_[query] = TileBeyond(query);
  }

  // Of a SIMD vector of the block's keys.
  HWY_INLINE auto Matching(int64_t query, int64_t key) const {
    const hn::Rebind<int32_t, Tag<F>> d32;
    const auto differences =
        hn::Xor(hn::LoadU(d32, &signatures_[key]), hn::Set(d32, patterns_[query].bits));
    const auto wrong = hn::And(differences, hn::Set(d32, patterns_[query].mask));
    if constexpr (sizeof(F) == 4) {
      return hn::RebindMask(d, hn::Eq(wrong, hn::Zero(d32)));
    } else {
      return hn::Eq(hn::PromoteTo(d, wrong), hn::Zero(d));
    }
  }

  // Both return false, with nothing done, if too many pairs survive for them to pay.
  HWY_NOINLINE bool TrySketches(Range keys) {
    CatchUpScreen();
    const int64_t pairs = task_.queries.size() * keys.size();
    const int64_t limit = screen_is_forced ? pairs : pairs * sketches_->MaxSurvivingShare();
    if (!sketches_->Run(args_.sketches, Sign(keys), keys, limit, survivors_)) return false;
    screen_->Thin(CodesOf(keys), keys.size(), survivors_);
    MeasureSurvivors(keys);
    return true;
  }

  HWY_NOINLINE bool TryScreen(Range keys) {
    CatchUpScreen();
    const int64_t pairs = task_.queries.size() * keys.size();
    const int64_t cost = metric_.method() == SumMethod::kByRows ? 2 : kSurvivorCost;
    const int64_t limit = screen_is_forced ? pairs : pairs / cost;
    if (!screen_->Run(CodesOf(keys), Sign(keys), keys.size(), limit, survivors_)) return false;
    MeasureSurvivors(keys);
    return true;
  }

  HWY_NOINLINE void MeasureSurvivors(Range keys) {
    // Loading may mean normalising, which is not worth it for a whole block if few keys are needed.
    const bool few = static_cast<int64_t>(survivors_.size()) < keys.size();
    for (size_t i = 0; i < survivors_.size(); ++i) {
      const int64_t query = survivors_[i].query, key = keys.begin + survivors_[i].key;
      // The codes have stood in for it so far, so the next key is not in cache.
      if (args_.codes && i + 1 < survivors_.size()) PrefetchKey(keys.begin + survivors_[i + 1].key);
      if (!Allows(query, key)) continue;
      key_rows_.Load(few ? Range{key, key + 1} : keys);
      const F distance = Measure(query, key_rows_, key - key_rows_.first());
      if (Offer(query, key, distance)) UpdateScreen(query);
    }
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

  // To ask this takes less time than to measure the pair.
  HWY_INLINE bool Allows(int64_t query, int64_t key) const {
    return job_.filter.allows_all() || job_.filter.Allows(task_.queries.begin + query, key);
  }

  // For a key that the filter allows. Returns whether the heap may have changed.
  HWY_INLINE bool Offer(int64_t query, int64_t key, F distance) {
    const Nearest<F> heap = Heap(query);
    if (!heap.Admits(distance, key) || settled_[query]) return false;
    if (job_.matches) {
      found_.push_back({task_.queries.begin + query, distance, key});
      return false;
    }
    OfferToHeap(args_, heap, distance, key);
    return true;
  }

  const SearchJob<F>& job_;
  const SearchArgs& args_;
  PairTask task_;
  BlockPair<Metric> blocks_;
  const Metric& metric_;

  // Whether a tile's entries only rule keys out, as the file's head explains.
  const bool remeasures_;
  F largest_key_ = 0;
  F tile_beyond_[kMaxBlockQueries];
  bool settled_[kMaxBlockQueries];
  Pattern patterns_[kMaxBlockQueries];
  std::vector<int32_t> signatures_;  // of the current block of keys, if the filter has any
  std::vector<typename Matches<F>::Match> found_;

  std::optional<Screen> screen_;
  std::optional<SketchScreen> sketches_;
  Nominees nominees_;
  bool screen_is_behind_ = true;  // whether the heaps have changed since it was updated
  Points<F> given_queries_, given_keys_, key_rows_;
  Scratch<uint8_t> key_codes_;
  std::vector<Survivor> survivors_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SEARCH_WORKER_INL_H_
