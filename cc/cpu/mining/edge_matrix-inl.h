// A round's edges where they are many: a weight for every pair of an anchor and a sample.
#if defined(NORMOPS_CPU_MINING_EDGE_MATRIX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_EDGE_MATRIX_INL_H_
#undef NORMOPS_CPU_MINING_EDGE_MATRIX_INL_H_
#else
#define NORMOPS_CPU_MINING_EDGE_MATRIX_INL_H_
#endif

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "cc/cpu/mining/pull_totals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class F, class Core>
class EdgeMatrix {
  using Batch = MiningBatch<DistanceMetric<F, Core>>;

 public:
  EdgeMatrix(const Batch& batch, PullTotals<F, Core>& totals)
      : batch_(batch), totals_(totals), stride_(RoundUp(batch.size, kMaxLanes) + kMaxLanes) {}

  void Start(Range round) {
    round_ = round;
    weights_.clear();  // so that growing copies nothing
    weights_.resize(round.size() * stride_);
    counts_.resize(round.size());
  }

  HWY_NOINLINE void Take(int64_t anchor, const F* HWY_RESTRICT distances, F* HWY_RESTRICT slopes,
                         F scale) {
    F* HWY_RESTRICT const weights = &weights_[(anchor - round_.begin) * stride_];
    const int64_t size = batch_.size;
    int32_t count = 0;
#pragma omp simd reduction(+ : count)
    for (int64_t i = 0; i < size; ++i) {
      const F weight = slopes[i] * scale * Core::Slope(distances[i]);
      weights[i] = slopes[i] == 0 ? 0 : weight;
      count += slopes[i] != 0;
      slopes[i] = 0;
    }
    counts_[anchor - round_.begin] = count;
  }

  int64_t count() const { return std::accumulate(counts_.begin(), counts_.end(), int64_t{0}); }

  void Pull() {
    const Range all{0, batch_.size};
    PullOn(round_, all, stride_, 1);
    PullOn(all, round_, 1, stride_);
  }

 private:
  // The steps lead from one weight to that of the next of the `samples`, and of the `others`.
  void PullOn(Range samples, Range others, int64_t sample_step, int64_t other_step) {
    const int64_t length = batch_.args.length;
    const RowBlocks blocks(samples, batch_.threads);
    const auto work = [&](TaskQueue& queue) HWY_ATTR {
      const auto puller = std::make_unique<Puller<F>>();
      for (Scratch<F> pulls(blocks.max_size() * length); !queue.empty(); queue.pop()) {
        batch_.pool.ThrowIfCancelled();
        const Range rows = blocks[queue.front()];
        const int64_t skipped = rows.begin - samples.begin;
        const PullBlock<F> block{batch_.points.row(rows.begin),
                                 batch_.points.row(others.begin),
                                 {&weights_[skipped * sample_step], sample_step, other_step},
                                 rows.size(),
                                 others.size(),
                                 length,
                                 pulls.data()};
        for (int64_t column = 0; column < length; column += kPullColumns) {
          puller->Run(block, column);
        }
        for (int64_t i = 0; i < block.x_rows; ++i) {
          ForEachVec<F>(i * length, length, [&](auto at, int64_t c) HWY_ATTR {
            totals_.Of(rows.begin + i)[c / kLanes<F>].Add(at.Load(pulls.data()));
          });
        }
      }
    };
    RunWorkers(batch_.pool, batch_.threads, blocks.count(), work);
  }

  const Batch& batch_;
  PullTotals<F, Core>& totals_;
  const int64_t stride_;  // Rows a power of two apart would share a few sets of the cache.
  Range round_{0, 0};
  Scratch<F> weights_;
  std::vector<int32_t> counts_;  // of each anchor's edges
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_EDGE_MATRIX_INL_H_
