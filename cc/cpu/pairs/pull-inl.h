// The *pull* on x[i] is the sum over j of weights[i][j] * (x[i] - y[j]). With the right weights it
// is the gradient of every distance. The differences are taken first, since the two halves of the
// sum would cancel.
#if defined(NORMOPS_CPU_PAIRS_PULL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_PULL_INL_H_
#undef NORMOPS_CPU_PAIRS_PULL_INL_H_
#else
#define NORMOPS_CPU_PAIRS_PULL_INL_H_
#endif

#include <algorithm>
#include <cassert>

#include "cc/cpu/base/simd-inl.h"
#include "cc/cpu/base/strided_matrix.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPullRows = 48, kPullColumns = 128;

// Up to kPullRows points x, and all points y. Points are `length` apart.
template <class F>
struct PullBlock {
  const F *x, *y;
  StridedMatrix<F> weights;
  int64_t x_rows, y_rows, length;
  F* out;  // like x
};

// Holds copies of x and y that are padded to whole tiles. It is too large for the stack.
template <class F>
class Puller {
  static constexpr int64_t L = kLanes<F>;
  // A row takes two SIMD vectors of x and two of sums.
  static constexpr int kRows = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 6 : 3;
  static constexpr int64_t kChainLength = 64;  // rows of y that are summed in F

 public:
  // Writes up to kPullColumns coordinates, from `column` on.
  HWY_NOINLINE void Run(const PullBlock<F>& block, int64_t column) {
    assert(block.x_rows <= kPullRows && column < block.length);
    const int64_t rows = block.x_rows, columns = std::min(kPullColumns, block.length - column);
    const auto copy = [&](const F* points, int64_t count, auto& to) HWY_ATTR {
      for (int64_t i = 0; i < count; ++i) {
        const F* const from = points + i * block.length + column;
        ForEachVec<F>(0, columns,
                      [&](auto at, int64_t c) HWY_ATTR { Store(at.Load(from), to[i] + c); });
      }
    };
    const int64_t step = block.weights.column_step;
    copy(block.x, rows, x_);
    for (auto& row_totals : totals_) {
      for (DoubleSum<F>& total : row_totals) total.Clear();
    }
    for (int64_t key = 0; key < block.y_rows; key += kChainLength) {
      const int64_t keys = std::min(kChainLength, block.y_rows - key);
      copy(block.y + key * block.length, keys, y_);
      for (int64_t r = 0; r < rows; r += kRows) {
        const F* weights[kRows];
        for (int i = 0; i < kRows; ++i) {
          weights[i] =
              block.weights.data + std::min(r + i, rows - 1) * block.weights.row_step + key * step;
        }
        for (int64_t c = 0; c < columns; c += 2 * L) AddTile(weights, step, keys, r, c);
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      ForEachVec<F>(r * block.length + column, columns, [&](auto at, int64_t c) HWY_ATTR {
        at.Store(totals_[r][c / L].Lanes(), block.out);
      });
    }
  }

 private:
  HWY_INLINE void AddTile(const F* const* weights, int64_t step, int64_t keys, int64_t row,
                          int64_t column) {
    auto sums = Vecs<F, 2 * kRows>::Zero(), x = sums;
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kRows; ++i) {
      x[i] = Load(&x_[row + i / 2][column + i % 2 * L]);
      // The next chain's weights: there are too many rows of them for the hardware to follow.
      Prefetch(weights[i / 2],
               (kChainLength + (column + i % 2 * L) * kChainLength / kPullColumns) * step);
    }
    for (int64_t key = 0; key < keys; ++key) {
      HWY_UNROLL(12)
      for (int i = 0; i < 2 * kRows; ++i) {
        const Vec<F> difference = hn::Sub(x[i], Load(&y_[key][column + i % 2 * L]));
        sums[i] = hn::MulAdd(hn::Set(Tag<F>(), weights[i / 2][key * step]), difference, sums[i]);
      }
    }
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kRows; ++i) totals_[row + i / 2][column / L + i % 2].Add(sums[i]);
  }

  HWY_ALIGN F x_[kPullRows][kPullColumns] = {};
  HWY_ALIGN F y_[kChainLength][kPullColumns + kMaxLanes] = {};  // padded to spread over the cache
  DoubleSum<F> totals_[kPullRows][kPullColumns / L];
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_PULL_INL_H_
