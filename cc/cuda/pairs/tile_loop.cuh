// The loop that pairwise distances, their gradient and nearest neighbours share: a block sums terms
// into a square tile, of which each thread holds 4 x 4 entries.
#ifndef NORMOPS_CUDA_PAIRS_TILE_LOOP_CUH_
#define NORMOPS_CUDA_PAIRS_TILE_LOOP_CUH_

#include "cc/cuda/base/pack.cuh"

namespace normops::cuda {

inline constexpr int kSide = 16, kTileThreads = kSide * kSide;
inline constexpr int kOwn = 4, kTile = kSide * kOwn;

// As many as have room for their registers without spilling.
template <class F>
inline constexpr int kTileBlocksPerProcessor = sizeof(F) == 8 ? 1 : 2;

// A block's threads form a square.
__device__ __forceinline__ int ThreadRow() { return threadIdx.x / kSide; }
__device__ __forceinline__ int ThreadColumn() { return threadIdx.x % kSide; }
// A warp owns adjacent rows, so it can sit out a tile that has few. Its stores are runs of columns.
__device__ __forceinline__ int OwnRow(int i) { return ThreadRow() * kOwn + i; }
__device__ __forceinline__ int OwnColumn(int j) { return j * kSide + ThreadColumn(); }

template <class F>
using Entries = Values<F, kOwn * kOwn>;  // [i * kOwn + j]

// Calls visit(entry, row, column) for this thread's entries of a tile of `rows` x `columns`.
template <class Visitor>
__device__ __forceinline__ void ForEachOwn(int64_t rows, int64_t columns, Visitor visit) {
  const int row_end = rows < kTile ? rows : kTile, column_end = columns < kTile ? columns : kTile;
#pragma unroll
  for (int e = 0; e < kOwn * kOwn; ++e) {
    const int row = OwnRow(e / kOwn), column = OwnColumn(e % kOwn);
    if (row < row_end && column < column_end) visit(e, row, column);
  }
}

// kSide terms of one side of a tile, as [term][thread], so that a thread reads its four at once.
// The padding spreads a column over the banks.
template <class F>
using Terms = Pack<F, kOwn>[kSide][kSide + 1];

// Two stages, so that one is filled while the other is read.
template <class F>
struct TileMemory {
  Terms<F> left[2], right[2];
};

// This thread's part in staging one side: kOwn values of one term, for the threads at `place`.
template <class T>
struct Fetcher {
  __device__ __forceinline__ void Fetch(int64_t terms_left) {
    const int present = term < terms_left ? count : 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      values[i] = T{};
      if (i < present) values[i] = next[i * value_step];
    }
    next += stage_step;
  }

  const T* next;
  int64_t value_step, stage_step;
  int count;  // of the values that lie inside the matrix
  int term, place;
  T values[kOwn] = {};
};

// For a matrix with terms along its rows. The thread takes rows `first`, `first + step` and so on.
template <class T>
__device__ __forceinline__ Fetcher<T> FetchRows(const T* matrix, int64_t rows, int64_t length,
                                                int first, int step) {
  const int present = rows < kTile ? rows : kTile;
  return {matrix + first * length + ThreadColumn(), step * length,  kSide,
          (present - first + step - 1) / step,      ThreadColumn(), ThreadRow()};
}

// Kahan's sum, which also lets an infinity through.
template <class F>
struct Total {
  __device__ __forceinline__ void Add(F term) {
    const F corrected = term - excess, next = value + corrected;
    excess = std::isfinite(next) ? (next - value) - corrected : 0;
    value = next;
  }

  F value = 0, excess = 0;
};

// Sums term(i, j, left value, right value) over `terms` terms, for own rows below `rows`.
// widen(side, stored) gives the values of what a fetcher read. The whole block must call it.
template <class F, class T, class Widen, class Term>
__device__ __forceinline__ Entries<F> SumTile(TileMemory<F>& memory, int64_t rows, int64_t terms,
                                              Fetcher<T> left, Fetcher<T> right, Widen widen,
                                              Term term) {
  // Plain sums of this many terms go into the totals, so the error does not grow with the length.
  constexpr int kChainLength = 128;
  Entries<Total<F>> totals;
  Entries<F> sums{};
  left.Fetch(terms);
  right.Fetch(terms);
  for (int64_t first = 0; first < terms; first += kSide) {
    Terms<F>& lefts = memory.left[first / kSide & 1];
    Terms<F>& rights = memory.right[first / kSide & 1];
    lefts[left.term][left.place] = Pack<F, kOwn>::Rounded(widen(0, left.values));
    rights[right.term][right.place] = Pack<F, kOwn>::Rounded(widen(1, right.values));
    __syncthreads();
    left.Fetch(terms - first - kSide);
    right.Fetch(terms - first - kSide);
    if (OwnRow(0) >= rows) continue;

    if (first > 0 && first % kChainLength == 0) {
#pragma unroll
      for (int e = 0; e < kOwn * kOwn; ++e) totals[e].Add(sums[e]);
      sums = {};
    }
    const auto add = [&](int t) {
      const Pack<F, kOwn> a = lefts[t][ThreadRow()], b = rights[t][ThreadColumn()];
#pragma unroll
      for (int e = 0; e < kOwn * kOwn; ++e) {
        sums[e] += term(e / kOwn, e % kOwn, a[e / kOwn], b[e % kOwn]);
      }
    };
    if (terms - first >= kSide) {
#pragma unroll
      for (int t = 0; t < kSide; ++t) add(t);
    } else {
#pragma unroll 1
      for (int t = 0; t < int(terms - first); ++t) add(t);
    }
  }
#pragma unroll
  for (int e = 0; e < kOwn * kOwn; ++e) sums[e] += totals[e].value;
  return sums;
}

}  // namespace normops::cuda

#endif  // NORMOPS_CUDA_PAIRS_TILE_LOOP_CUH_
