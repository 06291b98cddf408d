// Runs a "reduce a few sums along an axis, then write" op, by the traversal that suits its shape.
#ifndef NORMOPS_CUDA_VECTORS_TRAVERSE_CUH_
#define NORMOPS_CUDA_VECTORS_TRAVERSE_CUH_

#include "cc/cuda/vectors/stages.cuh"
#include "cc/cuda/vectors/tiles.cuh"

namespace normops::cuda {

template <class Op>
Error Traverse(const Op& op, const Device& device) {
  assert(op.extents.size() > 0);
  Addresses addresses{0, op.operand_varies() ? reinterpret_cast<uintptr_t>(op.operand) : 0};
  for (const auto* input : op.inputs) addresses.tensors |= reinterpret_cast<uintptr_t>(input);
  for (const auto* output : op.outputs) addresses.tensors |= reinterpret_cast<uintptr_t>(output);
  Queue queue(device);
  if constexpr (!Op::kSumsChannels) {
    if (const auto plan = MakeStagePlan(op.extents, kShapeOf<Op>, addresses, queue.processors())) {
      return TraverseStages(op, *plan, queue);
    }
  }
  const Plan plan = MakePlan(op.extents, kShapeOf<Op>, addresses, queue.processors());
  return TraverseTiles(op, plan, queue, device);
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_TRAVERSE_CUH_
