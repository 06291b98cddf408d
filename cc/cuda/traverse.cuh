// The kernels of every "reduce a few sums along an axis, then write" op.
//
// Vectors that fit in a block's registers are read once, by TileKernel alone. Longer ones stream
// through SegmentKernel, on as many blocks as fill the device, then FinishKernel, then TileKernel.
#ifndef NORMOPS_CUDA_TRAVERSE_CUH_
#define NORMOPS_CUDA_TRAVERSE_CUH_

#include "cc/cuda/column_sums.cuh"
#include "cc/cuda/fragment.cuh"
#include "cc/cuda/outliers.cuh"

namespace normops::cuda {

// An op is a small policy on single elements. It derives from this, and adds
//
//   Accumulate(inputs, operand, sums)              adds an element to its vector's kSums sums;
//   Prepare(vector, sums, leads) -> Factors        in each lane, of which one `leads`;
//   Evaluate(inputs, operand, factors, outputs)    returns the term to sum over vectors.
//
// Full-size inputs and outputs may be null: those read as zero, and are not written.
template <class Stored, int kInputCount, int kOutputCount, class OperandType>
struct OpBase {
  using T = Stored;
  using F = Compute<T>;
  using Operand = OperandType;
  static constexpr int kInputs = kInputCount, kOutputs = kOutputCount;
  static constexpr bool kStrided = true;  // whether `inner` can exceed 1
  static constexpr bool kSumsChannels = false, kHasOutliers = false;

  NORMOPS_SHARED F InputAt(int input, int64_t i) const {
    return input < kInputs ? F(inputs[input % kInputs][i]) : 0;
  }
  NORMOPS_SHARED F OperandAt(int64_t channel) const {
    return operand ? F(operand[shared_operand ? 0 : channel]) : absent_operand;
  }

  Extents extents;
  const T* inputs[kInputs] = {};
  T* outputs[kOutputs] = {};
  const Operand* operand = nullptr;  // a value for each channel, or one if `shared_operand`
  bool shared_operand = false;
  F absent_operand = 0;
  Operand* operand_gradient = nullptr;  // takes the sums over vectors, in the operand's shape
};

template <class Op>
struct Workspace {
  using F = typename Op::F;

  F* segment_sums;                // [vector][segment][sum]
  typename Op::Factors* factors;  // [vector]; null where TileKernel finds them itself
  RescaledVector* rescaled;       // [vector], set for outliers only
  F* group_sums;                  // [group][channel]
};

// Sends this thread's outliers, if its block has any, down the slow path.
template <class Frag, class Op>
__device__ __forceinline__ void FixOutliers(const Op& op, const Plan& plan,
                                            const Workspace<Op>& workspace, const Bundle& bundle,
                                            int64_t chunk, const typename Frag::Factors& factors,
                                            typename Frag::ChannelSums& channel_sums) {
  int outliers = 0;
#pragma unroll
  for (int column = 0; column < Frag::kColumns; ++column) {
    outliers |= (bundle.active && factors[column].inverse < 0) << column;
  }
  if (!__syncthreads_or(outliers)) return;

  typename Frag::ChannelSums terms{};
  const int64_t chunk_end = (chunk + 1) * plan.chunk_channels;
  const int64_t end = chunk_end < plan.extents.axis ? chunk_end : plan.extents.axis;
#pragma unroll 1
  for (int column = 0; column < Frag::kColumns; ++column) {
    const bool is_outlier = outliers >> column & 1;
    const Share share{bundle.first_vector + column, Frag::Channel(plan, bundle.lane, chunk, 0),
                      is_outlier ? end : 0, Frag::kChannels, plan.lanes.size() * Frag::kChannels};
    if (workspace.factors == nullptr) {
      WriteOutlier(op, share, MeasureOutlier(op, share, plan.lanes, is_outlier), terms.at);
    } else if (is_outlier) {
      WriteOutlier(op, share, workspace.rescaled[share.vector], terms.at);
    }
  }
  if constexpr (Op::kSumsChannels) channel_sums = channel_sums + terms;
}

template <class Op, Packing kPacking>
__global__ void __launch_bounds__(kMaxThreads)
    TileKernel(const Op op, const Plan plan, const Workspace<Op> workspace, bool writes) {
  using Frag = Fragment<Op, kPacking>;
  for (int64_t task = blockIdx.x; task < plan.groups * plan.chunks; task += gridDim.x) {
    const int64_t group = plan.chunks == 1 ? task : task / plan.chunks;
    const int64_t chunk = task - group * plan.chunks;
    typename Frag::ChannelSums channel_sums{};

    for (int64_t tile = group; tile < plan.tiles; tile += plan.groups) {
      const Bundle bundle(plan, tile, Frag::kColumns);
      const Frag fragment(op, plan, bundle, chunk);
      typename Frag::Sums sums{};
      if constexpr (Op::kSums > 0) {
        if (workspace.factors == nullptr) {
          sums = fragment.Reduce();
          Combine(sums, plan.lanes);
        }
      }
      typename Frag::Factors factors{};
      if (bundle.active) {
#pragma unroll
        for (int column = 0; column < Frag::kColumns; ++column) {
          const int64_t vector = bundle.first_vector + column;
          factors[column] = workspace.factors
                                ? workspace.factors[vector]
                                : op.Prepare(vector, &sums[column * Op::kSums], bundle.leads());
        }
      }
      if (writes) fragment.Write(factors, channel_sums);
      if constexpr (Op::kHasOutliers) {
        FixOutliers<Frag>(op, plan, workspace, bundle, chunk, factors, channel_sums);
      }
    }

    if constexpr (Op::kSumsChannels) {
      Combine(channel_sums, plan.slots);
#pragma unroll
      for (int i = 0; i < Frag::kItems * Frag::kChannels; ++i) {
        const int64_t channel =
            Frag::Channel(plan, Rank(plan.lanes), chunk, i / Frag::kChannels) + i % Frag::kChannels;
        if (Rank(plan.slots) == 0 && channel < plan.extents.axis) {
          workspace.group_sums[group * plan.extents.axis + channel] = channel_sums[i];
        }
      }
    }
  }
}

template <class Op, Packing kPacking>
__global__ void __launch_bounds__(kMaxThreads)
    SegmentKernel(const Op op, const Plan plan, const Workspace<Op> workspace) {
  using Frag = Fragment<Op, kPacking>;
  constexpr int kCount = Frag::kColumns * Op::kSums;
  for (int64_t task = blockIdx.x; task < plan.tiles * plan.segments; task += gridDim.x) {
    const int64_t segment = task % plan.segments, first = segment * plan.segment_chunks;
    const Bundle bundle(plan, task / plan.segments, Frag::kColumns);
    Values<double, kCount> totals{};
    for (int64_t chunk = first; chunk < first + plan.segment_chunks && chunk < plan.chunks;
         ++chunk) {
      const auto sums = Frag(op, plan, bundle, chunk).Reduce();
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
    }
    Combine(totals, plan.lanes);
    if (!bundle.leads()) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t vector = bundle.first_vector + i / Op::kSums;
      workspace.segment_sums[(vector * plan.segments + segment) * Op::kSums + i % Op::kSums] =
          totals[i];
    }
  }
}

// `lanes` threads to a vector add its segments' sums, and prepare its factors.
template <class Op>
__global__ void __launch_bounds__(kMaxThreads)
    FinishKernel(const Op op, int64_t segments, Team lanes, const Workspace<Op> workspace) {
  const Team slots{lanes.end, kMaxThreads};
  const int lane = Rank(lanes);
  for (int64_t task = blockIdx.x; task * slots.size() < op.extents.vectors(); task += gridDim.x) {
    const int64_t vector = task * slots.size() + Rank(slots);
    const bool active = vector < op.extents.vectors();
    Values<double, Op::kSums> totals{};
    for (int64_t segment = lane; active && segment < segments; segment += lanes.size()) {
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
      const bool is_outlier = active && factors.inverse < 0;
      if (!__syncthreads_or(is_outlier)) continue;
      const Share share{vector, lane, is_outlier ? op.extents.axis : 0, 1, lanes.size()};
      const RescaledVector rescaled = MeasureOutlier(op, share, lanes, is_outlier);
      if (is_outlier && lane == 0) workspace.rescaled[vector] = rescaled;
    }
  }
}

template <class Op, Packing kPacking>
void LaunchPacked(Queue& queue, const Op& op, const Plan& plan, const Workspace<Op>& workspace,
                  bool writes) {
  if constexpr (Op::kSums > 0) {
    if (workspace.factors != nullptr) {
      queue.Launch(SegmentKernel<Op, kPacking>, plan.tiles * plan.segments, plan.threads, op, plan,
                   workspace);
      const Team lanes{1, plan.segments > kWarp ? kMaxThreads : kWarp};
      queue.Launch(FinishKernel<Op>, CeilDiv(op.extents.vectors() * lanes.size(), kMaxThreads),
                   kMaxThreads, op, plan.segments, lanes, workspace);
      if (!writes) return;
    }
  }
  queue.Launch(TileKernel<Op, kPacking>, plan.groups * plan.chunks, plan.threads, op, plan,
               workspace, writes);
}

// Runs `op` over a tensor, which must not be empty.
template <class Op>
Error Traverse(const Op& op, const Device& device) {
  using F = typename Op::F;
  uintptr_t inputs = 0, outputs = 0;
  for (const auto* input : op.inputs) inputs |= reinterpret_cast<uintptr_t>(input);
  for (const auto* output : op.outputs) outputs |= reinterpret_cast<uintptr_t>(output);
  Queue queue(device);
  const Plan plan =
      MakePlan(op.extents,
               {sizeof(typename Op::T), Op::kSums > 0, Op::kSumsChannels, inputs | outputs,
                op.shared_operand ? 0 : reinterpret_cast<uintptr_t>(op.operand)},
               queue.processors());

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
                 reinterpret_cast<RescaledVector*>(memory + rescaled_at),
                 reinterpret_cast<F*>(memory + sums_at)};
  }

  const bool writes = outputs != 0 || Op::kSumsChannels;
  if (plan.packing == Packing::kChannels) {
    LaunchPacked<Op, Packing::kChannels>(queue, op, plan, workspace, writes);
  } else if (plan.packing == Packing::kNone) {
    LaunchPacked<Op, Packing::kNone>(queue, op, plan, workspace, writes);
  } else if constexpr (Op::kStrided) {
    LaunchPacked<Op, Packing::kColumns>(queue, op, plan, workspace, writes);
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

#endif  // NORMOPS_CUDA_TRAVERSE_CUH_
