// The maths of group and batch normalisation, between the passes of channel_loops.h.
//
// With u = (x - mean) * inverse, g = dy * activation'(z), and means over a group:
//   z = u * scale + offset
//   dx = (g * scale - mean(g * scale) - u * mean(g * scale * u)) * inverse
//   dscale and doffset are each channel's sums of g * u and of g
#ifndef NORMOPS_CPU_VECTORS_MOMENTS_GROUP_TABLE_H_
#define NORMOPS_CPU_VECTORS_MOMENTS_GROUP_TABLE_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/scratch.h"
#include "cc/cpu/vectors/moments/channel_loops.h"
#include "cc/cpu/vectors/moments/channel_plan.h"
#include "cc/cpu/vectors/moments/moment_rule.h"
#include "cc/cpu/vectors/moments/strip_runner.h"

namespace normops::cpu {

// The moments of one chunk's groups. A thread uses it for chunk after chunk. It first measures the
// chunk or sets its moments, and then takes any of the other steps in their order.
template <class T>
class GroupTable {
  using F = Compute<T>;

 public:
  // A value for each group of the chunk, as in Moments.
  struct Columns {
    F *pivot, *shift, *variance, *inverse;
  };

  // `offset` may be null if no step depends on it.
  GroupTable(const Standardization& args, const void* offset, Activation activation,
             const ChannelPlan& plan, const ThreadPool& pool)
      : plan_(plan),
        rule_(plan.group, args.epsilon),
        loops_(ChannelLoops<F>::For(args.dtype, activation)),
        x_(static_cast<const T*>(args.x)),
        scale_(static_cast<const F*>(args.scale)),
        offset_(static_cast<const F*>(offset)),
        runner_(plan, args.extents.size(), pool),
        stride_(plan.max_chunk_groups()),
        moments_(4 * stride_),
        sums_(2 * stride_) {}

  Columns moments() {
    F* const first = moments_.data();
    return {first, first + stride_, first + 2 * stride_, first + 3 * stride_};
  }

  void Measure(const Chunk& chunk) {
    const Columns m = moments();
    const int64_t groups = chunk.groups.size();
    for (int64_t g = 0; g < groups; ++g) m.pivot[g] = rule_.Pivot(FirstValue(chunk, g));
    if (MeasureAboutPivots(chunk) == 0) return;

    // Most outliers only had a pivot far from the mean, and that is known now.
    bool has_moved = false;
    for (int64_t g = 0; g < groups; ++g) {
      const F mean = m.pivot[g] + m.shift[g];
      if (!IsOutlier(m.inverse[g]) || !std::isfinite(mean) || mean == m.pivot[g]) continue;
      m.pivot[g] = mean;
      has_moved = true;
    }
    if (has_moved && MeasureAboutPivots(chunk) == 0) return;

    for (int64_t g = 0; g < groups; ++g) {
      if (!IsOutlier(m.inverse[g])) continue;
      // A sum of d that is not finite comes from values that are not, or that are too far apart.
      constexpr F kNan = std::numeric_limits<F>::quiet_NaN();
      const bool is_finite = std::isfinite(group_sums()[0][g]);
      Set(m, g,
          is_finite ? rule_.FromValues(FirstValue(chunk, g))
                    : Moments<F>{m.pivot[g], m.shift[g], kNan, kNan});
    }
  }

  void WriteY(const Chunk& chunk, void* y) {
    plan_.ForEachStrip(chunk, [&](const Strip& strip) {
      SetFactors(strip);
      runner_.Write(loops_.write_y, kIntercept, strip, {x_, nullptr, y});
    });
  }

  // Gives the chunk's channels of `dscale` and `doffset` their sums over its batch so far. Either
  // may be null.
  void SumGradients(const Chunk& chunk, const void* dy, F* dscale, F* doffset) {
    const Columns m = moments();
    ClearSums(chunk);
    plan_.ForEachStrip(chunk, [&](const Strip& strip) {
      SetFactors(strip);
      const Planes<double> sums = runner_.Sum(loops_.sum_gradients, kInverse, strip, {x_, dy});
      double *const sum_g = sums[0], *const sum_gu = sums[1];
      ForEachChannel(strip, [=](int64_t c, int64_t g) {
        sum_gu[c] -= sum_g[c] * (m.shift[g] * m.inverse[g]);
      });
      AddToWeight(sum_gu, strip.channels, chunk.begins_batch, dscale);
      AddToWeight(sum_g, strip.channels, chunk.begins_batch, doffset);
      const F* const scale = scale_ + strip.channels.begin;
      AddToGroups(strip, sums, [=](int64_t c, double sum) { return sum * scale[c]; });
    });
  }

  // It needs the sums above.
  void WriteDx(const Chunk& chunk, const void* dy, void* dx) {
    const Columns m = moments();
    const Planes<double> sums = group_sums();
    const Planes<F> f = runner_.factors();
    const double weight = rule_.weight();
    plan_.ForEachStrip(chunk, [&](const Strip& strip) {
      SetFactors(strip);
      ForEachChannel(strip, [=](int64_t c, int64_t g) {
        const F mean_g = sums[0][g] * weight, mean_gu = sums[1][g] * weight;
        f[kProjection][c] = m.inverse[g] * mean_gu;
        f[kDrift][c] = m.inverse[g] * (m.shift[g] * m.inverse[g] * mean_gu - mean_g);
      });
      runner_.Write(loops_.write_dx, kDrift, strip, {x_, dy, dx});
    });
  }

  // For moments that do not depend on x.
  void WriteDirectDx(const Chunk& chunk, const void* dy, void* dx) {
    plan_.ForEachStrip(chunk, [&](const Strip& strip) {
      SetFactors(strip);
      runner_.Write(loops_.write_direct_dx, kIntercept, strip, {x_, dy, dx});
    });
  }

  // Each group's sums of g * scale and of g * scale * u, after SumGradients.
  Planes<double> group_sums() { return {sums_.data(), stride_}; }

 private:
  const T* FirstValue(const Chunk& chunk, int64_t group) const {
    return x_ + chunk.offset + group * plan_.group.length;
  }

  NORMOPS_HOST_DEVICE static void Set(Columns m, int64_t g, Moments<F> moments) {
    m.pivot[g] = moments.pivot;
    m.shift[g] = moments.shift;
    m.variance[g] = moments.variance;
    m.inverse[g] = moments.inverse;
  }

  // Returns each group's sums of d and of d^2.
  Planes<double> SumDeviations(const Chunk& chunk) {
    const Columns m = moments();
    F* const pivots = runner_.factors()[kPivot];
    if (const auto strip = plan_.GroupsAsChannels(chunk)) {
      std::copy_n(m.pivot, chunk.groups.size(), pivots);
      const Planes<double> sums = runner_.Sum(loops_.sum_deviations, kPivot, *strip, {x_});
      for (int k = 0; k < 2; ++k) std::copy_n(sums[k], chunk.groups.size(), group_sums()[k]);
      return group_sums();
    }
    ClearSums(chunk);
    plan_.ForEachStrip(chunk, [&](const Strip& strip) {
      ForEachChannel(strip, [=](int64_t c, int64_t g) { pivots[c] = m.pivot[g]; });
      const Planes<double> sums = runner_.Sum(loops_.sum_deviations, kPivot, strip, {x_});
      AddToGroups(strip, sums, [](int64_t, double sum) { return sum; });
    });
    return group_sums();
  }

  // Returns the number of outliers.
  int MeasureAboutPivots(const Chunk& chunk) {
    const Columns m = moments();
    const MomentRule<T> rule = rule_;
    const Planes<double> sums = SumDeviations(chunk);
    int outliers = 0;
#pragma omp simd reduction(+ : outliers)
    for (int64_t g = 0; g < chunk.groups.size(); ++g) {
      Set(m, g, rule.FromSums(m.pivot[g], sums[0][g], sums[1][g]));
      outliers += IsOutlier(m.inverse[g]);
    }
    return outliers;
  }

  // Those up to kInverse.
  void SetFactors(const Strip& strip) {
    const Columns m = moments();
    const Planes<F> f = runner_.factors();
    const F* const scale = scale_ + strip.channels.begin;
    // Where there is no offset, no loop uses the intercept, and any values will do.
    const F* const offset = offset_ ? offset_ + strip.channels.begin : scale;
    ForEachChannel(strip, [=](int64_t c, int64_t g) {
      const F slope = m.inverse[g] * scale[c];
      f[kPivot][c] = m.pivot[g];
      f[kSlope][c] = slope;
      f[kIntercept][c] = offset[c] - m.shift[g] * slope;
      f[kInverse][c] = m.inverse[g];
    });
  }

  static void AddToWeight(const double* sums, Range channels, bool is_first, F* weight) {
    if (weight == nullptr) return;
    F* const own = weight + channels.begin;
    if (is_first) std::fill_n(own, channels.size(), 0);
#pragma omp simd
    for (int64_t c = 0; c < channels.size(); ++c) own[c] += static_cast<F>(sums[c]);
  }

  void ClearSums(const Chunk& chunk) {
    for (int k = 0; k < 2; ++k) std::fill_n(group_sums()[k], chunk.groups.size(), 0);
  }

  // Adds term(channel, its sum) to the sums of each channel's group.
  template <class Term>
  void AddToGroups(const Strip& strip, Planes<double> sums, Term term) {
    const Planes<double> totals = group_sums();
    const int64_t channels = strip.channels.size(), size = std::min(plan_.group_channels, channels);
    if (size == 1) {
      return ForEachChannel(strip, [=](int64_t c, int64_t g) {
        totals[0][g] += term(c, sums[0][c]);
        totals[1][g] += term(c, sums[1][c]);
      });
    }
    for (int64_t g = 0; g * size < channels; ++g) {
      double first = 0, second = 0;
      for (int64_t c = g * size; c < (g + 1) * size; ++c) {
        first += term(c, sums[0][c]);
        second += term(c, sums[1][c]);
      }
      totals[0][g] += first;
      totals[1][g] += second;
    }
  }

  // Calls visit(a channel of the strip, its group of the chunk) in loops that vectorise. A strip
  // holds all of its chunk's groups, or a part of the only one.
  template <class Visitor>
  void ForEachChannel(const Strip& strip, Visitor visit) const {
    const int64_t channels = strip.channels.size(), size = std::min(plan_.group_channels, channels);
    if (size == 1) {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) visit(c, c);
      return;
    }
    for (int64_t g = 0; g * size < channels; ++g) {
#pragma omp simd
      for (int64_t c = g * size; c < (g + 1) * size; ++c) visit(c, g);
    }
  }

  const ChannelPlan& plan_;
  const MomentRule<T> rule_;
  const ChannelLoops<F> loops_;
  const T* x_;
  const F *scale_, *offset_;
  StripRunner<F> runner_;
  const int64_t stride_;
  Scratch<F> moments_;
  Scratch<double> sums_;
};

// Calls visit(table, chunk) for every chunk, with a table for each thread.
template <class T, class Visitor>
void ForEachChunk(const Standardization& args, const void* offset, Activation activation,
                  const ChannelPlan& plan, const ThreadPool& pool, Visitor visit) {
  plan.RunWorkers(pool, [&](TaskQueue& queue, const ThreadPool& pool_for_blocks) {
    GroupTable<T> table(args, offset, activation, plan, pool_for_blocks);
    for (; !queue.empty(); queue.pop()) {
      plan.ForEachChunk(queue.front(), [&](const Chunk& chunk) { visit(table, chunk); });
    }
  });
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_GROUP_TABLE_H_
