// How group and batch normalisation cut their tensor into pieces.
//
// The tensor is (samples, rows, channels, inner). A *group* is some adjacent channels of one
// sample, and has one mean. Batch normalisation is the case of one sample, and a group for each
// channel.
//
//   task    a batch of samples, and the same range of groups in each
//   chunk   that range in one sample. With channels first it stays in cache from pass to pass.
//   strip   as many of its channels as the tables hold, which is all unless one group has more
//   block   a box of a strip's rows and inner positions, which one call of a SIMD loop takes
#ifndef NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_PLAN_H_
#define NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_PLAN_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/thread_pool.h"
#include "cc/cpu/vectors/moments/channel_loops.h"
#include "cc/cpu/vectors/moments/moment_rule.h"

namespace normops::cpu {

struct Chunk {
  int64_t offset;  // of its first element
  Range groups;
  int64_t batch;  // the number of its batch of samples
  bool begins_batch;
};

struct Strip {
  int64_t offset;
  Range channels;
  int64_t span = 1;  // how many of the tensor's channels count as one here
};

// All of it follows from the shape alone, and so fixes the order of every sum.
class ChannelPlan {
 public:
  ChannelPlan(Extents extents, Groups groups, int64_t element_bytes);

  // Shares the tasks among threads if there are enough, and otherwise the blocks of each strip.
  // `work` gets the pool for the latter, and must drain its queue.
  void RunWorkers(const ThreadPool& pool,
                  const std::function<void(TaskQueue&, const ThreadPool&)>& work) const;

  template <class Visitor>
  void ForEachChunk(int64_t task, Visitor visit) const {
    const int64_t batch = task / group_ranges_.parts();
    const Range samples = batches_[batch], groups = group_ranges_[task % group_ranges_.parts()];
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      const int64_t offset = sample * sample_size_ + groups.begin * group.length;
      visit(Chunk{offset, groups, batch, sample == samples.begin});
    }
  }

  template <class Visitor>
  void ForEachStrip(const Chunk& chunk, Visitor visit) const {
    const Range all{chunk.groups.begin * group_channels, chunk.groups.end * group_channels};
    if (strips_.parts() == 1) return visit(Strip{chunk.offset, all});
    for (int64_t strip = 0; strip < strips_.parts(); ++strip) {
      const auto [begin, end] = strips_[strip];
      visit(Strip{chunk.offset + begin * inner_, {all.begin + begin, all.begin + end}});
    }
  }

  // With channels first, a group's channels are one run of memory. A pass whose factors and sums
  // are the group's can take them as one channel, which saves ending a short loop for each.
  std::optional<Strip> GroupsAsChannels(const Chunk& chunk) const;

  Block BlockOf(const Strip& strip, int64_t block) const;
  int64_t blocks() const { return row_ranges_.parts() * inner_ranges_.parts(); }
  int ThreadsForStrip(const ThreadPool& pool) const;

  int64_t batches() const { return batches_.parts(); }
  int64_t max_chunk_groups() const { return group_ranges_.max_size(); }

  int64_t group_channels;
  Runs group;
  int64_t max_strip_channels;
  int64_t rows_abreast;  // see Block

 private:
  int64_t size_, sample_size_, inner_;
  Partition batches_, group_ranges_, strips_, row_ranges_, inner_ranges_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_CHANNEL_PLAN_H_
