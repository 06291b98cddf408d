// Points, made ready for the tile loop.
#if defined(NORMOPS_CPU_PAIRS_POINTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_POINTS_INL_H_
#undef NORMOPS_CPU_PAIRS_POINTS_INL_H_
#else
#define NORMOPS_CPU_PAIRS_POINTS_INL_H_
#endif

#include <algorithm>
#include <cassert>

#include "cc/core/rescaled_distance.h"
#include "cc/cpu/base/scratch.h"
#include "cc/cpu/base/thread_pool.h"
#include "cc/cpu/pairs/row_sums-inl.h"
#include "cc/cpu/pairs/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A *panel* holds this many keys transposed, so that a SIMD vector has one coordinate of many keys.
template <class F>
constexpr int64_t kPanelKeys = 2 * kLanes<F>;

// An input tensor, as rows.
struct PointSource {
  DType dtype;
  const void* data;
  int64_t length;
  const int64_t* order = nullptr;  // if given, point i is row order[i]
};

// What a metric needs done to its points.
template <class F>
struct PointForm {
  bool unit_length = false;
  bool panels = false;
  const F* centre = nullptr;  // if given, the operands of the tile loop are relative to it
};

enum Role { kRowsOnly = 0, kQueries = 1, kKeys = 2, kQueriesAndKeys = 3 };

// Consecutive points of a source, in the compute type F.
template <class F>
class Points {
 public:
  Points(PointSource source, PointForm<F> form, Role role)
      : source_(source),
        length_(source.length),
        unit_length_(form.unit_length),
        copies_(unit_length_ || SizeOf(source.dtype) != sizeof(F) || source.order != nullptr),
        has_panels_(form.panels && (role & kKeys)),
        has_centred_rows_(form.centre != nullptr && (role & kQueries)),
        centre_(form.centre) {
    assert(SizeOf(ComputeType(source.dtype)) == sizeof(F));
  }

  void Load(Range points) {
    if (points.begin == first_ && points.size() == count_) return;
    Reserve(points);
    Prepare({0, count_});
  }

  // For points that all threads will share.
  void Load(Range points, const ThreadPool& pool, int threads) {
    Reserve(points);
    const Partition parts(count_, RoundUp((32 << 10) / (length_ + 1) + 1, kPanelKeys<F>),
                          kPanelKeys<F>);
    ParallelFor(pool, threads, parts.parts(), [&](int64_t part) { Prepare(parts[part]); });
  }

  int64_t first() const { return first_; }
  int64_t count() const { return count_; }

  // Past the end, all of these repeat the last point, as far as a tile may reach.
  const F* row(int64_t i) const { return rows_ + std::min(i, count_ - 1) * length_; }
  const F* query_operand(int64_t i) const {
    return has_centred_rows_ ? centred_.data() + std::min(i, count_ - 1) * length_ : row(i);
  }
  const F* panel(int64_t first_key) const {
    assert(has_panels_ && first_key % kPanelKeys<F> == 0);
    return panels_.data() + first_key * length_;
  }
  // The squared distances from the centre.
  const F* centred_squares() const { return centred_squares_.data(); }
  // With unit length: 0 for a zero vector, NaN for one that is not finite, and otherwise 1.
  const F* unit_lengths() const { return unit_lengths_.data(); }

  // With unit length: turns the gradient of row i into that of the point as it was given.
  void ThroughNormalization(int64_t i, F* gradient) const {
    const Tag<F> d;
    const Vec<F> projection = hn::Set(d, RowSum<Product>(gradient, row(i), length_));
    const Vec<F> inverse = hn::Set(d, directions_[i].inverse),
                 unit = hn::Set(d, directions_[i].unit);
    ForEachVec<F>(0, length_, [&](auto at, int64_t) HWY_ATTR {
      const Vec<F> across = hn::NegMulAdd(at.Load(row(i)), projection, at.Load(gradient));
      at.Store(hn::Mul(hn::Mul(across, inverse), unit), gradient);
    });
  }

 private:
  void Reserve(Range points) {
    assert(points.size() > 0);
    first_ = points.begin;
    count_ = points.size();
    const int64_t padded = count_ + 2 * kMaxLanes;
    if (copies_) copy_.resize(count_ * length_);
    if (has_centred_rows_) centred_.resize(count_ * length_);
    if (has_panels_) panels_.resize(RoundUp(count_, kPanelKeys<F>) * length_);
    if (centre_ != nullptr) centred_squares_.resize(padded);
    if (unit_length_) unit_lengths_.resize(padded), directions_.resize(count_);
    rows_ = copies_ ? copy_.data() : static_cast<const F*>(source_.data) + first_ * length_;
  }

  // A panel's worth at a time, so that each step finds the rows in cache.
  HWY_NOINLINE void Prepare(Range range) {
    for (int64_t begin = range.begin; begin < range.end; begin += kPanelKeys<F>) {
      const int64_t end = std::min(begin + kPanelKeys<F>, range.end);
      if (copies_) Copy({begin, end});
      for (int64_t i = begin; unit_length_ && i < end; ++i) Normalize(i);
      for (int64_t i = begin; centre_ != nullptr && i < end; ++i) Centre(i);
      if (has_panels_) centre_ ? FillPanel<true>(begin) : FillPanel<false>(begin);
    }
    if (range.end < count_) return;
    for (Scratch<F>* values : {&centred_squares_, &unit_lengths_}) {
      if (!values->empty()) {
        std::fill(values->begin() + count_, values->end(), (*values)[count_ - 1]);
      }
    }
  }

  void Copy(Range range) {
    VisitType(source_.dtype, [&](auto stored) HWY_ATTR {
      using T = decltype(stored);
      if constexpr (std::is_same_v<Compute<T>, F>) {
        const int64_t run = source_.order ? 1 : range.size();
        for (int64_t i = range.begin; i < range.end; i += run) {
          const int64_t from = source_.order ? source_.order[first_ + i] : first_ + i;
          Convert(static_cast<const T*>(source_.data) + from * length_, run * length_,
                  copy_.data() + i * length_);
        }
      }
    });
  }

  void Normalize(int64_t i) {
    F* const values = copy_.data() + i * length_;
    const F square = RowSum<Product>(values, values, length_);
    Direction<F> direction{1, 1 / std::sqrt(square), square, false};
    if (square == 0 && RowIsZero(values, length_)) {  // which is common, and needs no rescaling
      direction.inverse = 0;
    } else if (OutOfRange(square, MinTrustedSquare<F>(length_))) {
      direction = RescaledDirection<F>(Strided<F>{values, 1}, length_, 0);
    }
    const Vec<F> unit = hn::Set(Tag<F>(), direction.unit);
    const Vec<F> inverse = hn::Set(Tag<F>(), direction.inverse);
    ForEachVec<F>(0, length_, [&](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Mul(hn::Mul(at.Load(values), unit), inverse), values);
    });
    directions_[i] = direction;
    unit_lengths_[i] = std::isfinite(direction.square) ? direction.square > 0 : NAN;
  }

  void Centre(int64_t i) {
    const F* const values = row(i);
    centred_squares_[i] = RowSum<SquaredDifference>(values, centre_, length_);
    if (!has_centred_rows_) return;
    F* const centred = centred_.data() + i * length_;
    ForEachVec<F>(0, length_, [&, centre = centre_](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Sub(at.Load(values), at.Load(centre)), centred);
    });
  }

  template <bool kCentred>
  void FillPanel(int64_t first) {
    const hn::Full128<F> d;
    constexpr int64_t kSide = hn::MaxLanes(d), kWidth = kPanelKeys<F>;
    constexpr int64_t kChunk = 64;  // coordinates at a time, so that the panel is written in cache
    F* HWY_RESTRICT const to = panels_.data() + first * length_;
    const F* const centre = centre_;
    const int64_t whole = length_ - length_ % kSide;
    for (int64_t begin = 0; begin < whole; begin += kChunk) {
      for (int64_t i = 0; i < kWidth; i += kSide) {
        const F* from[kSide];
        HWY_UNROLL(4)
        for (int r = 0; r < kSide; ++r) from[r] = row(first + i + r);
        for (int64_t c = begin; c < std::min(begin + kChunk, whole); c += kSide) {
          TransposeSquare<F>(
              [&](int r) HWY_ATTR {
                const auto values = hn::LoadU(d, from[r] + c);
                return kCentred ? hn::Sub(values, hn::LoadU(d, centre + c)) : values;
              },
              [&](int column, auto v)
                  HWY_ATTR { hn::StoreU(v, d, to + (c + column) * kWidth + i); });
        }
      }
    }
    for (int64_t c = whole; c < length_; ++c) {
      for (int64_t i = 0; i < kWidth; ++i) {
        to[c * kWidth + i] = kCentred ? row(first + i)[c] - centre[c] : row(first + i)[c];
      }
    }
  }

  const PointSource source_;
  const int64_t length_;
  const bool unit_length_, copies_, has_panels_, has_centred_rows_;
  const F* const centre_;
  int64_t first_ = 0, count_ = 0;
  const F* rows_ = nullptr;
  Scratch<F> copy_, centred_, panels_, centred_squares_, unit_lengths_;
  Scratch<Direction<F>> directions_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_POINTS_INL_H_
