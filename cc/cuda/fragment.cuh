// A thread's share of a tile: where it lies, and the registers that hold one chunk of it.
#ifndef NORMOPS_CUDA_FRAGMENT_CUH_
#define NORMOPS_CUDA_FRAGMENT_CUH_

#include "cc/cuda/team.cuh"

namespace normops::cuda {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// The bundle that a thread works on. An idle thread still takes part in every reduction.
struct Bundle {
  __device__ __forceinline__ Bundle(const Plan& plan, int64_t tile, int columns) {
    const int slot = Rank(plan.slots);
    const int64_t bundle = tile * plan.tile_bundles + slot;
    active = slot < plan.tile_bundles && bundle < plan.bundles;
    lane = Rank(plan.lanes);
    first_vector = bundle * columns;
    // A 64-bit division is dear, and rows need none.
    offset = plan.extents.inner == 1 ? first_vector * plan.extents.axis
                                     : plan.extents.VectorOffset(first_vector);
  }

  NORMOPS_SHARED bool leads() const { return active && lane == 0; }

  bool active;
  int lane;
  int64_t first_vector, offset;
};

template <class Op, Packing kPacking>
class Fragment {
  using T = typename Op::T;
  using F = Compute<T>;
  static constexpr PackShape kShape = ShapeOf(kPacking, sizeof(T));

 public:
  static constexpr int kChannels = kShape.channels, kColumns = kShape.columns;
  static constexpr int kItems = kShape.items, kWidth = kChannels * kColumns;
  using Sums = Values<F, kColumns * Op::kSums>;  // [column][sum]
  using Factors = Values<typename Op::Factors, kColumns>;
  using ChannelSums = Values<F, kItems * kChannels>;

  // The first channel of a thread's item. Neighbouring lanes take neighbouring packs.
  __device__ __forceinline__ static int64_t Channel(const Plan& plan, int lane, int64_t chunk,
                                                    int item) {
    return chunk * plan.chunk_channels + (item * plan.lanes.size() + lane) * kChannels;
  }

  // Issues every load before anything waits for one.
  __device__ __forceinline__ Fragment(const Op& op, const Plan& plan, const Bundle& bundle,
                                      int64_t chunk)
      : op_(op),
        channel_(Channel(plan, bundle.lane, chunk, 0)),
        channel_step_(plan.lanes.size() * kChannels),
        offset_(bundle.offset + channel_ * plan.extents.inner),
        offset_step_(channel_step_ * plan.extents.inner) {
    const int64_t left = bundle.active ? plan.extents.axis - channel_ : 0;
    channels_left_ = left < plan.chunk_channels ? left : plan.chunk_channels;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) {
        packs_[i][item] = Has(item) && op.inputs[i] != nullptr
                              ? *reinterpret_cast<const Packed*>(op.inputs[i] + Offset(item))
                              : Packed{};
      }
    }
  }

  // Adds the items pairwise.
  template <int kFirst = 0, int kCount = kItems>
  __device__ __forceinline__ Sums Reduce() const {
    if constexpr (kCount > 1) {
      return Reduce<kFirst, kCount / 2>() + Reduce<kFirst + kCount / 2, kCount / 2>();
    } else {
      Sums sums{};
      if (!Has(kFirst)) return sums;
      const auto operand = Operand(kFirst);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        op_.Accumulate(Inputs(kFirst, e), operand[e % kChannels], &sums[e % kColumns * Op::kSums]);
      }
      return sums;
    }
  }

  __device__ __forceinline__ void Write(const Factors& factors, ChannelSums& channel_sums) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (!Has(item)) break;
      const auto operand = Operand(item);
      Packed packs[Op::kOutputs];
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        Values<F, Op::kOutputs> outputs;
        const F term =
            op_.Evaluate(Inputs(item, e), operand[e % kChannels], factors[e % kColumns], outputs);
        if constexpr (Op::kSumsChannels) channel_sums[item * kChannels + e % kChannels] += term;
#pragma unroll
        for (int o = 0; o < Op::kOutputs; ++o) packs[o].at[e] = T(outputs[o]);
      }
#pragma unroll
      for (int o = 0; o < Op::kOutputs; ++o) {
        if (op_.outputs[o]) *reinterpret_cast<Packed*>(op_.outputs[o] + Offset(item)) = packs[o];
      }
    }
  }

 private:
  using Packed = Pack<T, kWidth>;

  __device__ __forceinline__ bool Has(int item) const {
    return item * channel_step_ < channels_left_;
  }
  __device__ __forceinline__ int64_t Offset(int item) const {
    return offset_ + item * offset_step_;
  }

  __device__ __forceinline__ Values<F, Op::kInputs> Inputs(int item, int element) const {
    Values<F, Op::kInputs> inputs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) inputs[i] = F(packs_[i][item].at[element]);
    return inputs;
  }

  // Read anew at each use: it stays in the first-level cache, and registers are scarcer.
  __device__ __forceinline__ Values<F, kChannels> Operand(int item) const {
    Values<F, kChannels> values;
    if (op_.operand == nullptr || op_.shared_operand) {
#pragma unroll
      for (F& value : values.at) value = op_.OperandAt(0);
    } else {
      using Source = Pack<typename Op::Operand, kChannels>;
      const Source pack =
          *reinterpret_cast<const Source*>(op_.operand + channel_ + item * channel_step_);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[c] = F(pack.at[c]);
    }
    return values;
  }

  const Op& op_;
  const int64_t channel_;
  const int channel_step_;
  const int64_t offset_, offset_step_;
  int channels_left_;
  Packed packs_[Op::kInputs][kItems];
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_FRAGMENT_CUH_
