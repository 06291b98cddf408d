// The schedule of every "reduce a few sums along an axis, then write" op. It holds no SIMD code, so
// it is compiled once and not for each op, storage type and target.
#ifndef NORMOPS_CPU_VECTORS_DRIVER_DRIVER_H_
#define NORMOPS_CPU_VECTORS_DRIVER_DRIVER_H_

#include <array>
#include <functional>
#include <memory>

#include "cc/cpu/base/thread_pool.h"
#include "cc/cpu/vectors/driver/plan.h"
#include "cc/cpu/vectors/driver/planes.h"

namespace normops::cpu {

// For the vectors of a tile that the SIMD loop cannot write; empty for nearly every tile. Given a
// segment, it adds to its channel sums unless those are null, and returns a function that stores
// the results. The SIMD loop runs in between, and may overwrite the input.
using OutlierWriter = std::function<std::function<void()>(const Tile&, double* channel_sums)>;

// One thread's instance of an op, with its scratch memory.
template <class F>
class TileWorker {
 public:
  virtual ~TileWorker() = default;

  virtual void ChoosePivots(const Tile& tile, F* pivots) = 0;
  virtual void Reduce(const Tile& segment, const F* pivots, Planes<F> sums) = 0;
  virtual OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F> factors) = 0;
  // Returns how many times it added to each of `channel_sums`, whose data may be null.
  virtual int64_t Write(const Tile& segment, Planes<F> factors, Planes<F> channel_sums) = 0;
};

// Where the sums over vectors go.
struct ChannelOutput {
  bool wanted() const { return data[0] != nullptr || data[1] != nullptr; }

  std::array<void*, 2> data = {};  // for each of an op's channel terms; null if nobody asked for it
  DType dtype = DType::kFloat32;
  bool pooled = false;  // one sum in all, in place of one a channel
};

template <class F>
struct Job {
  int sums, factors, channel_terms;  // planes of each
  bool has_pivots;                   // which are the first plane of factors
  bool writes;
  ChannelOutput channel_output;
  std::function<std::unique_ptr<TileWorker<F>>()> make_worker;
};

template <class F>
void Drive(const Job<F>& job, const Plan& plan, const ThreadPool& pool);

// The whole of an op whose input is empty.
void Run(const Fill& fill);

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_DRIVER_DRIVER_H_
