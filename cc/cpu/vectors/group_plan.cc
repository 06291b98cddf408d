#include "cc/cpu/vectors/group_plan.h"

#include <algorithm>

namespace normops::cpu {
namespace {

// Of one tensor. The gradient has three, which share the second-level cache.
constexpr int64_t kChunkBytes = 128 << 10;
// With channels last, several positions are laid side by side, up to this many columns, so that
// few channels still fill the SIMD loop. Each vector keeps enough positions to be worth its sums.
constexpr int64_t kFoldedColumns = 256;
constexpr int64_t kMinFoldedPositions = 64;

int64_t Folds(int64_t positions, int64_t channels) {
  int64_t folds = std::min(kFoldedColumns / channels, positions / kMinFoldedPositions);
  while (folds > 1 && positions % folds != 0) --folds;
  return std::max<int64_t>(folds, 1);
}

}  // namespace

GroupPlan::GroupPlan(Extents extents, Groups groups, int64_t element_bytes)
    : group_channels(extents.axis / groups.groups),
      sample_size(extents.size() / groups.samples),
      size_(extents.size()),
      positions_(extents.outer / groups.samples),
      inner_(extents.inner) {
  assert(size_ > 0 && extents.axis % groups.groups == 0 && extents.outer % groups.samples == 0);
  group = {positions_, extents.slab(), group_channels * inner_};
  folds = inner_ == 1 ? Folds(positions_, extents.axis) : positions_;

  const int64_t capacity = kChunkBytes / element_bytes;
  batches_ = Partition(groups.samples, std::max<int64_t>(capacity / sample_size, 1), 1);
  const bool groups_are_contiguous = positions_ == 1;
  const int64_t group_limit =
      groups_are_contiguous ? std::max<int64_t>(capacity / group.size(), 1) : groups.groups;
  group_ranges_ = Partition(groups.groups, group_limit, 1);
}

Chunk GroupPlan::At(int64_t chunk) const {
  const int64_t batch = chunk / group_ranges_.parts();
  const Range samples = batches_[batch];
  const Range groups = group_ranges_[chunk % group_ranges_.parts()];
  const Range channels{groups.begin * group_channels, groups.end * group_channels};
  const int64_t sample_vectors = folds * channels.size();
  const Extents extents = inner_ == 1 ? Extents{samples.size(), positions_ / folds, sample_vectors}
                                      : Extents{samples.size() * sample_vectors, inner_, 1};
  const int64_t offset = samples.begin * sample_size + channels.begin * inner_;
  return {offset, batch, samples.size(), groups.size(), channels, extents};
}

void GroupPlan::RunWorkers(const ThreadPool& pool,
                           const std::function<void(TaskQueue&, const ThreadPool&)>& work) const {
  const int threads = ThreadsForElements(size_, pool.threads);
  // How many threads each way keeps busy, on average.
  const double across_chunks = 1.0 * chunks() / CeilDiv(chunks(), threads);
  const int inside_chunk = ThreadsForElements(size_ / chunks() / 2, pool.threads);
  const bool shares_chunks = across_chunks >= 0.8 * inside_chunk;  // which also keeps the cache
  const ThreadPool one_thread{1, nullptr};
  cpu::RunWorkers(pool, shares_chunks ? threads : 1, chunks(),
                  [&](TaskQueue& queue) { work(queue, shares_chunks ? one_thread : pool); });
}

}  // namespace normops::cpu
