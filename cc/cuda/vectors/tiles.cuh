// The traversal through registers.
//
// Vectors that fit in a block's registers are read once, by TileKernel alone. Longer ones stream
// through SegmentKernel, on as many blocks as fill the device, then FinishKernel, then TileKernel.
#ifndef NORMOPS_CUDA_VECTORS_TILES_CUH_
#define NORMOPS_CUDA_VECTORS_TILES_CUH_

#include "cc/cuda/vectors/column_sums.cuh"
#include "cc/cuda/vectors/fragment.cuh"
#include "cc/cuda/vectors/outliers.cuh"

namespace normops::cuda {

template <class Op>
struct Workspace {
  using F = typename Op::F;

  F* segment_sums;                // [vector][segment][sum]
  typename Op::Factors* factors;  // [vector]; null where TileKernel finds them itself
  RescaledVector* rescaled;       // [vector], set for outliers only; null if `factors` is
  F* group_sums;                  // [group][channel]
};

template <class Frag, class Op>
__device__ __forceinline__ void WriteChunk(const Op& op, const Plan& plan,
                                           const Workspace<Op>& workspace, int64_t tile,
                                           int64_t chunk, bool writes,
                                           typename Frag::ChannelSums& channel_sums) {
  const typename Frag::Bundle bundle(plan, tile);
  Frag fragment(op, plan, bundle, chunk);
  typename Frag::Sums sums{};
  if constexpr (Op::kSums > 0) {
    if (workspace.factors == nullptr) {
      sums = fragment.Reduce();
      Combine(sums, plan.lanes);
    }
  }
  typename Frag::Factors factors{};
  Outliers outliers{0, Frag::kColumns, 1};
  if (bundle.active) {
#pragma unroll
    for (int column = 0; column < Frag::kColumns; ++column) {
      const int64_t vector = bundle.first_vector + column;
      factors[column] = workspace.factors
                            ? workspace.factors[vector]
                            : op.Prepare(vector, &sums[column * Op::kSums], bundle.leads);
      if constexpr (Op::kHasOutliers) outliers.mask |= IsOutlier(factors[column].inverse) << column;
    }
  }
  if (writes) fragment.Write(factors, channel_sums);

  if constexpr (Op::kHasOutliers) {
    if (!__syncthreads_or(outliers.mask)) return;
    const int64_t chunk_end = (chunk + 1) * plan.chunk_channels;
    const Share share{bundle.first_vector, Frag::Channel(plan, chunk, 0),
                      chunk_end < plan.extents.axis ? chunk_end : plan.extents.axis,
                      Frag::kChannels, plan.lanes.size * Frag::kChannels};
    if constexpr (Op::kSumsChannels) {
      // A copy, since an array whose address is taken cannot stay in registers.
      typename Frag::ChannelSums copy = channel_sums;
      WriteOutliers(op, outliers, share, plan.lanes, workspace.rescaled, copy.at);
      channel_sums = copy;
    } else {
      WriteOutliers(op, outliers, share, plan.lanes, workspace.rescaled, nullptr);
    }
  }
}

template <class Op, Packing kPacking>
__global__ void __launch_bounds__((Fragment<Op, kPacking>::kResidentThreads), 1)
    TileKernel(Tasks tasks, const __grid_constant__ Op op, const Plan plan,
               const Workspace<Op> workspace, bool writes) {
  using Frag = Fragment<Op, kPacking>;
  int64_t group = tasks.own(), chunk = 0;
  if (plan.chunks > 1) {
    // From the end, since what SegmentKernel read last is still in the cache.
    const int64_t task = tasks.count - 1 - tasks.own();
    group = task / plan.chunks;
    chunk = task - group * plan.chunks;
  }
  typename Frag::ChannelSums channel_sums{};
  if constexpr (!Op::kSumsChannels) {
    WriteChunk<Frag>(op, plan, workspace, group, chunk, writes, channel_sums);
  } else {
    for (int64_t tile = group; tile < plan.tiles; tile += plan.groups) {
      WriteChunk<Frag>(op, plan, workspace, tile, chunk, true, channel_sums);
    }
    CombineInBatches(channel_sums, plan.slots);
    if (Rank(plan.slots) > 0) return;
#pragma unroll
    for (int i = 0; i < Frag::kItems * Frag::kChannels; ++i) {
      const int64_t channel = Frag::Channel(plan, chunk, i / Frag::kChannels) + i % Frag::kChannels;
      if (channel < plan.extents.axis) {
        workspace.group_sums[group * plan.extents.axis + channel] = channel_sums[i];
      }
    }
  }
}

template <class Op, Packing kPacking>
__global__ void __launch_bounds__((Fragment<Op, kPacking>::kResidentThreads), 1)
    SegmentKernel(Tasks tasks, const Op op, const Plan plan, const Workspace<Op> workspace) {
  using Frag = Fragment<Op, kPacking>;
  constexpr int kCount = Frag::kColumns * Op::kSums;
  const int64_t segment = tasks.own() % plan.segments, first = segment * plan.segment_chunks;
  const typename Frag::Bundle bundle(plan, tasks.own() / plan.segments);
  Values<double, kCount> totals{};
#pragma unroll 1
  for (int64_t chunk = first; chunk < first + plan.segment_chunks && chunk < plan.chunks; ++chunk) {
    const auto sums = Frag(op, plan, bundle, chunk).Reduce();
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
  }
  CombineInBatches(totals, plan.lanes);
  if (!bundle.leads) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t vector = bundle.first_vector + i / Op::kSums;
    workspace.segment_sums[(vector * plan.segments + segment) * Op::kSums + i % Op::kSums] =
        totals[i];
  }
}

// The lanes of a slot add the sums of one vector's segments, and prepare its factors.
template <class Op>
__global__ void __launch_bounds__(kMaxThreads)
    FinishKernel(Tasks tasks, const __grid_constant__ Op op, int64_t segments, Team lanes,
                 Team slots, const Workspace<Op> workspace) {
  const int lane = Rank(lanes);
  const int64_t vector = tasks.own() * slots.size + Rank(slots);
  const bool active = vector < op.extents.vectors();
  Values<double, Op::kSums> totals{};
  for (int64_t segment = lane; active && segment < segments; segment += lanes.size) {
    for (int k = 0; k < Op::kSums; ++k) {
      totals[k] += workspace.segment_sums[(vector * segments + segment) * Op::kSums + k];
    }
  }
  Combine(totals, lanes);
  typename Op::F sums[Op::kSums];
  for (int k = 0; k < Op::kSums; ++k) sums[k] = totals[k];
  typename Op::Factors factors{};
  if (active) factors = op.Prepare(vector, sums, lane == 0);
  if (active && lane == 0) workspace.factors[vector] = factors;

  if constexpr (Op::kHasOutliers) {
    const bool is_outlier = active && IsOutlier(factors.inverse);
    if (!__syncthreads_or(is_outlier)) return;
    const Share share{vector, lane, is_outlier ? op.extents.axis : 0, 1, lanes.size};
    const RescaledVector rescaled = MeasureOutlier(op, share, lanes, is_outlier);
    if (is_outlier && lane == 0) workspace.rescaled[vector] = rescaled;
  }
}

template <class Op, Packing kPacking>
void LaunchPacked(Queue& queue, const Op& op, const Plan& plan, const Workspace<Op>& workspace) {
  const bool writes = op.writes() || Op::kSumsChannels;
  if constexpr (Op::kSums > 0) {
    if (workspace.factors != nullptr) {
      queue.Launch(SegmentKernel<Op, kPacking>, plan.tiles * plan.segments, plan.threads, op, plan,
                   workspace);
      const Team lanes = Team::Adjacent(plan.segments > kWarp ? kMaxThreads : kWarp);
      const Team slots = lanes.Across(kMaxThreads);
      queue.Launch(FinishKernel<Op>, CeilDiv(op.extents.vectors(), slots.size), kMaxThreads, op,
                   plan.segments, lanes, slots, workspace);
      if (!writes) return;
    }
  }
  queue.Launch(TileKernel<Op, kPacking>, plan.groups * plan.chunks, plan.threads, op, plan,
               workspace, writes);
}

template <class Op>
Error TraverseTiles(const Op& op, const Plan& plan, Queue& queue, const Device& device) {
  using F = typename Op::F;
  const int64_t channels = op.extents.axis;
  const int64_t streamed = Op::kSums > 0 && plan.chunks > 1 ? op.extents.vectors() : 0;
  const int64_t sum_rows = Op::kSumsChannels ? plan.groups + op.shared_operand : 0;
  const int64_t factors_at = RoundUp(streamed * plan.segments * Op::kSums * sizeof(F), 16);
  const int64_t rescaled_at = factors_at + RoundUp(streamed * sizeof(typename Op::Factors), 16);
  const int64_t sums_at = rescaled_at + (Op::kHasOutliers ? streamed * sizeof(RescaledVector) : 0);
  Workspace<Op> workspace{};
  if (const int64_t bytes = sums_at + sum_rows * channels * sizeof(F); bytes > 0) {
    char* const memory = static_cast<char*>(device.allocate(bytes));
    if (memory == nullptr) return kOutOfMemory;
    workspace = {reinterpret_cast<F*>(memory),
                 streamed ? reinterpret_cast<typename Op::Factors*>(memory + factors_at) : nullptr,
                 streamed ? reinterpret_cast<RescaledVector*>(memory + rescaled_at) : nullptr,
                 reinterpret_cast<F*>(memory + sums_at)};
  }

  if (plan.packing == Packing::kChannels) {
    LaunchPacked<Op, Packing::kChannels>(queue, op, plan, workspace);
  } else if (plan.packing == Packing::kNone) {
    LaunchPacked<Op, Packing::kNone>(queue, op, plan, workspace);
  } else if constexpr (Op::kStrided) {
    LaunchPacked<Op, Packing::kColumns>(queue, op, plan, workspace);
  }

  if constexpr (Op::kSumsChannels) {
    if (op.shared_operand) {
      F* const channel_totals = workspace.group_sums + plan.groups * channels;
      SumColumns(queue, workspace.group_sums, plan.groups, channels, channel_totals);
      SumColumns(queue, channel_totals, channels, 1, op.operand_gradient);
    } else {
      SumColumns(queue, workspace.group_sums, plan.groups, channels, op.operand_gradient);
    }
  }
  return queue.error();
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_TILES_CUH_
