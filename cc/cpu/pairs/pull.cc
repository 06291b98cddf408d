// The pull on every point, given a matrix of weights.
#include <algorithm>
#include <memory>

#include "cc/core/pair_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/base/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/pairs/pull.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/pairs/pull-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F>
void PullIn(const PullArgs& args, const ThreadPool& pool) {
  const int64_t down = CeilDiv(args.x_rows, kPullRows), across = CeilDiv(args.length, kPullColumns);
  const int64_t blocks = args.batch * down * across, size = args.batch * args.x_rows * args.length;
  // A few points x make too few tasks, so then y is cut too, and the parts are added in order.
  const int64_t parts = std::clamp<int64_t>(args.y_rows / 1024, 1, CeilDiv(kManyThreads, blocks));
  Scratch<F> later_parts((parts - 1) * size);
  F* const out = static_cast<F*>(args.out);
  RunWorkers(pool, pool.threads, parts * blocks, [&](TaskQueue& queue) HWY_ATTR {
    const std::unique_ptr<Puller<F>> puller(new Puller<F>);
    for (; !queue.empty(); queue.pop()) {
      pool.ThrowIfCancelled();
      const int64_t part = queue.front() / blocks, block = queue.front() % blocks / across;
      const int64_t batch = block / down, row = block % down * kPullRows;
      const int64_t first = batch * args.x_rows + row;
      const Range keys{args.y_rows * part / parts, args.y_rows * (part + 1) / parts};
      puller->Run(
          {static_cast<const F*>(args.x) + first * args.length,
           static_cast<const F*>(args.y) + (batch * args.y_rows + keys.begin) * args.length,
           {static_cast<const F*>(args.weights) + first * args.y_rows + keys.begin, args.y_rows, 1},
           std::min(kPullRows, args.x_rows - row),
           keys.size(),
           args.length,
           (part == 0 ? out : &later_parts[(part - 1) * size]) + first * args.length},
          queue.front() % across * kPullColumns);
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    const F* const terms = &later_parts[(part - 1) * size];
    ForEachVec<F>(0, size, [=](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Add(at.Load(out), at.Load(terms)), out);
    });
  }
}

void Pull(const PullArgs& args, const ThreadPool& pool) {
  VisitComputeType(args.dtype, [&](auto compute) { PullIn<decltype(compute)>(args, pool); });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Pull);
template <>
void Run(const PullArgs& args, const ThreadPool& pool) {
  assert(args.dtype == ComputeType(args.dtype));
  if (args.has_x_elements()) HWY_DYNAMIC_DISPATCH(Pull)(args, pool);
}

}  // namespace normops::cpu
#endif
