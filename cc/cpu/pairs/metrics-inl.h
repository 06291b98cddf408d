// The metrics of cc/core/metrics.h on the tile loop. Their *formula* gives each pair its squared
// distance, and they turn a SIMD vector of those into distances only when a reducer asks.
#if defined(NORMOPS_CPU_PAIRS_METRICS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_METRICS_INL_H_
#undef NORMOPS_CPU_PAIRS_METRICS_INL_H_
#else
#define NORMOPS_CPU_PAIRS_METRICS_INL_H_
#endif

#include <algorithm>
#include <numeric>

#include "cc/core/metrics.h"
#include "cc/cpu/pairs/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Note [Trusting the expansion]
//
// |x|^2 + |y|^2 - 2 x.y takes half the arithmetic of differences, but it cancels. With u the unit
// roundoff and S = |x|^2 + |y|^2, its error is at most u * S times the sum of
//
//   TileSumRoundings   for 2 x.y, whose terms' sizes add up to S at most;
//   kRowSumRoundings   for the two squares;
//   1                  for adding them;
//   2                  for the subtraction, whose result is at most 2 S;
//   4                  for moving the origin: that rounds each coordinate, which changes the
//                      distance d by u (|x| + |y|), and its square by 2 d times that.
//
// An entry is kept if that is within the contract's tolerance of it, and if underflow cannot have
// hurt it. The others come from differences of the points as they were given. Moving the origin
// into the midst of the keys makes S small, and so leaves few of those. Either way an entry depends
// on its two points and that centre alone, and not on which of them is the query.
template <class Float>
class SquaredDistances {
 public:
  using F = Float;

  SquaredDistances(int64_t queries, int64_t length, bool unit_length)
      : length_(length),
        unit_length_(unit_length),
        method_(SumsByRows(queries, length) ? SumMethod::kByRows
                : length < 16               ? SumMethod::kDifferences
                                            : SumMethod::kProducts),
        min_square_(MinTrustedSquare<F>(length)),
        min_trusted_fraction_((TileSumRoundings(length) + kRowSumRoundings + 1 + 2 + 4) *
                              (std::numeric_limits<F>::epsilon() / 2) / kTolerance),
        centre_(method_ == SumMethod::kProducts ? length : 0) {}

  int64_t length() const { return length_; }
  SumMethod method() const { return method_; }
  F min_square() const { return min_square_; }
  PointForm<F> form() const {
    return {unit_length_, method_ != SumMethod::kByRows,
            centre_.empty() ? nullptr : centre_.data()};
  }

  // To be called before any points are loaded against these keys.
  //
  // The centre is a median of medians of nine keys. Unlike a mean, it is not carried off by one far
  // point, and it lies on the data's own grid, so that whole numbers still give exact distances.
  HWY_NOINLINE void Adapt(PointSource source, Range keys) {
    if (centre_.empty()) return;
    int64_t sample[9];
    for (int i = 0; i < 9; ++i) {
      sample[i] = keys.begin + keys.size() * (i % 3 * 3 + i / 3) / 9;
      if (source.order) sample[i] = source.order[sample[i]];
    }
    source.order = sample;
    Points<F> points(source, {unit_length_}, kRowsOnly);
    points.Load({0, 9});
    const auto median = [](Vec<F> a, Vec<F> b, Vec<F> c)
                            HWY_ATTR { return hn::Max(hn::Min(a, b), hn::Min(hn::Max(a, b), c)); };
    ForEachVec<F>(0, length_, [&](auto at, int64_t) HWY_ATTR {
      const auto of_three = [&](int i) HWY_ATTR {
        return median(at.Load(points.row(i)), at.Load(points.row(i + 1)),
                      at.Load(points.row(i + 2)));
      };
      const Vec<F> centre = median(of_three(0), of_three(3), of_three(6));
      at.Store(hn::IfThenElseZero(hn::IsFinite(centre), centre), centre_.data());
    });
  }

  HWY_INLINE F Entry(const F* x, const F* y) const {
    return RowSum<SquaredDifference>(x, y, length_);
  }

  // A tile sums in another order than Entry does. Where a tile holds the result of this or more,
  // Entry is sure to give `entry` or more.
  F TileEntryBeyond(F entry, const Points<F>&, int64_t, F) const {
    return entry * (1 + 2 * F{kTolerance});
  }
  F LargestKey(const Points<F>&) const { return 0; }

  HWY_INLINE void FromProducts(const TileSums<F>& products, PairTile<F>& tile) const {
    auto all_trusted = hn::FirstN(d, L);
    HWY_UNROLL(12)
    for (int i = 0; i < products.kSize; ++i) {
      const Vec<F> both = BothSquares(tile, i / 2, i % 2 * L);
      const Vec<F> square = hn::NegMulAdd(hn::Set(d, 2), products[i], both);
      all_trusted = hn::And(all_trusted, Trusted(square, both));
      Store(square, tile.entries + i * L);
    }
    if (HWY_UNLIKELY(!hn::AllTrue(d, all_trusted))) RedoUntrusted(tile);
  }

 private:
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>;
  static constexpr double kTolerance = sizeof(F) == 4 ? 1e-4 : 1e-12;

  HWY_INLINE static Vec<F> BothSquares(const PairTile<F>& tile, int64_t row, int64_t column) {
    return hn::Add(hn::Set(d, tile.queries->centred_squares()[tile.query + row]),
                   Load(tile.keys->centred_squares() + tile.key + column));
  }

  // A sum that has overflowed makes NaN here, and so is not trusted.
  HWY_INLINE auto Trusted(Vec<F> square, Vec<F> both) const {
    return hn::Ge(hn::NegMulAdd(hn::Set(d, min_trusted_fraction_), both, square),
                  hn::Set(d, min_square_));
  }

  HWY_NOINLINE void RedoUntrusted(PairTile<F>& tile) const {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const F* const x = tile.queries->row(tile.query + row);
      for (int64_t column = 0; column < tile.columns; column += L) {
        const auto trusted = Trusted(tile.Entries(row, column), BothSquares(tile, row, column));
        ForEachLane<F>(hn::AndNot(trusted, tile.Inside(column)), [&](int64_t lane) HWY_ATTR {
          tile.entries[row * tile.kColumns + column + lane] =
              Entry(x, tile.keys->row(tile.key + column + lane));
        });
      }
    }
  }

  const int64_t length_;
  const bool unit_length_;
  const SumMethod method_;
  const F min_square_, min_trusted_fraction_;
  Scratch<F> centre_;
};

// A metric's FromSquare on a SIMD vector, in place. Each returns whether no lane is an outlier.
template <class F>
HWY_INLINE bool FromSquares(Euclidean, Vec<F>& values, F min_square) {
  const Tag<F> d;
  const auto out_of_range = hn::Or(hn::Lt(values, hn::Set(d, min_square)),
                                   hn::Gt(values, hn::Set(d, std::numeric_limits<F>::max())));
  values = hn::Sqrt(values);
  return hn::AllFalse(d, out_of_range);
}
template <class F>
HWY_INLINE bool FromSquares(SquaredEuclidean, Vec<F>&, F) {
  return true;
}
template <class F>
HWY_INLINE bool FromSquares(CosineDistance, Vec<F>& values, F) {
  const Vec<F> half = hn::Mul(values, hn::Set(Tag<F>(), 0.5)), two = hn::Set(Tag<F>(), 2);
  values = hn::IfThenElse(hn::Gt(half, two), two, half);
  return true;
}

template <class F, class Core>
class DistanceMetric : public SquaredDistances<F> {
 public:
  using Formula = SquaredDistances<F>;

  DistanceMetric(int64_t queries, int64_t length) : Formula(queries, length, Core::kOnDirections) {}

  // Entries from here up give `distance` or more. NaN where that cannot be said.
  F EntryBeyond(F distance) const { return Core::SquareBeyond(distance, this->min_square()); }

  HWY_INLINE Vec<F> Distances(const PairTile<F>& tile, int64_t row, int64_t column) const {
    const Tag<F> d;
    Vec<F> values = tile.Entries(row, column);
    if (HWY_UNLIKELY(!FromSquares<F>(Core(), values, this->min_square()))) {
      F distances[kLanes<F>] = {};
      OneByOne(tile, row, column, distances);
      return Load(distances);
    }
    if constexpr (Core::kOnDirections) {
      const Vec<F> lengths = hn::Mul(hn::Set(d, tile.queries->unit_lengths()[tile.query + row]),
                                     Load(tile.keys->unit_lengths() + tile.key + column));
      return hn::IfThenElse(hn::Eq(lengths, hn::Zero(d)), hn::Set(d, Core::kFromZeroVector),
                            values);
    }
    return values;
  }

  // The same for one pair, given its entry.
  F Distance(F entry, const Points<F>& queries, int64_t query, const Points<F>& keys,
             int64_t key) const {
    if constexpr (Core::kOnDirections) {
      if (queries.unit_lengths()[query] * keys.unit_lengths()[key] == 0) {
        return Core::kFromZeroVector;
      }
    }
    const F distance = Core::FromSquare(entry, this->min_square());
    if (HWY_LIKELY(!IsOutlier(distance))) return distance;
    const F *const x = queries.row(query), *const y = keys.row(key);
    const int64_t length = this->length();
    // Identical points are common, and need no rescaling.
    if (entry == 0 && RowsAreEqual(x, y, length)) return 0;
    return RescaledDistance(Strided<F>{x, 1}, Strided<F>{y, 1}, length);
  }

 private:
  HWY_NOINLINE void OneByOne(const PairTile<F>& tile, int64_t row, int64_t first, F* to) const {
    for (int64_t k = first; k < std::min(first + kLanes<F>, tile.columns); ++k) {
      to[k - first] = Distance(tile.entries[row * tile.kColumns + k], *tile.queries,
                               tile.query + row, *tile.keys, tile.key + k);
    }
  }
};

// Minus the inner product, as the distance of a search.
template <class F>
class ProductMetric : public NegatedProducts<F> {
 public:
  using Formula = NegatedProducts<F>;

  ProductMetric(int64_t queries, int64_t length) : Formula(queries, length), origin_(length, 0) {}

  // With the origin as their centre, the points know their lengths.
  PointForm<F> form() const {
    const bool by_tiles = Formula::form().panels;
    return {false, by_tiles, by_tiles ? origin_.data() : nullptr};
  }
  void Adapt(PointSource, Range) {}

  F EntryBeyond(F distance) const { return distance; }
  F Distance(F entry, const Points<F>&, int64_t, const Points<F>&, int64_t) const { return entry; }
  HWY_INLINE Vec<F> Distances(const PairTile<F>& tile, int64_t row, int64_t column) const {
    return tile.Entries(row, column);
  }

  // A sum's error is relative to its terms' sizes, which add up to |query| |key| at most.
  F TileEntryBeyond(F entry, const Points<F>& queries, int64_t query, F largest_key) const {
    const F roundings = TileSumRoundings(this->length()) + kRowSumRoundings;
    return entry + roundings * std::numeric_limits<F>::epsilon() *
                       Length(queries.centred_squares()[query]) * largest_key;
  }
  F LargestKey(const Points<F>& keys) const {
    return Length(
        std::accumulate(keys.centred_squares(), keys.centred_squares() + keys.count(), F{0},
                        [](F highest, F square) { return square > highest ? square : highest; }));
  }

 private:
  // Not less than the truth, even if the square has underflowed.
  F Length(F square) const { return std::sqrt(square + MinTrustedSquare<F>(this->length())); }

  const Scratch<F> origin_;
};

// A reducer that writes all distances to a matrix, which begins at the given query and key.
template <class Metric>
struct StoreDistances {
  using F = typename Metric::F;

  HWY_INLINE void operator()(const PairTile<F>& tile) const {
    F* out = matrix + (tile.query - first_query) * stride + (tile.key - first_key);
    for (int64_t r = 0, rows = tile.rows, columns = tile.columns; r < rows; ++r, out += stride) {
      // The tile below: runs this short are over before the hardware notices.
      Prefetch(out, kTileRows * stride);
      if (HWY_LIKELY(columns == tile.kColumns)) {
        Store(metric.Distances(tile, r, 0), out);
        Store(metric.Distances(tile, r, kLanes<F>), out + kLanes<F>);
      } else {
        ForEachVec<F>(0, columns, [&](auto at, int64_t column) HWY_ATTR {
          at.Store(metric.Distances(tile, r, column), out);
        });
      }
    }
  }

  const Metric& metric;
  F* matrix;
  int64_t stride;
  int64_t first_query = 0, first_key = 0;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_METRICS_INL_H_
