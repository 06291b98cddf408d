// Nearest neighbours: plans a search, and puts its parts together.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "cc/core/search_args.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/search/search.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/search/deep-inl.h"
#include "cc/cpu/search/worker-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Whether the search has a screen. Without codes made beforehand, a few queries are faster to
// compare than the keys are to encode. Plain NEON needs more instructions to multiply bytes than
// floats, so there the screen only saves reading, which is what holds a few queries back. And the
// screen rules out little until many times k keys have been seen.
bool Screens(const SearchArgs& args) {
  const bool few_queries = args.x_rows <= 2 * Screen::kFewQueries;
  const bool saves_work = few_queries ? args.codes != nullptr : HWY_ARCH_X86;
  const bool many_keys = args.y_rows >= 2048 && args.y_rows / 128 >= args.k;
  return HasCodes(args.dtype, args.length) && ((saves_work && many_keys) || screen_is_forced);
}

// Few and long parts of the keys, since each must fill its heaps anew. That costs a screen most of
// all: from 512 queries to a thread on, more than it does for every thread to encode every key.
int64_t MinPart(const SearchArgs& args, const ThreadPool& pool) {
  // With codes made beforehand, it is enough that each thread has a panel of queries.
  if (Screens(args) && args.codes && args.x_rows >= Screen::kPanelQueries * pool.threads) {
    return args.y_rows;
  }
  if (!Screens(args) || args.x_rows < 256) return 256 * args.k;
  return args.x_rows >= 512 * pool.threads ? args.y_rows : 1024 * args.k;
}

// Whether to sort whole rows. That is shared out by query, so a large search needs many of those.
// For very long points a tile's products are too coarse to be returned.
bool IsDeep(const SearchArgs& args) {
  if (args.k < 64 || args.y_rows >= (int64_t{1} << 31) || screen_is_forced) return false;
  if (args.by_product && args.length > 4096) return false;
  // A heap of distinct ids looks through all its keys for each that comes in.
  const bool is_distinct = args.distinct_ids && args.ids;
  if (is_distinct && 128.0 * args.k * args.k > 1.0 * args.y_rows * args.length) return true;
  const bool fills_threads = args.x_rows >= kManyThreads || args.x_rows * args.y_rows < 2048 * 2048;
  return args.y_rows / 128 < args.k && fills_threads;
}

template <class T>
struct TypeTag {
  using Type = T;
};

template <class F, class Visitor>
void VisitSearchMetric(const SearchArgs& args, Visitor visit) {
  if (args.by_product) return visit(TypeTag<ProductMetric<F>>());
  VisitMetric(args.metric, [&](auto core) { visit(TypeTag<DistanceMetric<F, decltype(core)>>()); });
}

// The mean of a sample of the keys. Any centre gives the same results, but this one small codes. A
// key far from the others would carry it off, so only the nearer three quarters count.
std::vector<float> SampledCentre(const SearchArgs& args) {
  constexpr int64_t kSample = 64, kKept = kSample * 3 / 4;
  int64_t rows[kSample];
  for (int64_t i = 0; i < kSample; ++i) rows[i] = i * args.y_rows / kSample;
  Points<float> keys({args.dtype, args.y, args.length, rows}, {}, kRowsOnly);
  keys.Load({0, kSample});
  const auto mean_of = [&](const int64_t* chosen, int64_t count) HWY_ATTR {
    std::vector<float> mean(args.length);
    for (int64_t i = 0; i < count; ++i) {
      const float* const key = keys.row(chosen[i]);
#pragma omp simd
      for (int64_t c = 0; c < args.length; ++c)
        mean[c] += std::isfinite(key[c]) ? key[c] / count : 0;
    }
    return mean;
  };
  int64_t order[kSample];
  std::iota(order, order + kSample, 0);
  const std::vector<float> rough = mean_of(order, kSample);
  float squares[kSample];
  for (int64_t i = 0; i < kSample; ++i) {
    const float square = RowSum<SquaredDifference>(keys.row(i), rough.data(), args.length);
    squares[i] = std::isnan(square) ? std::numeric_limits<float>::infinity() : square;
  }
  std::sort(order, order + kSample, [&](int64_t i, int64_t j) { return squares[i] < squares[j]; });
  return mean_of(order, kKept);
}

std::vector<float> CentreFor(CodeForm form, const void* given, int64_t length) {
  const float* const centre = static_cast<const float*>(given);
  return form == CodeForm::kOffset ? std::vector<float>(centre, centre + length)
                                   : std::vector<float>(length);
}

// Returns the heaps, which refer to the two buffers. The first part's are the outputs of `args`.
template <class F>
NearestParts<F> FillHeaps(const SearchArgs& args, const Filter& filter, Matches<F>* matches,
                          Scratch<F>& spare_distances, Scratch<int64_t>& spare_indices,
                          const ThreadPool& pool) {
  const PairPlan<F> plan(args, MinPart(args, pool), Screens(args) ? 1 : 2, pool);
  NearestParts<F> nearest{args, plan.parts};
  spare_distances.resize(nearest.spare_size());
  spare_indices.resize(nearest.spare_size());
  nearest.spare_distances = spare_distances.data();
  nearest.spare_indices = spare_indices.data();
  SearchJob<F> job{args, pool, nearest, filter, matches, {}};
  std::vector<float> centre;
  if (Screens(args)) {
    const CodeForm form = args.code_form();
    centre = form == CodeForm::kOffset && !args.codes ? SampledCentre(args)
                                                      : CentreFor(form, args.centre, args.length);
    job.codes = {form, args.length, centre.data()};
  }
  VisitSearchMetric<F>(args, [&](auto metric) {
    using Worker = SearchWorker<typename decltype(metric)::Type>;
    ForEachTask(args, plan, pool, [&]() HWY_ATTR { return Worker(job); });
  });
  return nearest;
}

// From a sorted heap to the results.
template <class F>
void Present(const SearchArgs& args, Nearest<F> found) {
  for (int64_t i = 0; i < args.k; ++i) {
    if (found.indices[i] >= args.y_rows) {
      found.indices[i] = -1;
      found.distances[i] = std::numeric_limits<F>::infinity();
    }
    if (args.by_product) found.distances[i] = -found.distances[i];
  }
}

template <class F>
void SearchIn(const SearchArgs& args, const ThreadPool& pool) {
  if (args.y_rows == 0) {
    for (int64_t query = 0; query < args.x_rows; ++query) {
      const Nearest<F> none = NearestParts<F>{args, 1}.At(0, query);
      none.Clear();
      Present(args, none);
    }
    return;
  }
  const Filter filter(args, pool);
  if (Selection::Pays(args, filter)) {
    const Selection selection(args, filter);
    SearchIn<F>(selection.args(), pool);
    ++selected_searches;
    return selection.RestoreIndices();
  }
  if (IsDeep(args)) {
    ++deep_searches;
    return VisitSearchMetric<F>(args, [&](auto metric) {
      DeepSearch<typename decltype(metric)::Type>(args, filter, pool);
    });
  }
  Scratch<F> spare_distances;
  Scratch<int64_t> spare_indices;
  const auto nearest = FillHeaps<F>(args, filter, nullptr, spare_distances, spare_indices, pool);
  const Partition queries(args.x_rows, CeilDiv(4096, args.k), 1);
  const int threads = ThreadsForPairs(1.0 * args.x_rows * args.y_rows, args.length, pool);
  ParallelFor(pool, threads, queries.parts(), [&](int64_t part) {
    pool.ThrowIfCancelled();
    for (int64_t query = queries.begin(part); query < queries.begin(part + 1); ++query) {
      const Nearest<F> best = nearest.At(0, query);
      for (int64_t other = 1; other < nearest.parts; ++other) {
        const Nearest<F> more = nearest.At(other, query);
        for (int64_t i = 0; i < args.k; ++i)
          OfferToHeap(args, best, more.distances[i], more.indices[i]);
      }
      best.Sort();
      Present(args, best);
    }
  });
}

template <class F>
void WithinIn(const WithinArgs& args, const ThreadPool& pool) {
  Matches<F> matches(args);
  if (args.x_rows > 0 && args.y_rows > 0 && !std::isnan(matches.radius())) {
    Scratch<F> radii(args.x_rows), spare_distances;
    Scratch<int64_t> indices(args.x_rows), spare_indices;
    SearchArgs search = args;
    search.k = 1;
    search.distances = radii.data();
    search.indices = indices.data();
    try {
      FillHeaps<F>(search, Filter(search, pool), &matches, spare_distances, spare_indices, pool);
    } catch (const typename Matches<F>::TooMany&) {  // which the total will show
    }
  }
  matches.Present();
}

void Within(const WithinArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) { WithinIn<decltype(compute)>(args, pool); });
}

void Search(const SearchArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) { SearchIn<decltype(compute)>(args, pool); });
}

void Encode(const EncodeArgs& args, const ThreadPool& pool) {
  const bool sketches = args.axes.matrix != nullptr;
  const int64_t bytes = CodeBytes(sketches ? args.axes.columns : args.length);
  if (!HasCodes(args.dtype, args.length)) {
    return void(std::fill_n(args.codes, args.rows * bytes, 255));
  }
  const std::vector<float> centre = CentreFor(args.form, args.centre, args.length);
  const Partition blocks(args.rows, BlockKeys<float>(args.length), 1);
  RunWorkers(pool, pool.threads, blocks.parts(), [&](TaskQueue& queue) HWY_ATTR {
    for (Points<float> keys({args.dtype, args.keys, args.length}, {}, kRowsOnly); !queue.empty();
         queue.pop()) {
      keys.Load(blocks[queue.front()]);
      const CodeSpace space{args.form, args.length, centre.data()};
      uint8_t* const rows = args.codes + keys.first() * bytes;
      if (sketches) {
        SketchKeys(space, args.axes, keys.row(0), keys.count(), rows);
      } else {
        EncodeKeys(space, keys.row(0), keys.count(), rows);
      }
    }
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Search);
template <>
void Run(const SearchArgs& args, const ThreadPool& pool) {
  assert(args.batch == 1 && args.k >= 0);
  if (args.x_rows > 0 && args.k > 0) HWY_DYNAMIC_DISPATCH(Search)(args, pool);
}

template <>
void Run(const NeighborArgs& args, const ThreadPool& pool) {
  assert(1 <= args.k && args.k <= args.y_rows - args.exclude_self);
  Run(SearchArgs{args}, pool);
}

HWY_EXPORT(Within);
template <>
void Run(const WithinArgs& args, const ThreadPool& pool) {
  assert(args.batch == 1 && args.k >= 0);
  HWY_DYNAMIC_DISPATCH(Within)(args, pool);
}

HWY_EXPORT(Encode);
template <>
void Run(const EncodeArgs& args, const ThreadPool& pool) {
  if (args.rows > 0) HWY_DYNAMIC_DISPATCH(Encode)(args, pool);
}

}  // namespace normops::cpu
#endif
