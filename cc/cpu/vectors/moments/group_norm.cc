// The gradient measures x again. That pass also brings the chunk into the cache for the next two.
#include <algorithm>

#include "cc/core/moment_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/vectors/driver/driver.h"
#include "cc/cpu/vectors/moments/group_table.h"

namespace normops::cpu {
namespace {

// A weight's gradient, with a row of sums for each batch of samples. So threads do not change the
// order of a sum. A single row is the output itself.
template <class F>
class WeightGradient {
 public:
  // `output` may be null, and every row then is.
  WeightGradient(void* output, int64_t batches, int64_t channels)
      : output_(static_cast<F*>(output)),
        channels_(channels),
        later_rows_(output ? (batches - 1) * channels : 0) {}

  F* row(int64_t batch) {
    return batch == 0 || !output_ ? output_ : &later_rows_[(batch - 1) * channels_];
  }

  void AddRows() {
    if (later_rows_.empty()) return;
    for (int64_t first = 0; first < channels_; first += kMaxBlockColumns) {
      const int64_t count = std::min(kMaxBlockColumns, channels_ - first);
      double totals[kMaxBlockColumns];
      std::copy_n(output_ + first, count, totals);
      for (size_t row = first; row < later_rows_.size(); row += channels_) {
#pragma omp simd
        for (int64_t c = 0; c < count; ++c) totals[c] += later_rows_[row + c];
      }
      std::copy_n(totals, count, output_ + first);
    }
  }

 private:
  F* const output_;
  const int64_t channels_;
  Scratch<F> later_rows_;
};

}  // namespace

template <>
void Run(const GroupNormArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) return;
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    const ChannelPlan plan(args.extents, args, sizeof(T));
    const auto visit = [&](GroupTable<T>& table, const Chunk& chunk) {
      table.Measure(chunk);
      table.WriteY(chunk, args.y);
    };
    ForEachChunk<T>(args, args.offset, args.activation, plan, pool, visit);
  });
}

template <>
void Run(const GroupNormGradArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) {
    for (const Fill& fill : IfEmpty(args)) Run(fill);
    return;
  }
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    const ChannelPlan plan(args.extents, args, sizeof(T));
    WeightGradient<Compute<T>> dscale(args.dscale, plan.batches(), args.extents.axis);
    WeightGradient<Compute<T>> doffset(args.doffset, plan.batches(), args.extents.axis);
    const auto visit = [&](GroupTable<T>& table, const Chunk& chunk) {
      table.Measure(chunk);
      table.SumGradients(chunk, args.dy, dscale.row(chunk.batch), doffset.row(chunk.batch));
      table.WriteDx(chunk, args.dy, args.dx);
    };
    ForEachChunk<T>(args, args.offset, args.activation, plan, pool, visit);
    dscale.AddRows();
    doffset.AddRows();
  });
}

}  // namespace normops::cpu
