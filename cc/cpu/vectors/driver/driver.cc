#include "cc/cpu/vectors/driver/driver.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cc/cpu/base/scalar.h"
#include "cc/cpu/base/scratch.h"

namespace normops::cpu {
namespace {

// Sums over vectors, one for each channel. Terms gather in F, which is fast, and move to double
// before their rounding errors add up.
template <class F>
class ChannelSums {
 public:
  ChannelSums(int terms, int64_t channels)
      : stride_(RoundUp(channels, kMaxLanes)), recent_(terms * stride_), totals_(terms * stride_) {
    std::fill(recent_.begin(), recent_.end(), F{0});
  }

  // From a channel on. Their data is null when there are no sums to keep.
  Planes<F> recent(int64_t channel) {
    return {recent_.empty() ? nullptr : &recent_[channel], stride_};
  }
  Planes<double> totals(int64_t channel) {
    return {totals_.empty() ? nullptr : &totals_[channel], stride_};
  }

  // Says that each of recent() has been added to so many times.
  void Count(int64_t additions) {
    if ((additions_ += additions) >= kMaxAdditions) Settle();
  }

  // Brings totals() up to date.
  void Settle() {
    F* const recent = recent_.data();
    double* const totals = totals_.data();
#pragma omp simd
    for (size_t c = 0; c < totals_.size(); ++c) {
      totals[c] += recent[c];
      recent[c] = 0;
    }
    additions_ = 0;
  }

  void ClearTotals() { std::fill(totals_.begin(), totals_.end(), 0.0); }

 private:
  static constexpr int64_t kMaxAdditions = 32;

  int64_t stride_;
  Scratch<F> recent_;
  std::vector<double> totals_;
  int64_t additions_ = 0;
};

template <class F>
class Driver {
 public:
  Driver(const Job<F>& job, const Plan& plan, const ThreadPool& pool)
      : job_(job),
        output_(job.channel_output),
        terms_(output_.wanted() ? job.channel_terms : 0),
        plan_(plan),
        pool_(pool),
        segments_(plan.segments.parts()),
        bundles_(plan.bundles.parts()),
        stride_(Planes<F>::StrideFor(plan.max_tile_vectors())),
        tile_scratch_((job.factors + segments_ * job.sums) * stride_) {}

  void Run() {
    const bool keeps_bundle_sums = bundles_ > 1 || output_.pooled;
    if (keeps_bundle_sums) bundle_sums_.resize(terms_ * bundles_ * SumsPerBundle());
    plan_.split ? RunSplit() : RunFused();
    if (!keeps_bundle_sums) return;
    for (int term = 0; term < terms_; ++term) AddBundleSums(term);
  }

 private:
  // Each tile is reduced and then written while it is in cache.
  void RunFused() {
    RunWorkers(pool_, plan_.threads, bundles_, [&](TaskQueue& queue) {
      const auto worker = job_.make_worker();
      std::vector<F> scratch(tile_scratch_);
      ChannelSums<F> channel_sums(terms_, plan_.extents.axis);
      for (; !queue.empty(); queue.pop()) {
        const int64_t bundle = queue.front();
        for (int64_t t = plan_.bundles.begin(bundle); t < plan_.bundles.begin(bundle + 1); ++t) {
          const Tile first = plan_.At(t, 0);
          const auto segment = [&](int64_t s) { return s == 0 ? first : plan_.At(t, s); };
          if (job_.has_pivots) worker->ChoosePivots(first, Pivots(scratch.data()));
          for (int64_t s = 0; s < segments_; ++s) {
            worker->Reduce(segment(s), Pivots(scratch.data()), Sums(scratch.data(), s));
          }
          const OutlierWriter outliers = Prepare(*worker, first, scratch.data());
          if (!job_.writes) continue;
          int64_t additions = 0;
          // Backwards: if not all of the tile is still in cache, its end is.
          for (int64_t s = segments_ - 1; s >= 0; --s) {
            const Tile part = segment(s);
            additions =
                Write(*worker, part, scratch.data(), outliers, channel_sums, part.first_channel);
          }
          channel_sums.Count(additions);
        }
        StoreBundleSums(channel_sums, bundle, 0, segments_);
      }
    });
  }

  // All segments of all tiles are reduced, and then all written.
  void RunSplit() {
    std::vector<F> all_scratch(plan_.tiles * tile_scratch_);
    const auto scratch = [&](int64_t t) { return all_scratch.data() + t * tile_scratch_; };
    std::vector<OutlierWriter> outliers(plan_.tiles);
    std::vector<std::atomic<int64_t>> reduced(plan_.tiles);

    if (job_.has_pivots) {
      const auto worker = job_.make_worker();
      for (int64_t t = 0; t < plan_.tiles; ++t) {
        worker->ChoosePivots(plan_.At(t, 0), Pivots(scratch(t)));
      }
    }
    RunWorkers(pool_, plan_.threads, plan_.tiles * segments_, [&](TaskQueue& queue) {
      const auto worker = job_.make_worker();
      for (; !queue.empty(); queue.pop()) {
        const int64_t t = queue.front() / segments_, s = queue.front() % segments_;
        worker->Reduce(plan_.At(t, s), Pivots(scratch(t)), Sums(scratch(t), s));
        if (++reduced[t] == segments_) outliers[t] = Prepare(*worker, plan_.At(t, 0), scratch(t));
      }
    });
    if (!job_.writes) return;

    RunWorkers(pool_, plan_.threads, bundles_ * segments_, [&](TaskQueue& queue) {
      const auto worker = job_.make_worker();
      ChannelSums<F> channel_sums(terms_, plan_.segments.max_size());
      for (; !queue.empty(); queue.pop()) {
        const int64_t task = bundles_ * segments_ - 1 - queue.front();  // backwards, as above
        const int64_t bundle = task / segments_, s = task % segments_;
        for (int64_t t = plan_.bundles.begin(bundle); t < plan_.bundles.begin(bundle + 1); ++t) {
          channel_sums.Count(
              Write(*worker, plan_.At(t, s), scratch(t), outliers[t], channel_sums, 0));
        }
        StoreBundleSums(channel_sums, bundle, s, s + 1);
      }
    });
  }

  // A tile's scratch holds its factors, then the sums of each segment.
  Planes<F> Factors(F* scratch) const { return {scratch, stride_}; }
  F* Pivots(F* scratch) const { return Factors(scratch)[0]; }
  Planes<F> Sums(F* scratch, int64_t segment) const {
    return {scratch + (job_.factors + segment * job_.sums) * stride_, stride_};
  }

  OutlierWriter Prepare(TileWorker<F>& worker, const Tile& tile, F* scratch) const {
    for (int k = 0; k < job_.sums && segments_ > 1; ++k) {
      const int64_t count = tile.vectors();
      Wide<F> totals[kMaxTileVectors];  // so that the number of segments does not show in the error
      std::fill_n(totals, count, 0);
      for (int64_t s = 0; s < segments_; ++s) {
        const F* const sums = Sums(scratch, s)[k];
#pragma omp simd
        for (int64_t v = 0; v < count; ++v) totals[v] += sums[v];
      }
      std::copy_n(totals, count, Sums(scratch, 0)[k]);
    }
    return worker.Prepare(tile, Sums(scratch, 0), Factors(scratch));
  }

  int64_t Write(TileWorker<F>& worker, const Tile& segment, F* scratch,
                const OutlierWriter& outliers, ChannelSums<F>& sums, int64_t first_sum) const {
    if (!outliers) return worker.Write(segment, Factors(scratch), sums.recent(first_sum));
    const auto store_outliers = outliers(segment, sums.totals(first_sum).data);
    const int64_t additions = worker.Write(segment, Factors(scratch), sums.recent(first_sum));
    store_outliers();
    return additions;
  }

  int64_t SumsPerBundle() const { return output_.pooled ? segments_ : plan_.extents.axis; }
  F* BundleSums(int term, int64_t bundle) {
    return &bundle_sums_[(term * bundles_ + bundle) * SumsPerBundle()];
  }

  // Takes a finished bundle's sums for the segments in [begin, end).
  void StoreBundleSums(ChannelSums<F>& channel_sums, int64_t bundle, int64_t begin, int64_t end) {
    channel_sums.Settle();
    for (int term = 0; term < terms_; ++term) {
      for (int64_t s = begin; s < end; ++s) {
        const int64_t first = plan_.segments.begin(s), count = plan_.segments.size(s);
        const double* totals = channel_sums.totals(first - plan_.segments.begin(begin))[term];
        if (output_.pooled) {
          BundleSums(term, bundle)[s] = std::accumulate(totals, totals + count, 0.0L);
        } else if (bundles_ > 1) {
          std::copy_n(totals, count, BundleSums(term, bundle) + first);
        } else {
          StoreTotals(term, totals, first, count);
        }
      }
    }
    channel_sums.ClearTotals();
  }

  void AddBundleSums(int term) {
    if (output_.pooled) {
      const F* const sums = BundleSums(term, 0);
      const double total = std::accumulate(sums, sums + bundles_ * segments_, 0.0L);
      return StoreTotals(term, &total, 0, 1);
    }
    ParallelFor(pool_, plan_.threads, segments_, [&](int64_t segment) {
      const int64_t first = plan_.segments.begin(segment), count = plan_.segments.size(segment);
      std::vector<double> totals(count);
      for (int64_t bundle = 0; bundle < bundles_; ++bundle) {
        const F* const sums = BundleSums(term, bundle) + first;
#pragma omp simd
        for (int64_t c = 0; c < count; ++c) totals[c] += sums[c];
      }
      StoreTotals(term, totals.data(), first, count);
    });
  }

  void StoreTotals(int term, const double* totals, int64_t first, int64_t count) const {
    void* const data = output_.data[term];
    if (data == nullptr) return;
    VisitType(output_.dtype, [&](auto stored) {
#pragma omp simd
      for (int64_t c = 0; c < count; ++c) StoreScalar<decltype(stored)>(totals[c], data, first + c);
    });
  }

  const Job<F>& job_;
  const ChannelOutput output_;
  const int terms_;
  const Plan& plan_;
  const ThreadPool& pool_;
  const int64_t segments_, bundles_, stride_, tile_scratch_;
  Scratch<F> bundle_sums_;
};

}  // namespace

template <class F>
void Drive(const Job<F>& job, const Plan& plan, const ThreadPool& pool) {
  Driver<F>(job, plan, pool).Run();
}

template void Drive(const Job<float>&, const Plan&, const ThreadPool&);
template void Drive(const Job<double>&, const Plan&, const ThreadPool&);

void Run(const Fill& fill) {
  VisitType(fill.dtype, [&](auto stored) {
    for (int64_t i = 0; i < fill.count; ++i) {
      StoreScalar<decltype(stored)>(fill.value, fill.data, i);
    }
  });
}

}  // namespace normops::cpu
