#include "cc/cpu/vectors/moments/channel_plan.h"

#include <algorithm>
#include <numeric>

namespace normops::cpu {
namespace {

constexpr int64_t kStripChannels = kMaxBlockColumns - kMaxLanes;
// Of one tensor. The gradient has three, which share the second-level cache.
constexpr int64_t kChunkBytes = 64 << 10;
// Shorter runs of memory are slow to fetch, which costs more than a small chunk saves.
constexpr int64_t kMinRunBytes = 2 << 10;
constexpr int64_t kBlockElements = 32 << 10;
constexpr int64_t kMaxBlocks = 256;
// A block and a batch each keep two sums for each channel. With so many values behind them, those
// take a small part of the input's memory.
constexpr int64_t kValuesPerSum = 64;
// A batch adds up its samples' sums in the compute type.
constexpr int64_t kMaxBatchSamples = 32;

// Enough to fill the SIMD loop, and if possible a whole number of vectors. There are few enough
// that repeating the factors for each costs little.
int64_t RowsAbreast(int64_t rows, int64_t channels) {
  constexpr int64_t kWideRow = 256;
  const int64_t most = std::min(rows / 16, kStripChannels / channels);
  int64_t step = kMaxLanes / std::gcd(channels, kMaxLanes);
  if (step > most) step = 1;
  return step * std::max<int64_t>(std::min(most, kWideRow / channels) / step, 1);
}

}  // namespace

ChannelPlan::ChannelPlan(Extents extents, Groups groups, int64_t element_bytes)
    : group_channels(extents.axis / groups.groups),
      group{extents.outer / groups.samples, extents.slab(), group_channels * extents.inner},
      size_(extents.size()),
      sample_size_(size_ / groups.samples),
      inner_(extents.inner) {
  assert(size_ > 0 && extents.axis % groups.groups == 0 && extents.outer % groups.samples == 0);
  const int64_t rows = group.count;

  int64_t chunk_groups = kStripChannels / group_channels;
  if (inner_ > 1) {
    const int64_t cached = kChunkBytes / element_bytes / group.size();
    const int64_t long_enough = CeilDiv(kMinRunBytes / element_bytes, group.length);
    chunk_groups = std::min(chunk_groups, std::max(cached, long_enough));
  }
  const int64_t group_step = group.length == 1 ? kMaxLanes : 1;
  group_ranges_ = Partition(groups.groups, std::max<int64_t>(chunk_groups, 1), group_step);
  strips_ = Partition(group_channels, kStripChannels, kMaxLanes);
  max_strip_channels = max_chunk_groups() * strips_.max_size();

  const int64_t values = rows * inner_;  // of one channel in one sample
  const int64_t block_values = std::max(
      {kBlockElements / max_strip_channels, 2 * kValuesPerSum, CeilDiv(values, kMaxBlocks)});
  const bool rows_touch = inner_ == 1 && max_strip_channels == extents.axis;
  rows_abreast = rows_touch ? RowsAbreast(rows, extents.axis) : 1;
  const int64_t row_step = inner_ == 1 ? kRowsAtOnce * rows_abreast : 1;
  row_ranges_ = Partition(rows, std::max(block_values / inner_, row_step), row_step);
  inner_ranges_ = Partition(inner_, block_values, kMaxLanes);

  batches_ =
      Partition(groups.samples, std::min(CeilDiv(block_values, values), kMaxBatchSamples), 1);
}

std::optional<Strip> ChannelPlan::GroupsAsChannels(const Chunk& chunk) const {
  if (inner_ == 1 || inner_ranges_.parts() > 1 || strips_.parts() > 1) return std::nullopt;
  return Strip{chunk.offset, chunk.groups, group_channels};
}

Block ChannelPlan::BlockOf(const Strip& strip, int64_t block) const {
  const Range rows = row_ranges_[block / inner_ranges_.parts()];
  const Range inner = inner_ranges_[block % inner_ranges_.parts()];
  const int64_t offset = strip.offset + rows.begin * group.stride + inner.begin;
  const int64_t length = inner.size() * strip.span, channel_stride = inner_ * strip.span;
  return {offset,       rows.size(),    strip.channels.size(), length,
          group.stride, channel_stride, rows_abreast};
}

int ChannelPlan::ThreadsForStrip(const ThreadPool& pool) const {
  const int threads = ThreadsForElements(group.count * max_strip_channels * inner_, pool.threads);
  return std::min<int64_t>(threads, blocks());
}

void ChannelPlan::RunWorkers(const ThreadPool& pool,
                             const std::function<void(TaskQueue&, const ThreadPool&)>& work) const {
  const int64_t tasks = batches_.parts() * group_ranges_.parts();
  const int threads = ThreadsForElements(size_, pool.threads);
  const double busy_with_tasks = 1.0 * tasks / CeilDiv(tasks, threads);  // threads, on average
  // Tasks get the benefit of the doubt, since they keep the cache and wait for no one.
  const bool shares_tasks = busy_with_tasks >= 0.8 * ThreadsForStrip(pool);
  const ThreadPool one_thread{1, nullptr};
  cpu::RunWorkers(pool, shares_tasks ? threads : 1, tasks,
                  [&](TaskQueue& queue) { work(queue, shares_tasks ? one_thread : pool); });
}

}  // namespace normops::cpu
