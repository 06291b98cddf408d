// Deals two sets of points to the threads, in blocks that fit the cache.
#if defined(NORMOPS_CPU_PAIRS_BLOCKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_BLOCKS_INL_H_
#undef NORMOPS_CPU_PAIRS_BLOCKS_INL_H_
#else
#define NORMOPS_CPU_PAIRS_BLOCKS_INL_H_
#endif

#include <algorithm>

#include "cc/core/pair_args.h"
#include "cc/cpu/pairs/tile_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMaxBlockQueries = RoundUp(1024, kTileRows);

// A task is one block of queries against one *part* of the keys. No entry depends on this.
template <class F>
struct PairPlan {
  PairPlan(const PointSets& sets, int64_t min_part, int tasks_per_thread, const ThreadPool& pool)
      : threads(ThreadsForPairs(1.0 * sets.batch * sets.x_rows * sets.y_rows, sets.length, pool)),
        block_keys(BlockKeys<F>(sets.length)) {
    assert(sets.has_pairs());
    // Each block transposes the keys anew, so blocks are large, and the keys are split first.
    block_queries = std::clamp<int64_t>((4 << 20) / (sets.length + 1), 48, kMaxBlockQueries);
    const int64_t enough_parts =
        CeilDiv(tasks_per_thread * threads, sets.batch * CeilDiv(sets.x_rows, block_queries));
    part_keys = RoundUp(std::max(CeilDiv(sets.y_rows, enough_parts), min_part), block_keys);
    // Where the queries are too few to give each thread a tile of them, the parts must be shorter.
    const int64_t needed_parts = CeilDiv(threads, sets.batch * CeilDiv(sets.x_rows, kTileRows));
    if (CeilDiv(sets.y_rows, part_keys) < needed_parts) {
      part_keys = std::max<int64_t>(sets.y_rows / needed_parts / block_keys, 1) * block_keys;
    }
    parts = CeilDiv(sets.y_rows, part_keys);
    const int64_t enough_blocks =
        std::max(CeilDiv(sets.x_rows, block_queries), CeilDiv(threads, sets.batch * parts));
    block_queries = RoundUp(CeilDiv(sets.x_rows, enough_blocks), kTileRows);
    if (CeilDiv(sets.x_rows, block_queries) < enough_blocks && block_queries > kTileRows) {
      block_queries -= kTileRows;
    }
    query_blocks = CeilDiv(sets.x_rows, block_queries);
  }

  int threads;
  int64_t block_keys, block_queries, query_blocks, part_keys, parts;
};

// Points are numbered through the whole batch.
struct PairTask {
  int64_t batch, part;
  Range queries, keys;
};

// Each thread calls make_worker() once, and then Run(task) on the result for each of its tasks.
template <class F, class MakeWorker>
void ForEachTask(const PointSets& sets, const PairPlan<F>& plan, const ThreadPool& pool,
                 MakeWorker make_worker) {
  const int64_t tasks = sets.batch * plan.query_blocks * plan.parts;
  RunWorkers(pool, plan.threads, tasks, [&](TaskQueue& queue) HWY_ATTR {
    auto worker = make_worker();
    for (; !queue.empty(); queue.pop()) {
      const int64_t part = queue.front() % plan.parts, block = queue.front() / plan.parts;
      const int64_t batch = block / plan.query_blocks;
      const auto range = [batch](int64_t index, int64_t size, int64_t rows) {
        return Range{batch * rows + index * size,
                     batch * rows + std::min((index + 1) * size, rows)};
      };
      worker.Run(PairTask{batch, part,
                          range(block % plan.query_blocks, plan.block_queries, sets.x_rows),
                          range(part, plan.part_keys, sets.y_rows)});
    }
  });
}

// One thread's metric, block of queries and block of keys.
template <class Metric>
class BlockPair {
  using F = typename Metric::F;

 public:
  explicit BlockPair(const PointSets& sets)
      : metric(sets.x_rows, sets.length),
        queries({sets.dtype, sets.x, sets.length}, metric.form(), kQueries),
        keys({sets.dtype, sets.y, sets.length}, metric.form(), kKeys),
        sets_(sets),
        loop_(metric) {}

  void LoadQueries(const PairTask& task) {
    if (task.batch != batch_) {
      batch_ = task.batch;
      metric.Adapt({sets_.dtype, sets_.y, sets_.length},
                   {batch_ * sets_.y_rows, (batch_ + 1) * sets_.y_rows});
    }
    queries.Load(task.queries);
  }

  template <class Reducer>
  HWY_INLINE void Sweep(Range key_block, Reducer&& reduce) {
    keys.Load(key_block);
    loop_.Sweep(queries, {0, queries.count()}, keys, {0, keys.count()}, reduce);
  }

  Metric metric;
  Points<F> queries, keys;

 private:
  const PointSets& sets_;
  int64_t batch_ = -1;
  TileLoop<typename Metric::Formula> loop_;
};

// Calls visit(block) for the pieces of `range`, in order, unless the op is cancelled.
template <class Visitor>
HWY_INLINE void ForEachBlock(Range range, int64_t size, const ThreadPool& pool, Visitor visit) {
  for (int64_t begin = range.begin; begin < range.end; begin += size) {
    pool.ThrowIfCancelled();
    visit(Range{begin, std::min(begin + size, range.end)});
  }
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_BLOCKS_INL_H_
