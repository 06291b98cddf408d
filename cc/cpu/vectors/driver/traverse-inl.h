// Joins an op to the traversal that suits the shape, and hands the pair to the driver.
#if defined(NORMOPS_CPU_VECTORS_DRIVER_TRAVERSE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_DRIVER_TRAVERSE_INL_H_
#undef NORMOPS_CPU_VECTORS_DRIVER_TRAVERSE_INL_H_
#else
#define NORMOPS_CPU_VECTORS_DRIVER_TRAVERSE_INL_H_
#endif

#include <memory>

#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/vectors/driver/columns-inl.h"
#include "cc/cpu/vectors/driver/driver.h"
#include "cc/cpu/vectors/driver/packed-inl.h"
#include "cc/cpu/vectors/driver/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// An op is a small copyable policy over storage type T. Each tile goes through
//
//   ChoosePivots(tile, pivots)                        once, if it has kPivots: the first factor;
//   Accumulate(at, channel, pivot, sums) -> sums      on all elements, for kSums sums a vector;
//   Prepare(tile, sums, factors) -> OutlierWriter     once, for kFactors factors a vector;
//   Evaluate(at, channel, factors) -> Result          on all elements.
//
// `at` loads a SIMD vector of any full-size tensor, chiefly of inputs(), and `channel` holds the
// matching values of each of ChannelOperands(tile). A Result has a vector for each of outputs(),
// and then the channel terms, which are summed over vectors into channel_output(). An op derives
// from this class and replaces what it uses.
template <class T, int kOutputCount, int kOperandCount = 0, int kTermCount = 0>
struct OpDefaults : Outputs<T, kOutputCount, kTermCount> {
  using F = Compute<T>;
  using Channel = Vecs<F, kOperandCount>;

  static constexpr int kChannelOperands = kOperandCount;
  static constexpr bool kPivots = false;
  static constexpr int64_t kChainLength = 8;  // terms added one after another in F
  static constexpr bool kStrided = true;      // whether `inner` can exceed 1

  bool writes() const { return true; }
  std::array<const F*, 1> ChannelOperands(const Tile&) const { return {}; }
  ChannelOutput channel_output() const { return {}; }
};

template <class Op, template <class> class Traversal>
class Worker final : public TileWorker<typename Op::F> {
  using F = typename Op::F;

 public:
  Worker(const Op& op, const Plan& plan) : op_(op), traversal_(op, plan) {}
  ~Worker() override { hwy::FlushStream(); }

  void ChoosePivots([[maybe_unused]] const Tile& tile, [[maybe_unused]] F* pivots) override {
    if constexpr (Op::kPivots) op_.ChoosePivots(tile, pivots);
  }
  HWY_FLATTEN void Reduce(const Tile& segment, const F* pivots, Planes<F> sums) override {
    if constexpr (Op::kSums > 0) traversal_.Reduce(op_, segment, pivots, sums);
  }
  OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) override {
    return op_.Prepare(tile, sums, factors);
  }
  HWY_FLATTEN int64_t Write(const Tile& segment, Planes<F> factors,
                            Planes<F> channel_sums) override {
    return traversal_.Write(op_, segment, factors, channel_sums);
  }

 private:
  const Op op_;
  Traversal<Op> traversal_;
};

// Runs `op` over a tensor, which must not be empty.
template <class T, class Op>
void Traverse(const Op& op, Extents extents, const ThreadPool& pool) {
  using F = typename Op::F;
  const Plan::Work work{sizeof(T), op.channel_output().wanted()};
  const Plan plan(extents, work, pool.threads);
  const auto make_worker = [&]() HWY_ATTR -> std::unique_ptr<TileWorker<F>> {
    using Pointer = std::unique_ptr<TileWorker<F>>;
    if constexpr (Op::kStrided) {
      if (plan.layout == Layout::kColumns) return Pointer(new Worker<Op, Columns>(op, plan));
    }
    if (plan.layout == Layout::kRows) return Pointer(new Worker<Op, Rows>(op, plan));
    return Pointer(new Worker<Op, Packed>(op, plan));
  };
  const Job<F> job{Op::kSums,   Op::kFactors,        Op::kChannelTerms, Op::kPivots,
                   op.writes(), op.channel_output(), make_worker};
  Drive(job, plan, pool);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_DRIVER_TRAVERSE_INL_H_
