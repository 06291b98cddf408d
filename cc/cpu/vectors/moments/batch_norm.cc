// Batch normalisation is group normalisation of one sample, with a group for each channel. But its
// moments come from outside: from the op that measures them, or from moving averages.
#include <cmath>

#include "cc/core/moment_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/vectors/driver/driver.h"
#include "cc/cpu/vectors/moments/group_table.h"

namespace normops::cpu {
namespace {

// Calls visit(table, chunk), where the table's type tells the storage type.
template <class Visitor>
void ForEachRangeOfChannels(const Standardization& args, const void* offset, Activation activation,
                            const ThreadPool& pool, Visitor visit) {
  VisitType(args.dtype, [&](auto stored) {
    const ChannelPlan plan(args.extents, {1, args.extents.axis}, sizeof(stored));
    ForEachChunk<decltype(stored)>(args, offset, activation, plan, pool, visit);
  });
}

template <class T, class F = Compute<T>>
void StoreMoments(GroupTable<T>& table, Range channels, const BatchMomentsArgs& args) {
  const auto m = table.moments();
  F* const mean = static_cast<F*>(args.mean) + channels.begin;
  F* const remainder = static_cast<F*>(args.measured) + channels.begin;
#pragma omp simd
  for (int64_t c = 0; c < channels.size(); ++c) {
    mean[c] = m.pivot[c] + m.shift[c];
    remainder[c] = m.shift[c] - (mean[c] - m.pivot[c]);
  }
  std::copy_n(m.variance, channels.size(), static_cast<F*>(args.variance) + channels.begin);
  std::copy_n(m.inverse, channels.size(), remainder + args.extents.axis);
}

template <class T, class Args, class F = Compute<T>>
void LoadMoments(GroupTable<T>& table, Range channels, const Args& args) {
  const auto m = table.moments();
  const int64_t count = channels.size();
  std::copy_n(static_cast<const F*>(args.mean) + channels.begin, count, m.pivot);
  if (args.measured != nullptr) {
    const F* const remainder = static_cast<const F*>(args.measured) + channels.begin;
    std::copy_n(remainder, count, m.shift);
    std::copy_n(remainder + args.extents.axis, count, m.inverse);
    return;
  }
  const F* const variance = static_cast<const F*>(args.variance) + channels.begin;
  const F epsilon = args.epsilon;
#pragma omp simd
  for (int64_t c = 0; c < count; ++c) {
    const F square = variance[c] + epsilon, inverse = 1 / std::sqrt(square);
    m.shift[c] = 0;
    m.inverse[c] = square == 0 ? 0 : inverse;  // as for a constant channel
  }
}

template <class T, class F = Compute<T>>
void Differentiate(GroupTable<T>& table, const Chunk& chunk, const BatchNormGradArgs& args) {
  LoadMoments(table, chunk.groups, args);
  const bool is_measured = args.measured != nullptr;
  // A frozen layer needs no sums.
  if (is_measured || args.dscale || args.doffset || args.dmean || args.dvariance) {
    table.SumGradients(chunk, args.dy, static_cast<F*>(args.dscale), static_cast<F*>(args.doffset));
  }
  if (is_measured) return table.WriteDx(chunk, args.dy, args.dx);

  table.WriteDirectDx(chunk, args.dy, args.dx);
  const Planes<double> sums = table.group_sums();
  for (int64_t c = 0; c < chunk.groups.size(); ++c) {
    const double inverse = table.moments().inverse[c];
    const int64_t channel = chunk.groups.begin + c;
    if (args.dmean) StoreScalar<F>(-sums[0][c] * inverse, args.dmean, channel);
    if (args.dvariance)
      StoreScalar<F>(-sums[1][c] * inverse * inverse / 2, args.dvariance, channel);
  }
}

}  // namespace

template <>
void Run(const BatchMomentsArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) {
    for (const Fill& fill : IfEmpty(args)) Run(fill);
    return;
  }
  ForEachRangeOfChannels(args, nullptr, Activation::kNone, pool, [&](auto& table, Chunk chunk) {
    table.Measure(chunk);
    StoreMoments(table, chunk.groups, args);
  });
}

template <>
void Run(const BatchNormArgs& args, const ThreadPool& pool) {
  if (args.extents.size() == 0) return;
  ForEachRangeOfChannels(args, args.offset, args.activation, pool, [&](auto& table, Chunk chunk) {
    LoadMoments(table, chunk.groups, args);
    table.WriteY(chunk, args.y);
  });
}

template <>
void Run(const BatchNormGradArgs& args, const ThreadPool& pool) {
  const bool is_empty = args.extents.size() == 0;
  if (is_empty || args.measured != nullptr) {
    for (void* const gradient : {args.dmean, args.dvariance}) {
      Run(Fill(gradient, ComputeType(args.dtype), args.extents.axis));
    }
  }
  if (is_empty) {
    for (const Fill& fill : IfEmpty(args)) Run(fill);
    return;
  }
  ForEachRangeOfChannels(args, args.offset, args.activation, pool,
                         [&](auto& table, Chunk chunk) { Differentiate(table, chunk, args); });
}

}  // namespace normops::cpu
