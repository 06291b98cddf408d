// The traversal through shared memory, for small slabs whose vectors do not divide into packs.
//
// A run of whole slabs is contiguous, so it moves in 16-byte packs whatever its shape. Threads
// pick their vectors apart in shared memory, and put the outputs where the inputs were.
#ifndef NORMOPS_CUDA_VECTORS_STAGES_CUH_
#define NORMOPS_CUDA_VECTORS_STAGES_CUH_

#include "cc/cuda/base/pack.cuh"
#include "cc/cuda/vectors/op.cuh"
#include "cc/cuda/vectors/outliers.cuh"

namespace normops::cuda {

inline constexpr int kShortRow = 4;
inline constexpr int kStageBlocksPerProcessor = 8;

// A run of elements in shared memory, which lies within its packs as it does in the tensors.
template <class Op>
class Stage {
  using T = typename Op::T;
  static constexpr int kWidth = 16 / sizeof(T), kPacks = StagePacks(kShapeOf<Op>);
  static constexpr int kItems = kPacks / kStageThreads;
  using Packed = Pack<T, kWidth>;
  static_assert(kItems * kWidth <= 32, "Outliers has a bit for each round");

 public:
  using Memory = Packed[Op::kInputs][kPacks];

  __device__ __forceinline__ Stage(Memory& memory, int64_t first, int count)
      : memory_(memory),
        begin_(first & (kWidth - 1)),
        end_(begin_ + count),
        origin_(first - begin_) {}

  __device__ __forceinline__ T& At(int tensor, int element) const {
    return reinterpret_cast<T*>(memory_[tensor])[begin_ + element];
  }

  __device__ __forceinline__ void Load(const Op& op) const {
    Packed packs[Op::kInputs][kItems] = {};
    T edges[Op::kInputs] = {};
    const int edge = Edge();
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      if (op.inputs[i] == nullptr) continue;
      const T* const source = op.inputs[i] + origin_;
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (IsWhole(item)) packs[i][item] = reinterpret_cast<const Packed*>(source)[Index(item)];
      }
      if (edge >= 0) edges[i] = source[edge];
    }
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (IsWhole(item)) memory_[i][Index(item)] = packs[i][item];
      }
      if (edge >= 0) At(i, edge - begin_) = edges[i];
    }
  }

  __device__ __forceinline__ void Store(const Op& op) const {
    const int edge = Edge();
#pragma unroll
    for (int o = 0; o < Op::kOutputs; ++o) {
      if (op.outputs[o] == nullptr) continue;
      T* const target = op.outputs[o] + origin_;
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (IsWhole(item)) reinterpret_cast<Packed*>(target)[Index(item)] = memory_[o][Index(item)];
      }
      if (edge >= 0) target[edge] = At(o, edge - begin_);
    }
  }

 private:
  __device__ __forceinline__ static int Index(int item) {
    return item * kStageThreads + threadIdx.x;
  }
  __device__ __forceinline__ bool IsWhole(int item) const {
    return Index(item) * kWidth >= begin_ && (Index(item) + 1) * kWidth <= end_;
  }

  // The element before the first whole pack or after the last that this thread moves, or -1.
  __device__ __forceinline__ int Edge() const {
    const int thread = threadIdx.x, head_end = begin_ > 0 ? kWidth : 0;
    if (thread < head_end) return thread >= begin_ && thread < end_ ? thread : -1;
    const int element = (end_ & -kWidth) + thread - head_end;
    return element >= head_end && element < end_ ? element : -1;
  }

  Memory& memory_;
  const int begin_, end_;  // from the start of the first pack
  const int64_t origin_;
};

// One thread's share of a staged vector, which may be anything from one element to all of it.
template <class Op>
struct AnyVector {
  using F = typename Op::F;

  __device__ __forceinline__ AnyVector(const Op& op, const StagePlan& plan)
      : op(op), lanes(plan.lanes), common_operand(op.CommonOperand()) {}

  // Calls visit(element, operand).
  template <class Visitor>
  __device__ __forceinline__ void ForEach(unsigned vector, Visitor visit) const {
    const int axis = op.extents.axis, inner = Op::kStrided ? op.extents.inner : 1;
    const int start = inner == 1 ? vector * axis : vector / inner * inner * axis + vector % inner;
    const auto walk = [&](auto operand_at) {
#pragma unroll 2
      for (int c = Rank(lanes); c < axis; c += lanes.size) visit(start + c * inner, operand_at(c));
    };
    if (op.operand_varies()) {
      walk([&](int c) { return F(op.operand[c]); });
    } else {
      walk([&](int) { return common_operand; });
    }
  }

  const Op& op;
  const Team lanes;
  const F common_operand;
};

// The same for a row of at most kShortRow elements, where the loops would be most of the work.
template <class Op>
struct ShortRow {
  __device__ __forceinline__ ShortRow(const Op& op, const StagePlan&) : axis(op.extents.axis) {
#pragma unroll
    for (int c = 0; c < kShortRow; ++c) operand[c] = c < axis ? op.OperandAt(c) : 0;
  }

  template <class Visitor>
  __device__ __forceinline__ void ForEach(int vector, Visitor visit) const {
#pragma unroll
    for (int c = 0; c < kShortRow; ++c) {
      if (c == 0 || c < axis) visit(vector * axis + c, operand[c]);
    }
  }

  const Team lanes = Team::Adjacent(1);
  const int axis;
  Values<typename Op::F, kShortRow> operand;
};

template <class Op, class Vector>
__global__ void __launch_bounds__(kStageThreads, kStageBlocksPerProcessor)
    StageKernel(Tasks tasks, const __grid_constant__ Op op, const StagePlan plan) {
  using F = typename Op::F;
  const int axis = op.extents.axis, inner = op.extents.inner;
  const int64_t first_slab = tasks.own() * plan.slabs, slabs_left = op.extents.outer - first_slab;
  const int vectors = (slabs_left < plan.slabs ? slabs_left : plan.slabs) * inner;
  const int64_t first_vector = first_slab * inner;
  __shared__ typename Stage<Op>::Memory memory;
  const Stage<Op> stage(memory, first_vector * axis, vectors * axis);
  stage.Load(op);
  const Vector own(op, plan);
  __syncthreads();

  const auto inputs_at = [&](int element) {
    Values<F, Op::kInputs> inputs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) inputs[i] = F(stage.At(i, element));
    return inputs;
  };
  Outliers outliers{0, plan.rounds, plan.slots.size};
  int vector = Rank(plan.slots);
#pragma unroll 1
  for (int round = 0; round < plan.rounds; ++round, vector += plan.slots.size) {
    Values<F, Op::kSums> sums{};
    if constexpr (Op::kSums > 0) {
      if (vector < vectors) {
        own.ForEach(vector, [&](int element, F operand) {
          op.Accumulate(inputs_at(element), operand, sums.at);
        });
      }
      Combine<kStageThreads>(sums, own.lanes);
    }
    if (vector >= vectors) continue;
    const auto factors = op.Prepare(first_vector + vector, sums.at, Rank(own.lanes) == 0);
    if constexpr (Op::kHasOutliers) outliers.mask |= uint32_t{IsOutlier(factors.inverse)} << round;
    if (!op.writes()) continue;
    own.ForEach(vector, [&](int element, F operand) {
      Values<F, Op::kOutputs> outputs;
      op.Evaluate(inputs_at(element), operand, factors, outputs);
#pragma unroll
      for (int o = 0; o < Op::kOutputs; ++o) stage.At(o, element) = typename Op::T(outputs[o]);
    });
  }
  if (!op.writes()) return;

  const bool has_outliers = __syncthreads_or(outliers.mask);
  stage.Store(op);
  if constexpr (Op::kHasOutliers) {
    if (!has_outliers) return;
    __syncthreads();
    const Share share{first_vector + Rank(plan.slots), Rank(plan.lanes), axis, 1, plan.lanes.size};
    WriteOutliers(op, outliers, share, plan.lanes, nullptr, nullptr);
  }
}

template <class Op>
Error TraverseStages(const Op& op, const StagePlan& plan, Queue& queue) {
  const bool is_short = op.extents.inner == 1 && op.extents.axis <= kShortRow;
  queue.Launch(is_short ? StageKernel<Op, ShortRow<Op>> : StageKernel<Op, AnyVector<Op>>,
               plan.stages, kStageThreads, op, plan);
  return queue.error();
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_STAGES_CUH_
