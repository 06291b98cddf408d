// The search for a k that is a good part of all keys, where a heap would spend its time on keys
// that only pass through. Each query's whole row of distances is stored. A sample of it gives a
// cut-off a little beyond the k-th best, and a radix sort orders the keys before that.
#if defined(NORMOPS_CPU_SEARCH_DEEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SEARCH_DEEP_INL_H_
#undef NORMOPS_CPU_SEARCH_DEEP_INL_H_
#else
#define NORMOPS_CPU_SEARCH_DEEP_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"
#include "cc/cpu/search/filter.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class Metric>
class DeepWorker {
  using F = typename Metric::F;
  using Bits = hwy::MakeUnsigned<F>;
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();

 public:
  DeepWorker(const SearchArgs& args, const Filter& filter, const ThreadPool& pool)
      : args_(args),
        filter_(filter),
        pool_(pool),
        blocks_(args),
        stride_(RoundUp(args.y_rows, kMaxLanes) + kMaxLanes),
        keys_(args.y_rows + 1) {}

  HWY_NOINLINE void Run(Range queries) {
    rows_.resize(queries.size() * stride_);
    blocks_.LoadQueries({0, 0, queries, {0, args_.y_rows}});
    ForEachBlock({0, args_.y_rows}, BlockKeys<F>(args_.length), pool_, [&](Range keys) HWY_ATTR {
      blocks_.Sweep(keys, StoreDistances<Metric>{blocks_.metric, &rows_[keys.begin], stride_});
    });
    for (int64_t i = 0; i < queries.size(); ++i) Rank(queries.begin + i, &rows_[i * stride_]);
  }

 private:
  struct Entry {
    Bits order;
    int32_t key;
  };

  HWY_NOINLINE void Rank(int64_t query, const F* row) {
    // A filter, or keys that share their ids, may leave too few before the first cut-off.
    int64_t count = 0;
    for (int64_t wanted = args_.k; count < args_.k; wanted *= 4) {
      const F cut_off = CutOff(row, wanted);
      count = Keep(query, row, cut_off);
      if (count < args_.k && !std::isnan(cut_off)) continue;
      Sort(row, count);
      if (args_.distinct_ids && args_.ids) count = KeepBestOfEachId();
      if (std::isnan(cut_off)) break;
    }
    F* const distances = static_cast<F*>(args_.distances) + query * args_.k;
    int64_t* const indices = args_.indices + query * args_.k;
    const F sign = args_.by_product ? -1 : 1;
    for (int64_t i = 0; i < args_.k; ++i) {
      indices[i] = i < count ? entries_[i].key : -1;
      distances[i] = sign * (i < count ? row[entries_[i].key] : kInfinity);
    }
  }

  // Moves them to the front of the sorted entries, up to k of them, and returns their number.
  int64_t KeepBestOfEachId() {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    const int bits = hwy::CeilLog2(std::min<int64_t>(args_.k, entries_.size() + 1)) + 1;
    keys_by_id_.assign(size_t{1} << bits, -1);
    int64_t count = 0;
    for (size_t i = 0; i < entries_.size() && count < args_.k; ++i) {
      const int64_t id = args_.ids[entries_[i].key];
      size_t slot = id * kGoldenRatio >> (64 - bits);
      while (keys_by_id_[slot] >= 0 && args_.ids[keys_by_id_[slot]] != id) {
        slot = (slot + 1) & (keys_by_id_.size() - 1);
      }
      if (keys_by_id_[slot] >= 0) continue;
      keys_by_id_[slot] = entries_[i].key;
      entries_[count++] = entries_[i];
    }
    return count;
  }

  // Three standard deviations past where the last of so many best keys is expected. NaN if that is
  // past the end.
  F CutOff(const F* row, int64_t wanted) {
    const int64_t size = std::min<int64_t>(args_.y_rows / 16, 256);
    const double expected = 1.0 * size * wanted / args_.y_rows;
    const int64_t rank = expected + 3 * std::sqrt(expected) + 1;
    if (rank >= size) return NAN;
    F sample[256];
    for (int64_t i = 0; i < size; ++i) {
      const F distance = row[i * args_.y_rows / size];
      sample[i] = std::isnan(distance) ? kInfinity : distance;
    }
    std::nth_element(sample, sample + rank, sample + size);
    return sample[rank];
  }

  // Lists the keys up to the cut-off that the query may get. A cut-off of NaN is none.
  int64_t Keep(int64_t query, const F* row, F cut_off) {
    int32_t* const keys = keys_.data();
    int64_t count = 0;
    const bool all = std::isnan(cut_off);
    for (int64_t key = 0, end = args_.y_rows; key < end; ++key) {
      keys[count] = key;
      count += all | (row[key] <= cut_off);
    }
    if (filter_.allows_all()) return count;
    return std::remove_if(keys, keys + count,
                          [&](int32_t key) { return !filter_.Allows(query, key); }) -
           keys;
  }

  // Unsigned integers in the order of the distances, with NaN last and both zeros equal.
  HWY_INLINE static Bits Ordered(F distance) {
    constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
    const Bits bits = hwy::BitCastScalar<Bits>(distance + F{0});
    return std::isnan(distance) ? ~Bits{0} : bits & kSign ? ~bits : bits | kSign;
  }

  // From the lowest digit up. Each pass is stable, so ties stay in the order of the keys.
  void Sort(const F* row, int64_t count) {
    entries_.resize(count);
    spare_.resize(count);
    Bits lowest = ~Bits{0}, highest = 0;
    for (int64_t i = 0; i < count; ++i) {
      entries_[i] = {Ordered(row[keys_[i]]), keys_[i]};
      lowest = std::min(lowest, entries_[i].order);
      highest = std::max(highest, entries_[i].order);
    }
    if (lowest >= highest) return;
    const int bits = hwy::FloorLog2(highest - lowest) + 1;
    const int digit_bits = CeilDiv(bits, CeilDiv(bits, count < 2048 ? 8 : 11));
    for (int shift = 0; shift < bits; shift += digit_bits) {
      const auto digit = [=](Entry entry) {
        return (entry.order - lowest) >> shift & ((1 << digit_bits) - 1);
      };
      starts_.assign(1 << digit_bits, 0);
      for (const Entry entry : entries_) ++starts_[digit(entry)];
      std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), 0);
      for (const Entry entry : entries_) spare_[starts_[digit(entry)]++] = entry;
      entries_.swap(spare_);
    }
  }

  const SearchArgs& args_;
  const Filter& filter_;
  const ThreadPool& pool_;
  BlockPair<Metric> blocks_;
  const int64_t stride_;
  Scratch<F> rows_;
  Scratch<int32_t> keys_;
  Scratch<Entry> entries_, spare_;
  std::vector<int32_t> starts_;
  std::vector<int32_t> keys_by_id_;  // a hash table, with -1 in its empty slots
};

template <class Metric>
void DeepSearch(const SearchArgs& args, const Filter& filter, const ThreadPool& pool) {
  const int threads = ThreadsForPairs(1.0 * args.x_rows * args.y_rows, args.length, pool);
  // Each block of queries transposes the keys anew, and its rows take up to 16 MiB.
  const int64_t fitting =
      std::max<int64_t>((16 << 20) / sizeof(typename Metric::F) / args.y_rows, kTileRows);
  const Partition blocks(
      args.x_rows, std::clamp<int64_t>(args.x_rows / threads, 1, std::min<int64_t>(fitting, 96)),
      1);
  RunWorkers(pool, threads, blocks.parts(), [&](TaskQueue& queue) HWY_ATTR {
    for (DeepWorker<Metric> worker(args, filter, pool); !queue.empty(); queue.pop()) {
      worker.Run(blocks[queue.front()]);
    }
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SEARCH_DEEP_INL_H_
