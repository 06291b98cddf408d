// Pairwise distances: the reducer that keeps everything.
#include "cc/core/pair_args.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/pairs/matrix.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class Metric>
struct MatrixWorker {
  using F = typename Metric::F;

  void Run(const PairTask& task) {
    blocks.LoadQueries(task);
    F* const rows = static_cast<F*>(args.out) + task.queries.begin * args.y_rows;
    ForEachBlock(task.keys, BlockKeys<F>(args.length), pool, [&](Range keys) HWY_ATTR {
      F* const corner = rows + (keys.begin - task.batch * args.y_rows);
      blocks.Sweep(keys, StoreDistances<Metric>{blocks.metric, corner, args.y_rows});
    });
  }

  const PairwiseArgs& args;
  const ThreadPool& pool;
  BlockPair<Metric> blocks{args};
};

// Whole tiles and whole panels.
constexpr int64_t kBandRows = 192;

// Shorter points take less time than the mirroring, and longer ones too much memory.
bool RepaysMirroring(const PairwiseArgs& args) {
  return args.x == args.y && args.x_rows == args.y_rows && args.batch == 1 &&
         args.x_rows > 2 * kBandRows && 64 <= args.length && args.length <= 4096;
}

// A set against itself. A task computes a part of a band of rows, from the diagonal on, and mirrors
// it. The bits are those of the general path, since no entry depends on which point is the query.
template <class Metric>
void SymmetricMatrix(const PairwiseArgs& args, const ThreadPool& pool) {
  using F = typename Metric::F;
  const int64_t count = args.x_rows, block_keys = BlockKeys<F>(args.length);
  const PointSource source{args.dtype, args.x, args.length};
  Metric metric(count, args.length);
  metric.Adapt(source, {0, count});
  Points<F> points(source, metric.form(), kQueriesAndKeys);
  points.Load({0, count}, pool, pool.threads);

  F* const out = static_cast<F*>(args.out);
  const int64_t bands = CeilDiv(count, kBandRows);
  const Partition parts(bands, CeilDiv(bands, CeilDiv(4 * pool.threads, bands)), 1);
  RunWorkers(pool, pool.threads, bands * parts.parts(), [&](TaskQueue& queue) HWY_ATTR {
    TileLoop<typename Metric::Formula> loop(metric);
    // The output's own rows may all fall into the same sets of the cache.
    const int64_t stride = block_keys + kMaxLanes;
    Scratch<F> block(kBandRows * stride);
    for (; !queue.empty(); queue.pop()) {
      const int64_t band = queue.front() / parts.parts();
      const Range part = parts[queue.front() % parts.parts()];
      const Range rows{band * kBandRows, std::min((band + 1) * kBandRows, count)};
      const Range columns{std::max(band, part.begin) * kBandRows,
                          std::min(part.end * kBandRows, count)};
      ForEachBlock(columns, block_keys, pool, [&](Range keys) HWY_ATTR {
        loop.Sweep(points, rows, points, keys,
                   StoreDistances<Metric>{metric, block.data(), stride, rows.begin, keys.begin});
        for (int64_t r = 0; r < rows.size(); ++r) {
          Convert(&block[r * stride], keys.size(), out + (rows.begin + r) * count + keys.begin);
        }
        const int64_t first = std::max(keys.begin, rows.end);
        if (first >= keys.end) return;
        Transpose(&block[first - keys.begin], stride, rows.size(), keys.end - first,
                  out + first * count + rows.begin, count);
      });
    }
  });
}

void Matrix(const PairwiseArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) {
    VisitMetric(args.metric, [&](auto core) {
      using F = decltype(compute);
      using Metric = DistanceMetric<F, decltype(core)>;
      if (RepaysMirroring(args)) return SymmetricMatrix<Metric>(args, pool);
      ForEachTask(args, PairPlan<F>(args, 1, 12, pool), pool,
                  [&]() HWY_ATTR { return MatrixWorker<Metric>{args, pool}; });
    });
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Matrix);
template <>
void Run(const PairwiseArgs& args, const ThreadPool& pool) {
  if (args.has_pairs()) HWY_DYNAMIC_DISPATCH(Matrix)(args, pool);
}

}  // namespace normops::cpu
#endif
