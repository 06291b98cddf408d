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
        strip_(kTileRows * width_) {}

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

  // Computes the strip of the loaded queries from `query` on, and returns how many rows it has.
  HWY_NOINLINE int64_t Compute(int64_t query) {
    const int64_t rows = std::min<int64_t>(kTileRows, queries_.count() - query);
    for (int64_t r = 0; by_rows_ && r < rows; ++r) {
      for (int64_t key = 0; key < keys_.count(); ++key) {
        row(r)[key] = SumOfSquares<true>(queries_.row(query + r), keys_.row(key), length_);
      }
    }
    for (int64_t key = 0; !by_rows_ && key < keys_.count(); key += kPanel) {
      expands_ ? Expand(query, key) : Tile<false>(query, key, row(0) + key, width_);
    }
    for (int64_t r = 0; r < rows; ++r) {
      if (sets_.metric == Metric::kEuclidean) TakeRoots(query + r, row(r));
      if (sets_.metric == Metric::kCosine) Halve(query + r, row(r));
    }
    return rows;
  }

  // Padded to whole SIMD vectors.
  F* row(int64_t r) { return strip_.data() + r * width_; }

 private:
  // A tile of dot products, or of squared distances.
  template <bool kDot>
  HWY_NOINLINE void Tile(int64_t query, int64_t key, F* HWY_RESTRICT out, int64_t stride) const {
    const F* rows[kTileRows];
    HWY_UNROLL(6)
    for (int r = 0; r < kTileRows; ++r) rows[r] = queries_.row(query + r);
    const F* const panel = panels_.get() + key * length_;
    int64_t c = 0;
    do {
      const bool first = c == 0;
      auto sums = Vecs<F, 2 * kTileRows>::Zero();
      for (const int64_t end = std::min(c + kRun, length_); c < end; ++c) {
        const Vec<F> left = hn::Load(d, panel + c * kPanel),
                     right = hn::Load(d, panel + c * kPanel + L);
        HWY_UNROLL(6)
        for (int r = 0; r < kTileRows; ++r) {
          const Vec<F> x = hn::Set(d, rows[r][c]);
          sums[2 * r] = AddTerm<kDot>(x, left, sums[2 * r]);
          sums[2 * r + 1] = AddTerm<kDot>(x, right, sums[2 * r + 1]);
        }
      }
      HWY_UNROLL(12)
      for (int i = 0; i < 2 * kTileRows; ++i) {
        F* const to = out + i / 2 * stride + i % 2 * L;
        Store(first ? sums[i] : hn::Add(sums[i], Load(to)), to);
      }
    } while (c < length_);
  }

  template <bool kDot>
  HWY_INLINE static Vec<F> AddTerm(Vec<F> x, Vec<F> y, Vec<F> sum) {
    return kDot ? hn::MulAdd(x, y, sum) : hn::MulAdd(hn::Sub(x, y), hn::Sub(x, y), sum);
  }

  HWY_INLINE void Expand(int64_t query, int64_t key) {
    F* const out = row(0) + key;
    const int64_t width = width_;
    Tile<true>(query, key, out, width);
    const F *const x_squares = queries_.squares() + query, *const y_squares = keys_.squares() + key;
    const Vec<F> share = hn::Set(d, least_share_), least = hn::Set(d, least_square_);
    // Doubtful entries are marked by a negative value. A sum that overflows gives NaN below.
    Vec<F> marks = hn::Zero(d);
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kTileRows; ++i) {
      F* const at = out + i / 2 * width + i % 2 * L;
      const Vec<F> both = hn::Add(hn::Set(d, x_squares[i / 2]), Load(y_squares + i % 2 * L));
      const Vec<F> square = hn::NegMulAdd(hn::Set(d, 2), Load(at), both);
      const auto sure = hn::Ge(hn::NegMulAdd(share, both, square), least);
      const Vec<F> kept = hn::IfThenElse(sure, square, hn::Set(d, -1));
      marks = hn::Or(marks, kept);
      Store(kept, at);
    }
    if (hn::AllFalse(d, hn::IsNegative(marks))) return;
    F exact[kTileRows * kPanel];
    Tile<false>(query, key, exact, kPanel);
    for (int i = 0; i < 2 * kTileRows; ++i) {
      F* const at = out + i / 2 * width + i % 2 * L;
      Store(hn::IfNegativeThenElse(Load(at), Load(exact + i * L), Load(at)), at);
    }
  }

  HWY_INLINE void TakeRoots(int64_t query, F* values) const {
    const Vec<F> least = hn::Set(d, least_square_),
                 most = hn::Set(d, std::numeric_limits<F>::max());
    for (int64_t key = 0, count = keys_.count(); key < count; key += L) {
      const Vec<F> squares = Load(values + key);
      if (HWY_LIKELY(hn::AllFalse(d, hn::Or(hn::Lt(squares, least), hn::Gt(squares, most))))) {
        Store(hn::Sqrt(squares), values + key);
      } else {
        TakeRootsCarefully(query, key, std::min(key + L, count), values);
      }
    }
  }

  HWY_NOINLINE void TakeRootsCarefully(int64_t query, int64_t begin, int64_t end, F* values) const {
    const F* const x = queries_.row(query);
    for (int64_t key = begin; key < end; ++key) {
      const F* const y = keys_.row(key);
      if (!OutOfRange(values[key], least_square_)) {
        values[key] = std::sqrt(values[key]);
      } else if (std::memcmp(x, y, length_ * sizeof(F)) != 0) {
        values[key] = RescaledDistance(Strided<F>{x, 1}, Strided<F>{y, 1}, length_);
      }
    }
  }

  // A zero vector is at distance 1 from everything, except from a NaN.
  HWY_INLINE void Halve(int64_t query, F* values) const {
    const Vec<F> x_square = hn::Set(d, queries_.squares()[query]), two = hn::Set(d, 2);
    for (int64_t key = 0, count = keys_.count(); key < count; key += L) {
      const Vec<F> half = hn::Mul(Load(values + key), hn::Set(d, 0.5));
      const auto zero = hn::Eq(hn::Mul(x_square, Load(keys_.squares() + key)), hn::Zero(d));
      const Vec<F> capped = hn::IfThenElse(hn::Gt(half, two), two, half);
      Store(hn::IfThenElse(zero, hn::Set(d, 1), capped), values + key);
    }
  }

  const PointSets& sets_;
  const int64_t length_, width_;
  const bool by_rows_, expands_;
  const F least_square_, least_share_;
  Points<F> queries_, keys_;
  hwy::AlignedFreeUniquePtr<F[]> panels_;
  std::vector<F> strip_;
};

// A task is one block of queries against one part of the keys. No distance depends on this.
template <class F>
struct PointPlan {
  PointPlan(const PointSets& sets, int64_t least_part, int pool_threads) {
    const double work = 1.0 * sets.batch * sets.x_rows * sets.y_rows * (sets.length + 8);
    threads = std::clamp<double>(work / (256 << 10), 1, pool_threads);
    // Each block transposes the keys anew, so blocks are large, and the keys are split first.
    query_block = std::clamp<int64_t>((256 << 10) / (sets.length + 1), 256, 1024);
    const int64_t block_keys = Strips<F>::BlockKeys(sets);
    const int64_t wanted = CeilDiv(8 * threads, sets.batch * CeilDiv(sets.x_rows, query_block));
    part_keys = RoundUp(std::max(CeilDiv(sets.y_rows, wanted), least_part), block_keys);
    parts = CeilDiv(sets.y_rows, part_keys);
    const int64_t blocks =
        std::max(CeilDiv(sets.x_rows, query_block), CeilDiv(threads, sets.batch * parts));
    query_block = RoundUp(CeilDiv(sets.x_rows, blocks), kTileRows);
  }

  int threads;
  int64_t query_block, part_keys, parts;
};

// Calls take(part, query, first key, distances, count) for runs of distances. Queries are numbered
// through the whole batch, and each sees the keys of a part in ascending order on one thread.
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
            take(part, first + query + r, key, strips.row(r), keys);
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
