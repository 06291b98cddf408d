// The pull on every point, given a matrix of weights.
#include <algorithm>
#include <memory>

#include "cc/core/pair_args.h"
#include "cc/cpu/backend.h"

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
  RunWorkers(pool, pool.threads, args.batch * down * across, [&](TaskQueue& queue) HWY_ATTR {
    const std::unique_ptr<Puller<F>> puller(new Puller<F>);
    for (; !queue.empty(); queue.pop()) {
      pool.ThrowIfCancelled();
      const int64_t block = queue.front() / across, batch = block / down;
      const int64_t row = block % down * kPullRows, first = batch * args.x_rows + row;
      puller->Run({static_cast<const F*>(args.x) + first * args.length,
                   static_cast<const F*>(args.y) + batch * args.y_rows * args.length,
                   static_cast<const F*>(args.weights) + first * args.y_rows,
                   std::min(kPullRows, args.x_rows - row), args.y_rows, args.length, args.y_rows,
                   static_cast<F*>(args.out) + first * args.length},
                  queue.front() % across * kPullColumns);
    }
  });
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
