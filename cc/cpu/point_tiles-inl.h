// The tile loop that pairwise distances and nearest neighbours share.
#if defined(NORMOPS_CPU_POINT_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_POINT_TILES_INL_H_
#undef NORMOPS_CPU_POINT_TILES_INL_H_
#else
#define NORMOPS_CPU_POINT_TILES_INL_H_
#endif

#include <algorithm>
#include <cstring>
#include <vector>

#include "cc/core/pair_rules.h"
#include "cc/cpu/simd-inl.h"
#include "cc/cpu/thread_pool.h"
#include "hwy/aligned_allocator.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A tile of distances, kTileRows x two SIMD vectors, takes 12 of AVX2's 16 registers.
constexpr int kTileRows = 6;
// Terms in a running sum before it joins the total.
constexpr int64_t kRun = 128;

// sum((a - b)^2), or sum(a^2) without `kSubtract`.
template <bool kSubtract, class F>
HWY_INLINE F SumOfSquares(const F* a, const F* b, int64_t length) {
  constexpr int64_t L = kLanes<F>;
  const auto add = [&](auto at, Vec<F> sum) HWY_ATTR {
    const Vec<F> v = kSubtract ? hn::Sub(at.Load(a), at.Load(b)) : at.Load(a);
    return hn::MulAdd(v, v, sum);
  };
  double total = 0;
  for (int64_t c = 0; c < length;) {
    const int64_t end = std::min(c + 32 * L, length);
    Vec<F> even = hn::Zero(Tag<F>()), odd = even;
    for (; c + 2 * L <= end; c += 2 * L) {
      even = add(Whole{c}, even);
      odd = add(Whole{c + L}, odd);
    }
    for (; c < end; c += L) even = add(Partial{c, end - c}, even);
    total += hn::ReduceSum(Tag<F>(), hn::Add(even, odd));
  }
  return total;
}

// Consecutive rows of x or y in the compute type. For the cosine metric they have unit length,
// since 1 - cosine is half their squared distance, and that form does not cancel.
template <class F>
class Points {
 public:
  explicit Points(const PointSets& sets) : sets_(sets), length_(sets.length) {}

  HWY_NOINLINE void Load(const void* source, int64_t first, int64_t count, bool with_squares) {
    const bool cosine = sets_.metric == Metric::kCosine;
    count_ = count;
    rows_ = static_cast<const F*>(source);
    if (cosine || SizeOf(sets_.dtype) != sizeof(F)) {
      copy_.resize(count * length_);
      rows_ = copy_.data();
      VisitType(sets_.dtype, [&](auto stored) HWY_ATTR {
        using T = decltype(stored);
        if constexpr (std::is_same_v<Compute<T>, F>) {
          Convert(static_cast<const T*>(source) + first * length_, count * length_, copy_.data());
        }
      });
    } else {
      rows_ += first * length_;
    }
    if (!cosine && !with_squares) return;
    squares_.resize(count + 2 * kMaxLanes);
    for (int64_t i = 0; i < count; ++i) {
      squares_[i] = SumOfSquares<false>(row(i), row(i), length_);
      if (cosine) Normalize(i);
    }
    std::fill(squares_.begin() + count, squares_.end(), squares_[count - 1]);
  }

  int64_t count() const { return count_; }
  // Past the end, both repeat the last row.
  const F* row(int64_t i) const { return rows_ + std::min(i, count_ - 1) * length_; }
  const F* squares() const { return squares_.data(); }

 private:
  void Normalize(int64_t i) {
    F* const values = copy_.data() + i * length_;
    Direction<F> direction{1, 1 / std::sqrt(squares_[i]), squares_[i], false};
    if (OutOfRange(squares_[i], LeastTrustedSquare<F>(length_))) {
      direction = RescaledDirection<F>(Strided<F>{values, 1}, length_, 0);
    }
    const Vec<F> unit = hn::Set(Tag<F>(), direction.unit),
                 inverse = hn::Set(Tag<F>(), direction.inverse);
    ForEachVec<F>(0, length_, [&](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Mul(hn::Mul(at.Load(values), unit), inverse), values);
    });
    squares_[i] = SumOfSquares<false>(values, values, length_);
  }

  const PointSets& sets_;
  const int64_t length_;
  int64_t count_ = 0;
  const F* rows_ = nullptr;
  std::vector<F> copy_, squares_;
};

// The distances of a few queries to a block of keys: a *strip*.
//
// |x|^2 + |y|^2 - 2 x.y takes half the arithmetic of differences, but cancels. So it is kept only
// where its error bound is within the contract, and the other entries come from differences. Either
// way an entry depends on its own two points alone, and not on which of them is the query.
template <class F>
class Strips {
  static constexpr Tag<F> d{};
  static constexpr int64_t L = kLanes<F>, kPanel = 2 * L;

 public:
  // Keys in a block: their panels stay in the second-level cache.
  static int64_t BlockKeys(const PointSets& sets) {
    const int64_t fitting = (128 << 10) / (std::max<int64_t>(sets.length, 1) * sizeof(F));
    return std::clamp<int64_t>(fitting / kPanel * kPanel, kPanel, 512);
  }

  explicit Strips(const PointSets& sets)
      : sets_(sets),
        metric_(sets.metric),
        length_(sets.length),
        width_(BlockKeys(sets)),
        // Few queries do not repay transposing the keys, and very long rows need wider sums.
        by_rows_((sets.x_rows <= 4 && length_ >= 16) || length_ > (64 << 10)),
        expands_(!by_rows_ && length_ >= 16),
        least_square_(LeastTrustedSquare<F>(length_)),
        // The dot product's roundings, and those of the two squares, over the error allowed.
        least_share_((std::min(length_, kRun) + length_ / kRun + 28) *
                     std::numeric_limits<F>::epsilon() / 2 / (sizeof(F) == 4 ? 1e-4 : 1e-12)),
        queries_(sets),
        keys_(sets),
        panels_(hwy::AllocateAligned<F>(by_rows_ ? 1 : width_ * length_ + 1)),
        strip_(hwy::AllocateAligned<F>(kTileRows * width_)) {
    std::fill_n(strip_.get(), kTileRows * width_, F{1});
  }

  void LoadQueries(int64_t first, int64_t count) { queries_.Load(sets_.x, first, count, expands_); }

  // A panel holds kPanel keys, transposed.
  HWY_NOINLINE void LoadKeys(int64_t first, int64_t count) {
    keys_.Load(sets_.y, first, count, expands_);
    if (by_rows_) return;
    for (int64_t key = 0; key < count; key += kPanel) {
      for (int64_t c0 = 0; c0 < length_; c0 += kRun) {
        const int64_t run = std::min(kRun, length_ - c0);
        for (int64_t lane = 0; lane < kPanel; ++lane) {
          const F* HWY_RESTRICT from = keys_.row(key + lane) + c0;
          F* HWY_RESTRICT to = panels_.get() + key * length_ + c0 * kPanel + lane;
          HWY_UNROLL(4)
          for (int64_t c = 0; c < run; ++c) to[c * kPanel] = from[c];
        }
      }
    }
  }

  // Computes the squared distances of the loaded queries from `query` on, and returns how many
  // rows the strip has.
  HWY_NOINLINE int64_t Compute(int64_t query) {
    query_ = query;
    const int64_t rows = std::min<int64_t>(kTileRows, queries_.count() - query),
                  keys = keys_.count();
    const F* x[kTileRows];
    for (int r = 0; r < kTileRows; ++r) x[r] = queries_.row(query + r);
    for (int64_t r = 0; by_rows_ && r < rows; ++r) {
      for (int64_t key = 0; key < keys; ++key) {
        strip_[Place(r, key)] = SumOfSquares<true>(x[r], keys_.row(key), length_);
      }
    }
    for (int64_t key = 0; !by_rows_ && key < keys; key += kPanel) {
      expands_ ? Expand(x, key) : Differences(x, key, &strip_[Place(0, key)]);
    }
    return rows;
  }

  // A SIMD vector of row r, from `key` on. Lanes past the last key hold anything.
  HWY_INLINE Vec<F> Squares(int64_t r, int64_t key) const {
    return hn::Load(d, &strip_[Place(r, key)]);
  }

  // The same in the metric.
  HWY_INLINE Vec<F> Distances(int64_t r, int64_t key) const {
    const Vec<F> squares = Squares(r, key);
    if (metric_ == Metric::kSquaredEuclidean) return squares;
    if (metric_ == Metric::kCosine) {
      // A zero vector is at distance 1 from everything, except from a NaN.
      const Vec<F> x_square = hn::Set(d, queries_.squares()[query_ + r]);
      const auto zero = hn::Eq(hn::Mul(x_square, Load(keys_.squares() + key)), hn::Zero(d));
      const Vec<F> half = hn::Mul(squares, hn::Set(d, 0.5)), two = hn::Set(d, 2);
      return hn::IfThenElse(zero, hn::Set(d, 1), hn::IfThenElse(hn::Gt(half, two), two, half));
    }
    const auto out_of_range = hn::Or(hn::Lt(squares, hn::Set(d, least_square_)),
                                     hn::Gt(squares, hn::Set(d, std::numeric_limits<F>::max())));
    if (HWY_LIKELY(hn::AllFalse(d, out_of_range))) return hn::Sqrt(squares);
    F roots[L] = {};
    TakeRootsCarefully(r, key, roots);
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

  // The strip is stored a tile after another.
  HWY_INLINE static size_t Place(size_t r, size_t key) {
    return (key / kPanel * kTileRows + r) * kPanel + key % kPanel;
  }

  // A tile of dot products, or of squared distances. `spare` holds the totals between runs.
  template <bool kDot>
  HWY_INLINE Tile Sum(const F* const* rows, int64_t key, F* HWY_RESTRICT spare) const {
    const int64_t length = length_;
    const F* panel = panels_.get() + key * length;
    for (int64_t c = 0;;) {
      const bool first = c == 0;
      Tile sums = Tile::Zero();
      HWY_UNROLL(2)
      for (const int64_t end = std::min(c + kRun, length); c < end; ++c, panel += kPanel) {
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
        for (int i = 0; i < Tile::kSize; ++i) sums[i] = hn::Add(sums[i], Load(spare + i * L));
      }
      if (c == length) return sums;
      Keep(sums, spare);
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

  HWY_NOINLINE void Differences(const F* const* rows, int64_t key, F* out) const {
    Keep(Sum<false>(rows, key, out), out);
  }

  HWY_INLINE void Expand(const F* const* rows, int64_t key) {
    F* const out = &strip_[Place(0, key)];
    const F *const x_squares = queries_.squares() + query_, *const y_squares =
                                                                keys_.squares() + key;
    const auto both = [&](int i) HWY_ATTR {
      return hn::Add(hn::Set(d, x_squares[i / 2]), Load(y_squares + i % 2 * L));
    };
    // A sum that has overflowed makes NaN here, and so is not trusted.
    const auto trusted = [share = least_share_, least = least_square_](Vec<F> square,
                                                                       Vec<F> sum) HWY_ATTR {
      return hn::Ge(hn::NegMulAdd(hn::Set(d, share), sum, square), hn::Set(d, least));
    };
    const Tile dots = Sum<true>(rows, key, out);
    auto all_trusted = hn::FirstN(d, L);
    HWY_UNROLL(12)
    for (int i = 0; i < Tile::kSize; ++i) {
      const Vec<F> sum = both(i), square = hn::NegMulAdd(hn::Set(d, 2), dots[i], sum);
      all_trusted = hn::And(all_trusted, trusted(square, sum));
      Store(square, out + i * L);
    }
    if (HWY_LIKELY(hn::AllTrue(d, all_trusted))) return;
    F exact[kTileRows * kPanel];
    Differences(rows, key, exact);
    for (int i = 0; i < Tile::kSize; ++i) {
      const Vec<F> square = Load(out + i * L);
      Store(hn::IfThenElse(trusted(square, both(i)), square, Load(exact + i * L)), out + i * L);
    }
  }

  HWY_NOINLINE void TakeRootsCarefully(int64_t r, int64_t first, F* roots) const {
    const F* const x = queries_.row(query_ + r);
    for (int64_t key = first; key < std::min(first + L, keys_.count()); ++key) {
      const F *const y = keys_.row(key), square = strip_[Place(r, key)];
      const bool rescale =
          OutOfRange(square, least_square_) && std::memcmp(x, y, length_ * sizeof(F)) != 0;
      roots[key - first] = rescale ? RescaledDistance(Strided<F>{x, 1}, Strided<F>{y, 1}, length_)
                                   : std::sqrt(square);
    }
  }

  const PointSets& sets_;
  const Metric metric_;
  const int64_t length_, width_;
  const bool by_rows_, expands_;
  const F least_square_, least_share_;
  Points<F> queries_, keys_;
  hwy::AlignedFreeUniquePtr<F[]> panels_, strip_;
  int64_t query_ = 0;
};

// A task is one block of queries against one part of the keys. No distance depends on this.
template <class F>
struct PointPlan {
  PointPlan(const PointSets& sets, int64_t least_part, int tasks_per_thread, int pool_threads) {
    const double work = 1.0 * sets.batch * sets.x_rows * sets.y_rows * (sets.length + 8);
    threads = std::clamp<double>(work / (256 << 10), 1, pool_threads);
    // Each block transposes the keys anew, so blocks are large, and the keys are split first.
    query_block = std::clamp<int64_t>((256 << 10) / (sets.length + 1), 512, 1024);
    const int64_t block_keys = Strips<F>::BlockKeys(sets);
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

// Calls take(part, query, first key, number of keys, strips, row) for each row of each strip.
// Queries are numbered through the whole batch, and each sees a part's keys in ascending order on
// one thread.
template <class F, class Take>
void ForEachDistance(const PointSets& sets, const PointPlan<F>& plan, const ThreadPool& pool,
                     Take take) {
  const int64_t blocks = CeilDiv(sets.x_rows, plan.query_block),
                block_keys = Strips<F>::BlockKeys(sets);
  RunWorkers(pool, plan.threads, sets.batch * blocks * plan.parts, [&](TaskQueue& queue) HWY_ATTR {
    Strips<F> strips(sets);
    for (; !queue.empty(); queue.pop()) {
      const int64_t part = queue.front() % plan.parts, block = queue.front() / plan.parts;
      const int64_t batch = block / blocks, start = block % blocks * plan.query_block;
      const int64_t first = batch * sets.x_rows + start;
      const int64_t queries = std::min(plan.query_block, sets.x_rows - start);
      strips.LoadQueries(first, queries);
      const int64_t end = std::min((part + 1) * plan.part_keys, sets.y_rows);
      for (int64_t key = part * plan.part_keys; key < end; key += block_keys) {
        const int64_t keys = std::min(block_keys, end - key);
        strips.LoadKeys(batch * sets.y_rows + key, keys);
        for (int64_t query = 0; query < queries; query += kTileRows) {
          for (int64_t r = 0, rows = strips.Compute(query); r < rows; ++r) {
            take(part, first + query + r, key, keys, strips, r);
          }
        }
      }
    }
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_POINT_TILES_INL_H_
