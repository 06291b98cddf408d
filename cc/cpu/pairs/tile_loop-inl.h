// The loop that every pair op shares. It sums a term over the coordinates of each pair of a query
// and a key, a tile at a time, and knows neither what the sums mean nor what is kept of them.
//
// A *formula* (see metrics-inl.h) turns the sums into the *entries* of the matrix of all pairs:
// squared distances, or inner products. That matrix is never stored. Instead a *reducer* is called
// with each tile of entries while that is in the first-level cache.
#if defined(NORMOPS_CPU_PAIRS_TILE_LOOP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_TILE_LOOP_INL_H_
#undef NORMOPS_CPU_PAIRS_TILE_LOOP_INL_H_
#else
#define NORMOPS_CPU_PAIRS_TILE_LOOP_INL_H_
#endif

#include <algorithm>
#include <cassert>

#include "cc/cpu/pairs/points-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums, kTileRows x two SIMD vectors, take 12 of AVX2's 16 registers.
constexpr int kTileRows = 6;
template <class F>
using TileSums = Vecs<F, 2 * kTileRows>;

// Terms that are added one after another, before their sum joins the total.
constexpr int64_t kChainLength = 128;
// Longer points are swept in *slices* of this many coordinates, so that a block's panels stay in
// cache.
constexpr int64_t kSliceLength = 2 * kChainLength;

// The most roundings that a term of a tile's sum goes through: its product, its chain, the total.
constexpr int64_t TileSumRoundings(int64_t length) {
  return 1 + std::min(length, kChainLength) + length / kChainLength;
}

// Keys in a block: a slice of their panels stays in the second-level cache.
template <class F>
int64_t BlockKeys(int64_t length) {
  length = std::max<int64_t>(length, 1);
  const int64_t fitting =
      std::min((128 << 10) / std::min(length, kSliceLength), (2 << 20) / length);
  return std::clamp<int64_t>(fitting / sizeof(F) / kPanelKeys<F> * kPanelKeys<F>, kPanelKeys<F>,
                             512);
}

// The entries of a few queries against a panel of keys. Lanes past the last key repeat it.
template <class F>
struct PairTile {
  static constexpr int64_t kColumns = kPanelKeys<F>, kSize = kTileRows * kColumns;

  HWY_INLINE Vec<F> Entries(int64_t row, int64_t column) const {
    return hn::Load(Tag<F>(), entries + row * kColumns + column);
  }
  // The lanes of Entries(row, column) that lie inside.
  HWY_INLINE auto Inside(int64_t column) const {
    return hn::FirstN(Tag<F>(), std::clamp<int64_t>(columns - column, 0, kLanes<F>));
  }

  HWY_ALIGN F entries[kSize];
  const Points<F>*queries, *keys;
  int64_t query, key;  // where it begins in those
  int64_t rows, columns;
};

template <class F>
HWY_INLINE void StoreSums(const TileSums<F>& sums, F* to) {
  HWY_UNROLL(12)
  for (int i = 0; i < sums.kSize; ++i) Store(sums[i], to + i * kLanes<F>);
}

enum class SumMethod {
  kProducts,     // in registers; Formula::FromProducts makes the entries
  kDifferences,  // squared, in registers; they are the entries
  kByRows,       // Formula::Entry for each pair
};

// Few queries do not repay transposing the keys, and very long points need wider sums than a
// tile's. Points without coordinates have nothing to transpose.
inline bool SumsByRows(int64_t queries, int64_t length) {
  return (queries <= 4 && length >= 16) || length > (64 << 10) || length == 0;
}

template <class Formula>
class TileLoop {
  using F = typename Formula::F;
  using Tile = PairTile<F>;
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;

 public:
  explicit TileLoop(const Formula& formula) : formula_(formula), length_(formula.length()) {
    std::fill_n(tile_.entries, Tile::kSize, F{1});
  }

  // Calls reduce(tile) for all tiles of these rows and columns. A query meets the keys in order.
  template <class Reducer>
  HWY_INLINE void Sweep(const Points<F>& queries, Range rows, const Points<F>& keys, Range columns,
                        Reducer&& reduce) {
    assert(0 <= rows.begin && rows.end <= queries.count());
    assert(0 <= columns.begin && columns.end <= keys.count());
    tile_.queries = &queries;
    tile_.keys = &keys;
    const SumMethod method = formula_.method();
    const int64_t last_slice =
        method == SumMethod::kProducts ? (length_ - 1) / kSliceLength * kSliceLength : 0;
    if (last_slice > 0) {
      slice_totals_.resize(RoundUp(rows.size(), kTileRows) *
                           RoundUp(columns.size(), Tile::kColumns));
    }
    for (int64_t slice = 0; slice < last_slice; slice += kSliceLength) {
      AddSlice(rows, columns, slice);
    }
    ForEachTile(rows, columns, last_slice, [&](const F* const* operands, F* totals) HWY_ATTR {
      switch (method) {
        case SumMethod::kProducts:
          FillByProducts(operands, last_slice, totals);
          break;
        case SumMethod::kDifferences:
          FillByDifferences(operands);
          break;
        case SumMethod::kByRows:
          FillByRows();
      }
      reduce(static_cast<const Tile&>(tile_));
    });
  }

 private:
  // Calls visit(the tile's queries, its totals of the earlier slices).
  template <class Visitor>
  HWY_INLINE void ForEachTile(Range rows, Range columns, int64_t slice, Visitor visit) {
    F* totals = slice_totals_.empty() ? tile_.entries : slice_totals_.data();
    const int64_t step = slice_totals_.empty() ? 0 : Tile::kSize;
    for (int64_t query = rows.begin; query < rows.end; query += kTileRows) {
      tile_.query = query;
      tile_.rows = std::min<int64_t>(kTileRows, rows.end - query);
      const F* operands[kTileRows];
      for (int r = 0; r < kTileRows; ++r) operands[r] = tile_.queries->query_operand(query + r);
      // The next queries, a little with each tile: a slice is over before the hardware notices it.
      int64_t ahead = kTileRows * length_ + slice;
      for (int64_t key = columns.begin; key < columns.end; key += Tile::kColumns) {
        tile_.key = key;
        tile_.columns = std::min(Tile::kColumns, columns.end - key);
        for (int r = 0; step > 0 && r < kTileRows; ++r) {
          Prefetch(operands[r], ahead);
          Prefetch(operands[r], ahead + Tile::kColumns);
          Prefetch(totals, Tile::kSize + r * Tile::kColumns);
        }
        visit(operands, totals);
        totals += step;
        ahead += 2 * Tile::kColumns;
      }
    }
  }

  // The sums over the coordinates [c, end), plus, unless c is 0, `totals`. It keeps its own totals
  // there between chains.
  template <class Term>
  HWY_INLINE TileSums<F> Sum(const F* const* operands, int64_t c, int64_t end, F* totals) const {
    const F* panel = tile_.keys->panel(tile_.key) + c * Tile::kColumns;
    for (;;) {
      const bool first = c == 0;
      auto sums = TileSums<F>::Zero();
      HWY_UNROLL(4)
      for (const int64_t chain_end = std::min(c + kChainLength, end); c < chain_end;
           ++c, panel += Tile::kColumns) {
        Prefetch(panel, 16 * Tile::kColumns);
        const Vec<F> left = hn::Load(d, panel), right = hn::Load(d, panel + L);
        HWY_UNROLL(6)
        for (int r = 0; r < kTileRows; ++r) {
          const Vec<F> x = hn::Set(d, operands[r][c]);
          sums[2 * r] = Term::AddTo(sums[2 * r], x, left);
          sums[2 * r + 1] = Term::AddTo(sums[2 * r + 1], x, right);
        }
      }
      if (!first) {
        HWY_UNROLL(12)
        for (int i = 0; i < sums.kSize; ++i) sums[i] = hn::Add(sums[i], Load(totals + i * L));
      }
      if (c == end) return sums;
      StoreSums<F>(sums, totals);
    }
  }

  HWY_NOINLINE void AddSlice(Range rows, Range columns, int64_t slice) {
    ForEachTile(rows, columns, slice, [&](const F* const* operands, F* totals) HWY_ATTR {
      StoreSums<F>(Sum<Product>(operands, slice, slice + kSliceLength, totals), totals);
    });
  }

  HWY_NOINLINE void FillByProducts(const F* const* operands, int64_t last_slice, F* totals) {
    formula_.FromProducts(Sum<Product>(operands, last_slice, length_, totals), tile_);
  }

  HWY_NOINLINE void FillByDifferences(const F* const* operands) {
    StoreSums<F>(Sum<SquaredDifference>(operands, 0, length_, tile_.entries), tile_.entries);
  }

  HWY_NOINLINE void FillByRows() {
    for (int64_t r = 0; r < tile_.rows; ++r) {
      const F* const x = tile_.queries->row(tile_.query + r);
      F* const entries = tile_.entries + r * Tile::kColumns;
      for (int64_t k = 0; k < tile_.columns; ++k) {
        entries[k] = formula_.Entry(x, tile_.keys->row(tile_.key + k));
      }
      std::fill(entries + tile_.columns, entries + Tile::kColumns, entries[tile_.columns - 1]);
    }
  }

  const Formula& formula_;
  const int64_t length_;
  Scratch<F> slice_totals_;
  Tile tile_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_TILE_LOOP_INL_H_
