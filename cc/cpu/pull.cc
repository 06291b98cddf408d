// out[i] = the sum over j of weights[i][j] * (x[i] - y[j]): the gradient of every pairwise metric.
// The differences are taken first, since the two halves of the sum would cancel.
#include <algorithm>
#include <memory>

#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/pull.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = 3;  // of x and of sums, two SIMD vectors each: 12 registers
constexpr int64_t kTaskRows = 48, kTaskColumns = 128;
constexpr int64_t kRun = 64;  // rows of y summed in F at a time

// Up to kTaskRows x kTaskColumns of the output, from copies of x and y padded to whole tiles.
template <class F>
class PullTask {
  static constexpr int64_t L = kLanes<F>;

 public:
  void Run(const PullArgs& args, int64_t batch, int64_t row, int64_t column) {
    const int64_t rows = std::min(kTaskRows, args.x_rows - row), first = batch * args.x_rows + row;
    const int64_t columns = std::min(kTaskColumns, args.length - column);
    const auto copy = [&](const void* points, int64_t from, int64_t count, auto& to) {
      for (int64_t i = 0; i < count; ++i) {
        std::copy_n(static_cast<const F*>(points) + (from + i) * args.length + column, columns,
                    to[i]);
      }
    };
    copy(args.x, first, rows, x_);
    for (auto& row_totals : totals_) {
      for (WideSum<F>& total : row_totals) total.Clear();
    }
    for (int64_t key = 0; key < args.y_rows; key += kRun) {
      const int64_t keys = std::min(kRun, args.y_rows - key);
      copy(args.y, batch * args.y_rows + key, keys, y_);
      for (int64_t r = 0; r < rows; r += kTileRows) {
        const F* weights[kTileRows];
        for (int i = 0; i < kTileRows; ++i) {
          weights[i] = static_cast<const F*>(args.weights) +
                       (first + std::min(r + i, rows - 1)) * args.y_rows + key;
        }
        for (int64_t c = 0; c < columns; c += 2 * L) AddTile(weights, keys, r, c);
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      ForEachVec<F>((first + r) * args.length + column, columns, [&](auto at, int64_t c) HWY_ATTR {
        at.Store(totals_[r][c / L].Lanes(), static_cast<F*>(args.out));
      });
    }
  }

 private:
  HWY_INLINE void AddTile(const F* const* weights, int64_t keys, int64_t row, int64_t column) {
    auto sums = Vecs<F, 2 * kTileRows>::Zero(), x = sums;
    HWY_UNROLL(6)
    for (int i = 0; i < 2 * kTileRows; ++i) x[i] = Load(&x_[row + i / 2][column + i % 2 * L]);
    for (int64_t key = 0; key < keys; ++key) {
      HWY_UNROLL(6)
      for (int i = 0; i < 2 * kTileRows; ++i) {
        const Vec<F> difference = hn::Sub(x[i], Load(&y_[key][column + i % 2 * L]));
        sums[i] = hn::MulAdd(hn::Set(Tag<F>(), weights[i / 2][key]), difference, sums[i]);
      }
    }
    HWY_UNROLL(6)
    for (int i = 0; i < 2 * kTileRows; ++i) totals_[row + i / 2][column / L + i % 2].Add(sums[i]);
  }

  HWY_ALIGN F x_[kTaskRows][kTaskColumns] = {};
  HWY_ALIGN F y_[kRun][kTaskColumns] = {};
  WideSum<F> totals_[kTaskRows][kTaskColumns / L];
};

template <class F>
void PullIn(const PullArgs& args, const ThreadPool& pool) {
  const int64_t down = CeilDiv(args.x_rows, kTaskRows), across = CeilDiv(args.length, kTaskColumns);
  RunWorkers(pool, pool.threads, args.batch * down * across, [&](TaskQueue& queue) HWY_ATTR {
    const std::unique_ptr<PullTask<F>> task(new PullTask<F>);
    for (; !queue.empty(); queue.pop()) {
      const int64_t block = queue.front() / across;
      task->Run(args, block / down, block % down * kTaskRows,
                queue.front() % across * kTaskColumns);
    }
  });
}

void Pull(const PullArgs& args, const ThreadPool& pool) {
  args.dtype == DType::kFloat64 ? PullIn<double>(args, pool) : PullIn<float>(args, pool);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {
HWY_EXPORT(Pull);
void Run(const PullArgs& args, const ThreadPool& pool) {
  if (args.has_x_elements()) HWY_DYNAMIC_DISPATCH(Pull)(args, pool);
}
}  // namespace normops::cpu
#endif
