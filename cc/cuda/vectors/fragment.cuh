// A thread's share of a tile: where it lies, and the registers that hold one chunk of it.
#ifndef NORMOPS_CUDA_VECTORS_FRAGMENT_CUH_
#define NORMOPS_CUDA_VECTORS_FRAGMENT_CUH_

#include "cc/cuda/base/pack.cuh"
#include "cc/cuda/vectors/op.cuh"

namespace normops::cuda {

template <class Op, Packing kPacking>
class Fragment {
  using T = typename Op::T;
  using F = Compute<T>;
  static constexpr PackShape kShape = ShapeOf(kPacking, kShapeOf<Op>);

 public:
  static constexpr int kChannels = kShape.channels, kColumns = kShape.columns;
  static constexpr int kItems = kShape.items, kWidth = kChannels * kColumns;
  static constexpr int kResidentThreads = kShape.resident_threads;
  using Sums = Values<F, kColumns * Op::kSums>;  // [column][sum]
  using Factors = Values<typename Op::Factors, kColumns>;
  using ChannelSums = Values<F, kItems * kChannels>;

  // The bundle that a thread works on. An idle thread still takes part in every reduction.
  struct Bundle {
    __device__ __forceinline__ Bundle(const Plan& plan, int64_t tile) {
      const int slot = Rank(plan.slots);
      const int64_t bundle = tile * plan.tile_bundles + slot;
      active = slot < plan.tile_bundles && bundle < plan.bundles;
      leads = active && Rank(plan.lanes) == 0;
      first_vector = bundle * kColumns;
      // A 64-bit division is dear, and rows need none.
      offset = Stride(plan) == 1 ? first_vector * plan.extents.axis
                                 : plan.extents.VectorOffset(first_vector);
    }

    bool active, leads;
    int64_t first_vector, offset;
  };

  // The first channel of a thread's item. Neighbouring lanes take neighbouring packs.
  __device__ __forceinline__ static int64_t Channel(const Plan& plan, int64_t chunk, int item) {
    return chunk * plan.chunk_channels + (item * plan.lanes.size + Rank(plan.lanes)) * kChannels;
  }

  // Issues every load before anything waits for one.
  __device__ __forceinline__ Fragment(const Op& op, const Plan& plan, const Bundle& bundle,
                                      int64_t chunk)
      : op_(op),
        channel_(Channel(plan, chunk, 0)),
        channel_step_(plan.lanes.size * kChannels),
        stride_(Stride(plan)),
        first_pack_(uint64_t(bundle.offset + channel_ * stride_) / kWidth) {
    const int64_t left = bundle.active ? plan.extents.axis - channel_ : 0;
    channels_left_ = left < plan.chunk_channels ? left : plan.chunk_channels;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      const int readable = op.inputs[i] != nullptr ? channels_left_ : 0;
      const Packed* source = reinterpret_cast<const Packed*>(op.inputs[i]) + first_pack_;
#pragma unroll
      for (int item = 0; item < kItems; ++item, source += PackStep()) {
        packs_[i][item] = {};
        if (item * channel_step_ < readable) packs_[i][item] = *source;
      }
    }
    common_operand_ = op.CommonOperand();
  }

  // Items that are not there add zeros. Terms go in short runs, to keep rounding errors small.
  __device__ __forceinline__ Sums Reduce() const {
    constexpr int kChainItems = kColumns > 1 ? kItems : 8 / kChannels;
    Sums sums{}, run{};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const auto operand = Operand(item);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        op_.Accumulate(Inputs(item, e), operand[e % kChannels], &run[e % kColumns * Op::kSums]);
      }
      if ((item + 1) % kChainItems == 0 || item + 1 == kItems) {
        sums = item < kChainItems ? run : sums + run;
        run = {};
      }
    }
    return sums;
  }

  __device__ __forceinline__ void Write(const Factors& factors, ChannelSums& channel_sums) {
    // Unpacked elements and the addresses of all items would take more registers than the packs.
    Forget(channel_step_);
    int64_t index = first_pack_;
#pragma unroll
    for (int item = 0; item < kItems; ++item, index += PackStep()) {
      if (!Has(item)) break;
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) packs_[i][item].ForgetUnpacked();
      const auto operand = Operand(item);
      Values<F, kWidth> results[Op::kOutputs];
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        Values<F, Op::kOutputs> outputs;
        const F term =
            op_.Evaluate(Inputs(item, e), operand[e % kChannels], factors[e % kColumns], outputs);
        if constexpr (Op::kSumsChannels) channel_sums[item * kChannels + e % kChannels] += term;
#pragma unroll
        for (int o = 0; o < Op::kOutputs; ++o) results[o][e] = outputs[o];
      }
#pragma unroll
      for (int o = 0; o < Op::kOutputs; ++o) {
        // Indexed in packs: from an offset in elements, nvcc makes a store of each word.
        T* const output = op_.outputs[o];
        if (output) reinterpret_cast<Packed*>(output)[index] = Packed::Rounded(results[o]);
      }
    }
  }

 private:
  using Packed = Pack<T, kWidth>;

  // From one channel to the next.
  __device__ __forceinline__ static int64_t Stride(const Plan& plan) {
    return kPacking == Packing::kChannels || !Op::kStrided ? 1 : plan.extents.inner;
  }

  __device__ __forceinline__ int64_t PackStep() const {
    return uint64_t(channel_step_ * stride_) / kWidth;
  }
  __device__ __forceinline__ bool Has(int item) const {
    return item * channel_step_ < channels_left_;
  }

  __device__ __forceinline__ Values<F, Op::kInputs> Inputs(int item, int element) const {
    Values<F, Op::kInputs> inputs;
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) inputs[i] = packs_[i][item][element];
    return inputs;
  }

  // Read anew at each use: it stays in the first-level cache, and registers are scarcer.
  __device__ __forceinline__ Values<F, kChannels> Operand(int item) const {
    Values<F, kChannels> values;
#pragma unroll
    for (F& value : values.at) value = common_operand_;
    if (op_.operand_varies() && Has(item)) {
      using Source = Pack<typename Op::Operand, kChannels>;
      const Source pack =
          *reinterpret_cast<const Source*>(op_.operand + channel_ + item * channel_step_);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[c] = pack[c];
    }
    return values;
  }

  const Op& op_;
  const int64_t channel_;
  int channel_step_;
  const int64_t stride_, first_pack_;
  int channels_left_;
  F common_operand_;
  Packed packs_[Op::kInputs][kItems];
};

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_VECTORS_FRAGMENT_CUH_
