// The mining losses and their gradients, from a block of anchors' distances at a time.
#include <algorithm>
#include <numeric>

#include "cc/core/mining_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/base/counters.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/mining/mining.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/base/scale-inl.h"
#include "cc/cpu/mining/lifted_loss-inl.h"
#include "cc/cpu/mining/triplet_loss-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
void MineTerms(MiningBatch<DistanceMetric<F, Core>>& batch) {
  switch (batch.args.rule) {
    case MiningRule::kSemiHard:
      return TripletLoss<F, Core, SemiHardRule<F>>(batch).Run();
    case MiningRule::kHard:
      return TripletLoss<F, Core, HardRule<F, false>>(batch).Run();
    case MiningRule::kSoftHard:
      return TripletLoss<F, Core, HardRule<F, true>>(batch).Run();
    case MiningRule::kLifted:
      if constexpr (std::is_same_v<Core, Euclidean>) LiftedLoss<F>(batch).Run();
  }
}

template <class F, class Core>
void MiningIn(const MiningArgs& args, const ThreadPool& pool) {
  const auto fill = [](void* output, int64_t first, int64_t count, F value) {
    if (output != nullptr) std::fill_n(static_cast<F*>(output) + first, count, value);
  };
  const Classes classes(args.labels, static_cast<const F*>(args.weights), args.rows);
  const bool writes_every_row = classes.size() == args.rows && classes.have_triplets();
  if (!writes_every_row) fill(args.dx, 0, args.rows * args.length, 0);
  fill(args.dweights, 0, args.rows, 0);
  double loss = 0, dmargin = 0;
  if (classes.size() > 0) {
    MiningBatch<DistanceMetric<F, Core>> batch(args, classes, pool);
    if (!batch.IsFinite()) {  // which mining would pass over, but must show
      std::fill(batch.terms.begin(), batch.terms.end(), dmargin = NAN);
      for (const int64_t row : classes.input_rows) {
        fill(args.dx, row * args.length, args.length, NAN);
      }
    } else if (classes.have_triplets()) {
      MineTerms(batch);
    }
    for (int64_t sample = 0; sample < batch.size; ++sample) {
      loss += batch.weight(sample) * batch.terms[sample];
      dmargin += batch.margin_slopes[sample];
      fill(args.dweights, classes.input_rows[sample], 1, batch.terms[sample]);
    }
  }
  fill(args.loss, 0, 1, loss);
  fill(args.dmargin, 0, 1, dmargin);
}

void Mining(MiningArgs args, const ThreadPool& pool) {
  if (!args.saves_gradients) args.dx = nullptr;
  VisitComputeType(args.dtype, [&](auto compute) {
    using F = decltype(compute);
    VisitMetric(args.metric, [&](auto core) { MiningIn<F, decltype(core)>(args, pool); });
    if (!args.saves_gradients && args.dmargin) *static_cast<F*>(args.dmargin) = NAN;
  });
  ++(args.dx ? gradient_sweeps : value_sweeps);
}

template <class T>
void MiningGradIn(const MiningGradArgs& args, const ThreadPool& pool) {
  using F = Compute<T>;
  const void *dx = args.saved_dx, *dweights = args.saved_dweights, *dmargin = args.saved_dmargin;
  Scratch<F> new_dx;
  if (std::isnan(*static_cast<const F*>(dmargin))) {
    new_dx.resize(args.rows * args.length);
    Mining({args, nullptr, new_dx.data(), args.dweights, args.dmargin, true}, pool);
    dx = new_dx.data(), dweights = args.dweights, dmargin = args.dmargin;
  }
  const F dloss = *static_cast<const F*>(args.dloss);
  ScaleInto<T>(dx, dloss, args.rows * args.length, args.dx, pool);
  ScaleInto<F>(dweights, dloss, args.rows, args.dweights, pool);
  ScaleInto<F>(dmargin, dloss, 1, args.dmargin, pool);
}

void MiningGrad(const MiningGradArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) { MiningGradIn<decltype(stored)>(args, pool); });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Mining);
template <>
void Run(const MiningArgs& args, const ThreadPool& pool) {
  assert(args.rule != MiningRule::kLifted || args.metric == MetricId::kEuclidean);
  assert(args.rows <= std::numeric_limits<int32_t>::max());
  HWY_DYNAMIC_DISPATCH(Mining)(args, pool);
}

HWY_EXPORT(MiningGrad);
template <>
void Run(const MiningGradArgs& args, const ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(MiningGrad)(args, pool);
}

}  // namespace normops::cpu
#endif
