// The middle step of group normalisation: from the sums of a chunk's vectors, through the moments
// of its groups, to the factors that each vector is written with.
#ifndef NORMOPS_CPU_VECTORS_GROUP_TABLE_H_
#define NORMOPS_CPU_VECTORS_GROUP_TABLE_H_

#include <cstdint>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/scratch.h"
#include "cc/cpu/vectors/group_plan.h"
#include "cc/cpu/vectors/moments.h"
#include "cc/cpu/vectors/planes.h"

namespace normops::cpu {

// A few planes, with a value for each vector of a chunk. One thread uses it for chunk after chunk.
template <class T>
class GroupTable {
  using F = Compute<T>;

 public:
  // With d = x - pivot. Only the gradient has the last two of each. The last sum includes the gain.
  enum Sum { kSumD, kSumDD, kSumDy, kSumDyD, kSumCount };
  //   y = d * slope + intercept
  //   dx = dy * slope + intercept - d * inverse * projection
  enum Factor { kPivot, kSlope, kIntercept, kInverse, kProjection, kFactorCount };

  GroupTable(const Standardization& args, const GroupPlan& plan)
      : plan_(plan),
        rule_(plan.group, args.epsilon),
        x_(static_cast<const T*>(args.x)),
        scale_(static_cast<const F*>(args.scale)),
        stride_(Planes<F>::StrideFor(plan.max_chunk_groups() * plan.group_channels * plan.folds)),
        planes_((kSumCount + kFactorCount) * stride_) {}

  F gain() const { return rule_.gain(); }
  Planes<F> sums() { return {planes_.data(), stride_}; }
  Planes<F> factors() { return {planes_.data() + kSumCount * stride_, stride_}; }

  void ChoosePivots(const Chunk& chunk) {
    ForEachGroup(chunk, [&](const Group& group) {
      std::fill_n(factors()[kPivot] + group.vector, plan_.group_channels,
                  rule_.Pivot(x_ + group.offset));
    });
    RepeatFirstFold(chunk, 1);
  }

  void PrepareForward(const Chunk& chunk, const F* offset) {
    AddToFirstFold(chunk, 2);
    const Planes<F> f = factors();
    ForEachGroup(chunk, [&](const Group& group) {
      Moments<F> moments = FromSums(group);
      if (IsOutlier(moments.inverse)) moments = Remeasure(group);
      for (int64_t c = 0; c < plan_.group_channels; ++c) {
        const F slope = moments.inverse * scale_[group.channel + c];
        f[kSlope][group.vector + c] = slope;
        f[kIntercept][group.vector + c] = offset[group.channel + c] - moments.shift * slope;
      }
    });
    RepeatFirstFold(chunk, 3);
  }

  // Also adds the chunk's share to each channel of `dscale` and `doffset`.
  void PrepareBackward(const Chunk& chunk, const T* dy, double* dscale, double* doffset) {
    AddToFirstFold(chunk, kSumCount);
    const Planes<F> f = factors();
    ForEachGroup(chunk, [&](const Group& group) {
      const int64_t channels = plan_.group_channels;
      const F* const scale = scale_ + group.channel;
      const F* const sum_dy = sums()[kSumDy] + group.vector;
      F* const sum_dy_u = sums()[kSumDyD] + group.vector;

      Moments<F> moments = FromSums(group);
      bool is_outlier = IsOutlier(moments.inverse);
      for (int64_t c = 0; c < channels; ++c) {
        is_outlier |= rule_.ProductsOverflowed(sum_dy[c], sum_dy_u[c]);
      }
      if (is_outlier) {
        moments = Remeasure(group);
        for (int64_t c = 0; c < channels; ++c) sum_dy_u[c] = SumDyU(group, c, moments, dy);
      } else {
        for (int64_t c = 0; c < channels; ++c) {
          sum_dy_u[c] = rule_.SumDyU(sum_dy[c], sum_dy_u[c], moments.inverse, moments.bias());
        }
      }
      double sum_g = 0, sum_gu = 0;
      for (int64_t c = 0; c < channels; ++c) {
        sum_g += scale[c] * sum_dy[c];
        sum_gu += scale[c] * sum_dy_u[c];
        dscale[group.channel + c] += sum_dy_u[c];
        doffset[group.channel + c] += sum_dy[c];
      }
      const F mean_g = sum_g * rule_.weight();
      const F mean_gu = sum_gu * rule_.weight();
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t v = group.vector + c;
        f[kSlope][v] = moments.inverse * scale[c];
        f[kIntercept][v] = -moments.inverse * (mean_g + moments.bias() * mean_gu);
        f[kInverse][v] = moments.inverse;
        f[kProjection][v] = moments.inverse * mean_gu;
      }
    });
    RepeatFirstFold(chunk, kFactorCount);
  }

 private:
  // Its first element, its first channel, and that channel's vector in the first fold.
  struct Group {
    int64_t offset, channel, vector;
  };

  template <class Visitor>
  void ForEachGroup(const Chunk& chunk, Visitor visit) const {
    for (int64_t sample = 0; sample < chunk.samples; ++sample) {
      Group group{chunk.offset + sample * plan_.sample_size, chunk.channels.begin,
                  sample * plan_.folds * chunk.channels.size()};
      for (int64_t g = 0; g < chunk.groups; ++g) {
        visit(group);
        group.offset += plan_.group.length;
        group.channel += plan_.group_channels;
        group.vector += plan_.group_channels;
      }
    }
  }

  // Calls visit(the first fold of a sample) in each of the first planes, if there are more folds.
  template <class Visitor>
  void ForEachFirstFold(const Chunk& chunk, Planes<F> planes, int count, Visitor visit) const {
    if (plan_.folds == 1) return;
    for (int k = 0; k < count; ++k) {
      for (int64_t sample = 0; sample < chunk.samples; ++sample) {
        visit(planes[k] + sample * plan_.folds * chunk.channels.size());
      }
    }
  }

  // Pairwise, which keeps the rounding error of many folds small.
  void AddToFirstFold(const Chunk& chunk, int sum_count) {
    const int64_t channels = chunk.channels.size();
    ForEachFirstFold(chunk, sums(), sum_count, [&](F* first) {
      for (int64_t left = plan_.folds; left > 1; left = CeilDiv(left, 2)) {
        const F* const upper = first + CeilDiv(left, 2) * channels;
        const int64_t count = left / 2 * channels;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) first[i] += upper[i];
      }
    });
  }

  void RepeatFirstFold(const Chunk& chunk, int factor_count) {
    const int64_t channels = chunk.channels.size();
    ForEachFirstFold(chunk, factors(), factor_count, [&](F* first) {
      for (int64_t done = 1; done < plan_.folds; done *= 2) {
        std::copy_n(first, std::min(done, plan_.folds - done) * channels, first + done * channels);
      }
    });
  }

  Moments<F> FromSums(const Group& group) {
    Wide<F> sum_d = 0, sum_dd = 0;
    for (int64_t v = group.vector; v < group.vector + plan_.group_channels; ++v) {
      sum_d += sums()[kSumD][v];
      sum_dd += sums()[kSumDD][v];
    }
    return rule_.FromSums(factors()[kPivot][group.vector], sum_d, sum_dd);
  }

  // For an outlier, which also gets a new pivot.
  Moments<F> Remeasure(const Group& group) {
    const Moments<F> moments = rule_.FromValues(x_ + group.offset);
    std::fill_n(factors()[kPivot] + group.vector, plan_.group_channels, moments.pivot);
    return moments;
  }

  // Over one channel of an outlier.
  F SumDyU(const Group& group, int64_t channel, const Moments<F>& moments, const T* dy) const {
    const Runs runs{plan_.group.count, plan_.group.stride,
                    plan_.group.length / plan_.group_channels};
    const int64_t first = group.offset + channel * runs.length;
    Wide<F> sum = 0;
    runs.ForEach([&](int64_t i) {
      sum += moments.Standardized(Widened(x_[first + i])) * Widened(dy[first + i]);
    });
    return sum;
  }

  const GroupPlan& plan_;
  const MomentRule<T> rule_;
  const T* x_;
  const F* scale_;
  const int64_t stride_;
  Scratch<F> planes_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_GROUP_TABLE_H_
