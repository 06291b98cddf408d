// The tile loop that pairwise distances and nearest neighbours share.
#if defined(NORMOPS_CPU_POINT_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_POINT_TILES_INL_H_
#undef NORMOPS_CPU_POINT_TILES_INL_H_
#else
#define NORMOPS_CPU_POINT_TILES_INL_H_
#endif

#include <algorithm>
#include <cstring>

#include "cc/cpu/points-inl.h"
#include "cc/cpu/scratch.h"
#include "cc/cpu/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A tile of distances, kTileRows x two SIMD vectors, takes 12 of AVX2's 16 registers.
constexpr int kTileRows = 6;
// Terms in a running sum before it joins the total.
constexpr int64_t kRun = 128;
constexpr int64_t kMaxBlockQueries = RoundUp(1024, kTileRows);

// The squared distances of a block of queries to a block of keys, a tile at a time.
//
// |x|^2 + |y|^2 - 2 x.y takes half the arithmetic of differences, but cancels. So it is kept only
// where its error bound is within the contract, and the other entries come from differences. Either
// way an entry depends on its own two points alone, and not on which of them is the query.
template <class F>
class PointTiles {
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  // Longer points are swept in layers of this many coordinates.
  static constexpr int64_t kLayer = 2 * kRun;

 public:
  // Keys in a tile, and in a *panel*, which holds them transposed.
  static constexpr int64_t kPanel = 2 * L;

  // Keys in a block. A layer of their panels stays in the second-level cache.
  static int64_t BlockKeys(const PointSets& sets) {
    const int64_t length = std::max<int64_t>(sets.length, 1);
    const int64_t fitting = std::min((128 << 10) / std::min(length, kLayer), (2 << 20) / length);
    return std::clamp<int64_t>(fitting / sizeof(F) / kPanel * kPanel, kPanel, 512);
  }

  PointTiles(const PointSets& sets, int64_t block_queries)
      : metric_(sets.metric),
        length_(sets.length),
        // Few queries do not repay transposing the keys, and very long rows need wider sums.
        by_rows_((sets.x_rows <= 4 && length_ >= 16) || length_ > (64 << 10)),
        expands_(!by_rows_ && length_ >= 16),
        least_square_(LeastTrustedSquare<F>(length_)),
        // The dot product's roundings, and those of the two squares, over the error allowed.
        least_share_((std::min(length_, kRun) + length_ / kRun + 28) *
                     std::numeric_limits<F>::epsilon() / 2 / (sizeof(F) == 4 ? 1e-4 : 1e-12)),
        queries_(sets, sets.x, expands_),
        keys_(sets, sets.y, expands_) {
    const int64_t keys = std::min(BlockKeys(sets), RoundUp(sets.y_rows, kPanel));
    if (!by_rows_) panels_.resize(keys * length_);
    if (expands_ && length_ > kLayer) layer_totals_.resize(block_queries * keys);
    std::fill_n(squares_, kTileSize, F{1});
  }

  // Points are numbered through the whole batch.
  void LoadQueries(int64_t first, int64_t count) { queries_.Load(first, count); }

  HWY_NOINLINE void LoadKeys(int64_t first, int64_t count) {
    keys_.Load(first, count);
    for (int64_t key = 0; !by_rows_ && key < count; key += kPanel) {
      keys_.template Transpose<kPanel>(key, panels_.data() + key * length_);
    }
  }

  // Calls take() with each tile in turn as the current one. A query meets the keys in order.
  template <class Take>
  HWY_INLINE void Sweep(Take take) {
    const int64_t last_layer = expands_ ? (length_ - 1) / kLayer * kLayer : 0;
    for (int64_t layer = 0; layer < last_layer; layer += kLayer) AddLayer(layer);
    ForEachTile(last_layer, [&](const F* const* rows, F* totals) HWY_ATTR {
      if (expands_) {
        Expand(rows, last_layer, totals);
      } else if (by_rows_) {
        SumRows(rows);
      } else {
        Differences(rows, squares_);
      }
      take();
    });
  }

  // Where the current tile begins in the two blocks, and its size.
  int64_t query() const { return query_; }
  int64_t key() const { return key_; }
  int64_t rows() const { return std::min<int64_t>(kTileRows, queries_.count() - query_); }
  int64_t keys() const { return std::min(kPanel, keys_.count() - key_); }

  // A SIMD vector of the current tile. Lanes past its edges hold anything.
  HWY_INLINE Vec<F> Squares(int64_t row, int64_t column) const {
    return hn::Load(d, squares_ + row * kPanel + column);
  }

  // The same in the metric.
  HWY_INLINE Vec<F> Distances(int64_t row, int64_t column) const {
    const Vec<F> squares = Squares(row, column);
    if (metric_ == Metric::kSquaredEuclidean) return squares;
    if (metric_ == Metric::kCosine) {
      // A zero vector is at distance 1 from everything, except from a NaN.
      const Vec<F> x_square = hn::Set(d, queries_.squares()[query_ + row]);
      const Vec<F> y_square = Load(keys_.squares() + key_ + column);
      const auto zero = hn::Eq(hn::Mul(x_square, y_square), hn::Zero(d));
      const Vec<F> half = hn::Mul(squares, hn::Set(d, 0.5)), two = hn::Set(d, 2);
      return hn::IfThenElse(zero, hn::Set(d, 1), hn::IfThenElse(hn::Gt(half, two), two, half));
    }
    const auto out_of_range = hn::Or(hn::Lt(squares, hn::Set(d, least_square_)),
                                     hn::Gt(squares, hn::Set(d, std::numeric_limits<F>::max())));
    if (HWY_LIKELY(hn::AllFalse(d, out_of_range))) return hn::Sqrt(squares);
    F roots[L] = {};
    TakeRootsCarefully(row, column, roots);
    return Load(roots);
  }

  // Squares from here up give `distance` or more. NaN where that cannot be said.
  F SquareBeyond(F distance) const {
    if (metric_ != Metric::kEuclidean) return metric_ == Metric::kCosine ? 2 * distance : distance;
    const F square = distance * distance * (1 + 4 * std::numeric_limits<F>::epsilon());
    if (distance == 0) return 0;
    return std::isfinite(square) ? std::max(square, least_square_)
                                 : std::numeric_limits<F>::quiet_NaN();
  }

 private:
  using Tile = Vecs<F, 2 * kTileRows>;
  static constexpr int64_t kTileSize = kTileRows * kPanel;

  // Calls visit(the tile's queries, its totals of the earlier layers).
  template <class Visitor>
  HWY_INLINE void ForEachTile(int64_t layer, Visitor visit) {
    F* totals = layer_totals_.empty() ? squares_ : layer_totals_.data();
    const int64_t step = layer_totals_.empty() ? 0 : kTileSize;
    for (query_ = 0; query_ < queries_.count(); query_ += kTileRows) {
      const F* rows[kTileRows];
      for (int r = 0; r < kTileRows; ++r) rows[r] = queries_.row(query_ + r);
      // The next queries, a little with each tile: a layer is over before the hardware notices it.
      int64_t ahead = kTileRows * length_ + layer;
      for (key_ = 0; key_ < keys_.count(); key_ += kPanel, totals += step, ahead += 2 * kPanel) {
        for (int r = 0; step > 0 && r < kTileRows; ++r) {
          Prefetch(rows[r], ahead);
          Prefetch(rows[r], ahead + kPanel);
          Prefetch(totals, kTileSize + r * kPanel);
        }
        visit(rows, totals);
      }
    }
  }

  // Dot products or squared differences over the coordinates [c, end), plus, unless c is 0,
  // `totals`. It keeps its own totals there between runs.
  template <bool kDot>
  HWY_INLINE Tile Sum(const F* const* rows, int64_t c, int64_t end, F* totals) const {
    const F* panel = panels_.data() + key_ * length_ + c * kPanel;
    for (;;) {
      const bool first = c == 0;
      Tile sums = Tile::Zero();
      HWY_UNROLL(4)
      for (const int64_t run_end = std::min(c + kRun, end); c < run_end; ++c, panel += kPanel) {
        Prefetch(panel, 16 * kPanel);
        const Vec<F> left = hn::Load(d, panel), right = hn::Load(d, panel + L);
        HWY_UNROLL(6)
        for (int r = 0; r < kTileRows; ++r) {
          const Vec<F> x = hn::Set(d, rows[r][c]);
          sums[2 * r] = AddTerm<kDot>(x, left, sums[2 * r]);
          sums[2 * r + 1] = AddTerm<kDot>(x, right, sums[2 * r + 1]);
        }
      }
      if (!first) {
        HWY_UNROLL(12)
        for (int i = 0; i < Tile::kSize; ++i) sums[i] = hn::Add(sums[i], Load(totals + i * L));
      }
      if (c == end) return sums;
      Keep(sums, totals);
    }
  }

  template <bool kDot>
  HWY_INLINE static Vec<F> AddTerm(Vec<F> x, Vec<F> y, Vec<F> sum) {
    return kDot ? hn::MulAdd(x, y, sum) : hn::MulAdd(hn::Sub(x, y), hn::Sub(x, y), sum);
  }

  HWY_INLINE static void Keep(const Tile& tile, F* out) {
    HWY_UNROLL(12)
    for (int i = 0; i < Tile::kSize; ++i) Store(tile[i], out + i * L);
  }

  HWY_NOINLINE void AddLayer(int64_t layer) {
    ForEachTile(layer, [&](const F* const* rows, F* totals) HWY_ATTR {
      Keep(Sum<true>(rows, layer, layer + kLayer, totals), totals);
    });
  }

  HWY_NOINLINE void Differences(const F* const* rows, F* out) const {
    Keep(Sum<false>(rows, 0, length_, out), out);
  }

  HWY_NOINLINE void SumRows(const F* const* queries) {
    for (int64_t r = 0; r < rows(); ++r) {
      for (int64_t k = 0; k < keys(); ++k) {
        squares_[r * kPanel + k] = SumOfSquares<true>(queries[r], keys_.row(key_ + k), length_);
      }
    }
  }

  HWY_NOINLINE void Expand(const F* const* rows, int64_t last_layer, F* totals) {
    const Tile dots = Sum<true>(rows, last_layer, length_, totals);
    const F* const x_squares = queries_.squares() + query_;
    const F* const y_squares = keys_.squares() + key_;
    const auto both = [&](int i) HWY_ATTR {
      return hn::Add(hn::Set(d, x_squares[i / 2]), Load(y_squares + i % 2 * L));
    };
    // A sum that has overflowed makes NaN here, and so is not trusted.
    const auto trusted = [share = least_share_, least = least_square_](Vec<F> square,
                                                                       Vec<F> sum) HWY_ATTR {
      return hn::Ge(hn::NegMulAdd(hn::Set(d, share), sum, square), hn::Set(d, least));
    };
    auto all_trusted = hn::FirstN(d, L);
    HWY_UNROLL(12)
    for (int i = 0; i < Tile::kSize; ++i) {
      const Vec<F> sum = both(i), square = hn::NegMulAdd(hn::Set(d, 2), dots[i], sum);
      all_trusted = hn::And(all_trusted, trusted(square, sum));
      Store(square, squares_ + i * L);
    }
    if (HWY_LIKELY(hn::AllTrue(d, all_trusted))) return;
    F exact[kTileSize];
    Differences(rows, exact);
    for (int i = 0; i < Tile::kSize; ++i) {
      const Vec<F> square = Load(squares_ + i * L);
      Store(hn::IfThenElse(trusted(square, both(i)), square, Load(exact + i * L)),
            squares_ + i * L);
    }
  }

  HWY_NOINLINE void TakeRootsCarefully(int64_t row, int64_t first, F* roots) const {
    const F* const x = queries_.row(query_ + row);
    for (int64_t k = first; k < std::min(first + L, keys()); ++k) {
      const F *const y = keys_.row(key_ + k), square = squares_[row * kPanel + k];
      const bool rescale = OutOfRange(square, least_square_) && length_ > 0 &&
                           std::memcmp(x, y, length_ * sizeof(F)) != 0;
      roots[k - first] = rescale ? RescaledDistance(Strided<F>{x, 1}, Strided<F>{y, 1}, length_)
                                 : std::sqrt(square);
    }
  }

  const Metric metric_;
  const int64_t length_;
  const bool by_rows_, expands_;
  const F least_square_, least_share_;
  Points<F> queries_, keys_;
  Scratch<F> panels_, layer_totals_;
  int64_t query_ = 0, key_ = 0;
  HWY_ALIGN F squares_[kTileSize];
};

// A task is one block of queries against one part of the keys. No distance depends on this.
template <class F>
struct PointPlan {
  PointPlan(const PointSets& sets, int64_t least_part, int tasks_per_thread, int pool_threads) {
    const double work = 1.0 * sets.batch * sets.x_rows * sets.y_rows * (sets.length + 8);
    threads = std::clamp<double>(work / (256 << 10), 1, pool_threads);
    // Each block transposes the keys anew, so blocks are large, and the keys are split first.
    query_block = std::clamp<int64_t>((4 << 20) / (sets.length + 1), 48, kMaxBlockQueries);
    const int64_t block_keys = PointTiles<F>::BlockKeys(sets);
    const int64_t wanted =
        CeilDiv(tasks_per_thread * threads, sets.batch * CeilDiv(sets.x_rows, query_block));
    part_keys = RoundUp(std::max(CeilDiv(sets.y_rows, wanted), least_part), block_keys);
    parts = CeilDiv(sets.y_rows, part_keys);
    const int64_t blocks =
        std::max(CeilDiv(sets.x_rows, query_block), CeilDiv(threads, sets.batch * parts));
    query_block = RoundUp(CeilDiv(sets.x_rows, blocks), kTileRows);
  }

  int threads;
  int64_t query_block, part_keys, parts;
};

// Where the loaded blocks are. Queries are numbered through the whole batch, and keys are not.
struct PointBlocks {
  int64_t part, first_query, queries, first_key;
};

// Calls sweep(tiles, blocks) for each pair of blocks. A query meets a part's keys in ascending
// order, on one thread.
template <class F, class Sweep>
void ForEachBlock(const PointSets& sets, const PointPlan<F>& plan, const ThreadPool& pool,
                  Sweep sweep) {
  const int64_t blocks = CeilDiv(sets.x_rows, plan.query_block);
  const int64_t block_keys = PointTiles<F>::BlockKeys(sets);
  RunWorkers(pool, plan.threads, sets.batch * blocks * plan.parts, [&](TaskQueue& queue) HWY_ATTR {
    PointTiles<F> tiles(sets, plan.query_block);
    for (; !queue.empty(); queue.pop()) {
      const int64_t part = queue.front() % plan.parts, block = queue.front() / plan.parts;
      const int64_t batch = block / blocks, start = block % blocks * plan.query_block;
      const int64_t first = batch * sets.x_rows + start;
      const int64_t queries = std::min(plan.query_block, sets.x_rows - start);
      tiles.LoadQueries(first, queries);
      const int64_t end = std::min((part + 1) * plan.part_keys, sets.y_rows);
      for (int64_t key = part * plan.part_keys; key < end; key += block_keys) {
        tiles.LoadKeys(batch * sets.y_rows + key, std::min(block_keys, end - key));
        sweep(tiles, PointBlocks{part, first, queries, key});
      }
    }
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_POINT_TILES_INL_H_
