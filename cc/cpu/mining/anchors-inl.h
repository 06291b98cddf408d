// What the mining losses share: each sample in turn is an *anchor*, whose row of distances is
// searched while it is in cache. Its *positives* are the others of its class, and the rest are its
// *negatives*.
#if defined(NORMOPS_CPU_MINING_ANCHORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_MINING_ANCHORS_INL_H_
#undef NORMOPS_CPU_MINING_ANCHORS_INL_H_
#else
#define NORMOPS_CPU_MINING_ANCHORS_INL_H_
#endif

#include <limits>
#include <vector>

#include "cc/core/mining_args.h"
#include "cc/cpu/mining/classes.h"
#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/metrics-inl.h"
#include "cc/cpu/pairs/pull-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockAnchors = kPullRows;

// The present samples, ready for the tile loop, and where their results go.
template <class Metric>
struct MiningBatch {
  using F = typename Metric::F;

  MiningBatch(const MiningArgs& args, const Classes& classes, const ThreadPool& pool)
      : args(args),
        classes(classes),
        pool(pool),
        size(classes.size()),
        threads(ThreadsForPairs(1.0 * size * size, args.length, pool)),
        margin(*static_cast<const F*>(args.margin)),
        source{args.dtype, args.x, args.length,
               size < args.rows ? classes.input_rows.data() : nullptr},
        metric(size, args.length),
        points(source, metric.form(), kQueriesAndKeys),
        terms(size),
        margin_slopes(size) {
    metric.Adapt(source, {0, size});
    points.Load({0, size}, pool, threads);
  }

  bool IsFinite() const {
    auto finite = hn::FirstN(Tag<F>(), kLanes<F>);
    ForEachVec<F>(0, size * args.length, [&](auto at, int64_t) HWY_ATTR {
      finite = hn::And(finite, hn::IsFinite(at.Load(points.row(0))));
    });
    return hn::AllTrue(Tag<F>(), finite);
  }

  F weight(int64_t sample) const {
    return static_cast<const F*>(args.weights)[classes.input_rows[sample]];
  }
  F* dx(int64_t sample) const {
    return static_cast<F*>(args.dx) + classes.input_rows[sample] * args.length;
  }

  const MiningArgs& args;
  const Classes& classes;
  const ThreadPool& pool;
  const int64_t size;
  const int threads;
  const F margin;
  const PointSource source;
  Metric metric;
  Points<F> points;
  // For each anchor, its share of the loss, and that share's derivative by the margin. The first is
  // not yet weighted.
  std::vector<double> terms, margin_slopes;
};

// An anchor's distances to its negatives. Every other place holds NaN, which no comparison picks.
template <class F>
struct Negatives {
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>, kStep = 4 * L;
  static constexpr F kInfinity = std::numeric_limits<F>::infinity();

  // The smallest distance of a negative that exceeds `distance`, or infinity if there is none.
  HWY_INLINE F NearestBeyond(F distance) const {
    const Vec<F> floor = hn::Set(d, distance), none = hn::Set(d, kInfinity);
    return hn::ReduceMin(d, Fold(none, [&](Vec<F> lowest, Vec<F> v) HWY_ATTR {
                           return hn::Min(lowest, hn::IfThenElse(hn::Gt(v, floor), v, none));
                         }));
  }
  HWY_INLINE F Nearest() const { return NearestBeyond(-1); }
  HWY_INLINE F Farthest() const {
    return hn::ReduceMax(d, Fold(hn::Zero(d), [](Vec<F> highest, Vec<F> v) HWY_ATTR {
                           return hn::IfThenElse(hn::Gt(v, highest), v, highest);
                         }));
  }

  // The first sample at this distance, of which there must be one.
  HWY_INLINE int64_t Find(F distance) const {
    for (int64_t i = 0;; i += L) {
      assert(i < padded_size);
      const auto found = hn::Eq(hn::Load(d, distances + i), hn::Set(d, distance));
      if (!hn::AllFalse(d, found)) return i + hn::FindKnownFirstTrue(d, found);
    }
  }

  F* distances;
  int64_t padded_size;  // a multiple of kStep

 private:
  // In four chains, which hide the latency of `combine`.
  template <class Combine>
  HWY_INLINE Vec<F> Fold(Vec<F> start, Combine combine) const {
    Vecs<F, 4> chains{start, start, start, start};
    for (int64_t i = 0; i < padded_size; i += kStep) {
      HWY_UNROLL(4)
      for (int k = 0; k < 4; ++k) {
        chains[k] = combine(chains[k], hn::Load(d, distances + i + k * L));
      }
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }
};

// One thread's rows of distances, for a block of anchors.
template <class Metric>
class AnchorRows {
  using F = typename Metric::F;

 public:
  explicit AnchorRows(const MiningBatch<Metric>& batch)
      : batch_(batch),
        loop_(batch.metric),
        padded_size_(RoundUp(batch.size, Negatives<F>::kStep)),
        rows_(std::min(kBlockAnchors, batch.size) * stride()) {}

  // Rows a power of two apart would share a few sets of the cache.
  int64_t stride() const { return padded_size_ + kMaxLanes; }
  F* row(int64_t anchor) { return rows_.data() + (anchor - first_) * stride(); }

  HWY_NOINLINE void Measure(Range anchors) {
    assert(anchors.size() <= kBlockAnchors);
    first_ = anchors.begin;
    // So few anchors repay a block of keys only if it is small enough for the first-level cache.
    const int64_t block_keys =
        batch_.args.length < 64 ? BlockKeys<F>(batch_.args.length) : kPanelKeys<F>;
    ForEachBlock({0, batch_.size}, block_keys, batch_.pool, [&](Range keys) HWY_ATTR {
      loop_.Sweep(batch_.points, anchors, batch_.points, keys,
                  StoreDistances<Metric>{batch_.metric, rows_.data(), stride(), first_});
    });
  }

  // Takes the anchor's own class out of its row, and calls take(sample, distance) for each member.
  template <class Take>
  HWY_INLINE Negatives<F> Split(int64_t anchor, Take take) {
    F* const distances = row(anchor);
    const Range own = batch_.classes.class_of[anchor];
    for (int64_t i = own.begin; i < own.end; ++i) {
      const int64_t sample = batch_.classes.members[i];
      take(sample, distances[sample]);
      distances[sample] = NAN;
    }
    std::fill(distances + batch_.size, distances + padded_size_, NAN);
    return {distances, padded_size_};
  }

 private:
  const MiningBatch<Metric>& batch_;
  TileLoop<typename Metric::Formula> loop_;
  const int64_t padded_size_;
  Scratch<F> rows_;
  int64_t first_ = 0;
};

// Cuts rows into tasks: whole blocks, unless that would leave a thread without work.
class RowBlocks {
 public:
  RowBlocks(Range rows, int threads)
      : rows_(rows),
        size_(std::clamp<int64_t>(rows.size() / threads / kTileRows * kTileRows, kTileRows,
                                  kBlockAnchors)) {}

  int64_t count() const { return CeilDiv(rows_.size(), size_); }
  int64_t max_size() const { return size_; }
  Range operator[](int64_t block) const {
    const int64_t first = rows_.begin + block * size_;
    return {first, std::min(first + size_, rows_.end)};
  }

 private:
  Range rows_;
  int64_t size_;
};

// Each thread calls make_worker() once, and Run(block) on the result for its blocks of anchors. No
// result may depend on where the blocks begin.
template <class Metric, class MakeWorker>
void ForEachAnchorBlock(const MiningBatch<Metric>& batch, Range anchors, MakeWorker make_worker) {
  const RowBlocks blocks(anchors, batch.threads);
  RunWorkers(batch.pool, batch.threads, blocks.count(), [&](TaskQueue& queue) HWY_ATTR {
    auto worker = make_worker();
    for (; !queue.empty(); queue.pop()) worker.Run(blocks[queue.front()]);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_MINING_ANCHORS_INL_H_
