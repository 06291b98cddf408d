// How group normalisation cuts its tensor into chunks, and how the vector driver sees each.
#ifndef NORMOPS_CPU_VECTORS_GROUP_PLAN_H_
#define NORMOPS_CPU_VECTORS_GROUP_PLAN_H_

#include <cstdint>
#include <functional>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/thread_pool.h"
#include "cc/cpu/vectors/moments.h"

namespace normops::cpu {

// Whole groups that lie together in memory: several samples, or some groups of one. It is small
// enough to stay in cache between being measured and being written, unless one sample with its
// channels last, or one group, is larger than that.
//
// The driver sees it as vectors that each run along positions of one channel. Their numbers make a
// table of shape (samples, folds, channels).
struct Chunk {
  int64_t offset;  // of its first element
  int64_t batch;   // which of the plan's batches of samples it is from
  int64_t samples, groups;
  Range channels;
  Extents extents;
};

// All of it follows from the shape alone, and so fixes the order of every sum.
class GroupPlan {
 public:
  GroupPlan(Extents extents, Groups groups, int64_t element_bytes);

  Chunk At(int64_t chunk) const;
  int64_t chunks() const { return batches_.parts() * group_ranges_.parts(); }
  int64_t batches() const { return batches_.parts(); }
  int64_t max_chunk_groups() const { return batches_.max_size() * group_ranges_.max_size(); }

  // Shares the chunks among threads if there are enough, and otherwise the work inside each.
  // `work` gets the pool for the latter, and must drain its queue.
  void RunWorkers(const ThreadPool& pool,
                  const std::function<void(TaskQueue&, const ThreadPool&)>& work) const;

  int64_t group_channels;
  int64_t folds;  // the vectors of one channel of one sample
  int64_t sample_size;
  Runs group;

 private:
  int64_t size_, positions_, inner_;
  Partition batches_, group_ranges_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_GROUP_PLAN_H_
