// Runs a SIMD loop over the blocks of a strip.
#ifndef NORMOPS_CPU_VECTORS_MOMENTS_STRIP_RUNNER_H_
#define NORMOPS_CPU_VECTORS_MOMENTS_STRIP_RUNNER_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/base/scratch.h"
#include "cc/cpu/vectors/moments/channel_loops.h"
#include "cc/cpu/vectors/moments/channel_plan.h"

namespace normops::cpu {

// Its user sets the factors of a strip's channels, and then runs a loop that reads so many of them.
template <class F>
class StripRunner {
 public:
  struct Pointers {
    const void *x, *dy = nullptr;
    void* output = nullptr;
  };

  StripRunner(const ChannelPlan& plan, int64_t tensor_size, const ThreadPool& pool)
      : plan_(plan),
        pool_(pool),
        threads_(plan.ThreadsForStrip(pool)),
        tensor_size_(tensor_size),
        factor_stride_(Planes<F>::StrideFor(plan.max_strip_channels * plan.rows_abreast)),
        factors_(kFactorCount * factor_stride_) {}

  Planes<F> factors() { return {factors_.data(), factor_stride_}; }

  // The loop's two sums for each channel. They last until the next call.
  Planes<double> Sum(typename ChannelLoops<F>::Sum loop, Factor last_factor, const Strip& strip,
                     Pointers pointers) {
    const int64_t stride = RoundUp(plan_.max_strip_channels, kMaxLanes);
    sums_.resize(2 * plan_.blocks() * stride);
    const auto sums_of = [&](int64_t block) {
      return Planes<double>{&sums_[2 * block * stride], stride};
    };
    const LoopOperands<F> operands = Operands(last_factor, strip, pointers);
    const auto sum = [&](int64_t block) {
      loop(operands, plan_.BlockOf(strip, block), sums_of(block));
    };
    if (threads_ > 1) {
      ParallelFor(pool_, threads_, plan_.blocks(), sum);
    } else {
      for (int64_t block = 0; block < plan_.blocks(); ++block) sum(block);
    }
    // In the blocks' order, so that it does not matter which thread took which.
    for (int64_t block = 1; block < plan_.blocks(); ++block) {
      for (int k = 0; k < 2; ++k) {
        double *const totals = sums_of(0)[k], *const terms = sums_of(block)[k];
#pragma omp simd
        for (int64_t c = 0; c < strip.channels.size(); ++c) totals[c] += terms[c];
      }
    }
    return sums_of(0);
  }

  void Write(typename ChannelLoops<F>::Write loop, Factor last_factor, const Strip& strip,
             Pointers pointers) {
    const LoopOperands<F> operands = Operands(last_factor, strip, pointers);
    const auto write = [&](int64_t block) { loop(operands, plan_.BlockOf(strip, block)); };
    // Backwards: if not all that the sums have read is still in cache, its end is.
    if (threads_ > 1) return ParallelForBackwards(pool_, threads_, plan_.blocks(), write);
    for (int64_t block = plan_.blocks() - 1; block >= 0; --block) write(block);
  }

 private:
  // Repeats the factors for the rows that are abreast.
  LoopOperands<F> Operands(Factor last_factor, const Strip& strip, Pointers pointers) {
    const int64_t columns = strip.channels.size() * plan_.rows_abreast;
    for (int k = 0; k <= last_factor; ++k) {
      F* const plane = factors()[k];
      for (int64_t done = strip.channels.size(); done < columns; done *= 2) {
        std::copy_n(plane, std::min(done, columns - done), plane + done);
      }
    }
    return {pointers.x, pointers.dy, pointers.output, tensor_size_, factors()};
  }

  const ChannelPlan& plan_;
  const ThreadPool& pool_;
  const int threads_;
  const int64_t tensor_size_, factor_stride_;
  Scratch<F> factors_;
  Scratch<double> sums_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_STRIP_RUNNER_H_
