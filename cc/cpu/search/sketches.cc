// Makes sketches and tests them, as sketches.h explains.

// As in screen.cc.
#ifdef NORMOPS_UNUSED_TARGETS
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS NORMOPS_UNUSED_TARGETS
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cc/cpu/search/sketches.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/search/sketches.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/pairs/row_sums-inl.h"
#include "cc/cpu/search/byte_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A vector's S, but for its projections.
struct Rest {
  // Turns the tail of the projections' codes, and their norm, into the sketch's. Returns its norm.
  double AddTo(CodeTail& tail, double norm) const {
    tail.rest = length;
    tail.residual += error;
    return std::sqrt(norm * norm + double{tail.rest} * tail.rest);
  }

  double length;
  double error;  // of all of S; NaN if nothing can be said of the vector
};

// Projects a few points at a time, with a chunk of the axes in registers.
class Projector {
  static constexpr int kVectors = kCodeChunk / L;
  static constexpr int kPoints = 8 / kVectors;
  static constexpr int64_t kChainLength = 64;

 public:
  Projector(const CodeSpace& space, const Axes& axes)
      : space_(space),
        axes_(axes),
        delta_((kChainLength + CeilDiv(space.length, kChainLength) + 2) * 0x1p-24 *
                   std::sqrt(axes.width) +
               2e-5),
        points_(kPoints * space.length, 0),
        projections_(kPoints * axes.width),
        origin_(axes.width) {}

  // For the projections, which are not to be centred or normalised again.
  Encoder encoder() const { return Encoder({CodeForm::kProduct, axes_.width, origin_.data()}); }

  // Calls visit(i, projections, rest) for each point.
  template <class Visitor>
  void ForEach(const float* points, int64_t count, Visitor visit) {
    for (int64_t first = 0; first < count; first += kPoints) {
      const int64_t taken = std::min<int64_t>(kPoints, count - first);
      double squares[kPoints];
      for (int64_t i = 0; i < taken; ++i) {
        squares[i] = Prepare(points + (first + i) * space_.length, &points_[i * space_.length]);
      }
      std::fill(projections_.begin(), projections_.end(), 0.0f);
      for (int64_t c = 0; c < space_.length; c += kChainLength) {
        const Range chain{c, std::min(c + kChainLength, space_.length)};
        for (int64_t axis = 0; axis < axes_.width; axis += kCodeChunk) AddChain(chain, axis);
      }
      for (int64_t i = 0; i < taken; ++i) {
        const float* const projections = &projections_[i * axes_.width];
        visit(first + i, projections, RestOf(squares[i], projections));
      }
    }
  }

 private:
  // Centres or normalises a point. Returns its square, or NaN if the test might overflow on it.
  double Prepare(const float* point, float* to) const {
    const int64_t length = space_.length;
    ForEachVec<float>(0, length, [&](auto at, int64_t) HWY_ATTR {
      at.Store(hn::Sub(at.Load(point), at.Load(space_.centre)), to);
    });
    const float square = RowSum<Product>(to, to, length);
    if (!(square <= 0x1p60f)) return NAN;
    if (space_.form != CodeForm::kDirection) return square;
    if (square < 0x1p-60f) return NAN;
    const Vec<float> inverse = hn::Set(d, 1 / std::sqrt(square));
    ForEachVec<float>(
        0, length, [&](auto at, int64_t) HWY_ATTR { at.Store(hn::Mul(at.Load(to), inverse), to); });
    return 1;
  }

  // Adds what some coordinates give to the projections on a chunk of the axes. Meanwhile it asks
  // for the next rows of the axes, which for a single query come from memory.
  void AddChain(Range coordinates, int64_t axis) {
    using Tile = Vecs<float, kPoints * kVectors>;
    const int64_t length = space_.length, columns = axes_.columns;
    const float* const matrix = axes_.matrix + axis;
    const float* const points = points_.data();
    Tile sums = Tile::Zero();
    for (int64_t c = coordinates.begin; c < coordinates.end; ++c) {
      Prefetch(matrix, (c + kChainLength) * columns);
      sums = Tile::Of([&](int i) HWY_ATTR {
        const Vec<float> coordinate = hn::Set(d, points[i / kVectors * length + c]);
        return hn::MulAdd(coordinate, Load(matrix + c * columns + i % kVectors * L), sums[i]);
      });
    }
    HWY_UNROLL(8)
    for (int i = 0; i < Tile::kSize; ++i) {
      float* const total = &projections_[i / kVectors * axes_.width + axis + i % kVectors * L];
      Store(hn::Add(Load(total), sums[i]), total);
    }
  }

  Rest RestOf(double square, const float* projections) const {
    const double projected = RowSum<Product>(projections, projections, axes_.width);
    const double length = std::sqrt(std::max(square - projected, 0.0));
    // The last term is for squares that have underflowed.
    const double square_error = (2 * delta_ + 1e-5) * square + 0x1p-100;
    const double length_error = square_error / std::max(length, std::sqrt(square_error));
    return {length, delta_ * std::sqrt(square) + length_error};
  }

  const CodeSpace space_;
  const Axes axes_;
  const double delta_;
  std::vector<float> points_, projections_, origin_;
};

void SketchKeyRows(const CodeSpace& space, const Axes& axes, const float* keys, int64_t count,
                   uint8_t* rows) {
  Projector projector(space, axes);
  const Encoder encoder = projector.encoder();
  projector.ForEach(keys, count, [&](int64_t i, const float* projections, Rest rest) HWY_ATTR {
    uint8_t* const row = rows + i * CodeBytes(axes.width);
    auto [tail, projected_norm] = encoder.Encode(projections, encoder.Peak(projections), row);
    const double norm = rest.AddTo(tail, projected_norm);
    tail.size = TailSize(space.form, norm, tail.residual);
    std::memcpy(row + axes.width, &tail, sizeof(tail));
  });
}

void SketchQueries(SketchScreen& screen, const float* queries) {
  Projector projector(screen.space, screen.axes);
  const Encoder encoder = projector.encoder();
  projector.ForEach(queries, screen.count,
                    [&](int64_t i, const float* projections, Rest rest) HWY_ATTR {
                      EncodeQuery(encoder, projections, kChunkQuads, i, screen);
                      CodeTail& tail = screen.tails[i];
                      tail.size = rest.AddTo(tail, tail.size);
                      screen.rests[i] = tail.rest / tail.step;
                    });
}

// The sketches of a SIMD vector of keys.
class KeyLanes {
 public:
  static constexpr int64_t kWordBytes = 4 * kPanelSketches;

  KeyLanes(const uint8_t* panels, int64_t first_key, int64_t width)
      : words_(panels + first_key / kPanelSketches * kPanelSketches * CodeBytes(width) +
               first_key % kPanelSketches * 4),
        width_(width) {}

  // The four bytes of each from this one on.
  HWY_INLINE KeyBytes Word(int64_t byte) const {
    return hn::LoadU(key_bytes, words_ + byte * kPanelSketches);
  }
  HWY_INLINE Vec<float> Tail(size_t member) const { return hn::BitCast(d, Word(width_ + member)); }
  HWY_INLINE void PrefetchAhead(int64_t byte) const {
    Prefetch(words_, byte * kPanelSketches + 2048);
  }

 private:
  const uint8_t* words_;
  int64_t width_;
};

// So many queries' bits for a vector of keys fill a word.
constexpr int kTileQueries = std::min<int>(8, 64 / L);

// Returns bit q * L + lane for each pair that is not ruled out.
template <int kQueries>
HWY_INLINE uint64_t TestTile(const SketchScreen& screen, int64_t query, KeyLanes keys,
                             const int32_t* signatures) {
  const int64_t width = screen.axes.width;
  const int8_t* const rows = &screen.rows[query * width];
  Sums sums[kQueries];
  HWY_UNROLL(8)
  for (int q = 0; q < kQueries; ++q) sums[q] = hn::Set(d32, screen.offsets[query + q]);
  for (int64_t c = 0; c < width; c += kCodeChunk) {
    KeyBytes quads[kChunkQuads];
    HWY_UNROLL(4)
    for (int i = 0; i < kChunkQuads; ++i) {
      quads[i] = keys.Word(c + 4 * i);
      if (kQueries == 1) keys.PrefetchAhead(c + 4 * i);  // a batch has them in cache
    }
    HWY_UNROLL(8)
    for (int q = 0; q < kQueries; ++q) {
      sums[q] = AddChunk(
          [&](int i) HWY_ATTR { return quads[i]; },
          [&](int i) HWY_ATTR { return BroadcastQuad(query_bytes, rows + q * width + c + 4 * i); },
          sums[q]);
    }
  }
  const Vec<float> step = keys.Tail(offsetof(CodeTail, step));
  const Vec<float> residual = keys.Tail(offsetof(CodeTail, residual));
  const Vec<float> size = keys.Tail(offsetof(CodeTail, size));
  const Vec<float> rest = keys.Tail(offsetof(CodeTail, rest));
  uint64_t out = 0;
  HWY_UNROLL(8)
  for (int q = 0; q < kQueries; ++q) {
    Vec<float> reach = hn::Mul(hn::Set(d, screen.b[query + q]), size);
    reach = hn::MulAdd(hn::Set(d, screen.a[query + q]), residual, reach);
    reach = hn::MulAdd(hn::Set(d, screen.rests[query + q]), rest, reach);
    reach = hn::MulAdd(hn::ConvertTo(d, sums[q]), step, reach);
    out |= hn::BitsFromMask(d, hn::Lt(reach, hn::Set(d, screen.c[query + q]))) << q * L;
  }
  for (int q = 0; signatures && q < kQueries; ++q) {
    const Sums differences =
        hn::Xor(hn::LoadU(d32, signatures), hn::Set(d32, screen.pattern_bits[query + q]));
    const Sums wrong = hn::And(differences, hn::Set(d32, screen.pattern_masks[query + q]));
    out |= hn::BitsFromMask(d32, hn::Ne(wrong, hn::Zero(d32))) << q * L;
  }
  return ~out & ~uint64_t{0} >> (64 - kQueries * L);
}

template <int kQueries>
HWY_NOINLINE void TestKeys(const SketchScreen& screen, int64_t query, const uint8_t* panels,
                           const int32_t* signatures, Range keys,
                           std::vector<Survivor>& survivors) {
  for (int64_t first = 0; first < keys.size(); first += L) {
    const KeyLanes lanes(panels, keys.begin + first, screen.axes.width);
    uint64_t kept =
        TestTile<kQueries>(screen, query, lanes, signatures ? signatures + first : nullptr);
    for (; kept != 0; kept &= kept - 1) {
      const size_t bit = hwy::Num0BitsBelowLS1Bit_Nonzero64(kept);
      const int64_t key = first + bit % L;
      if (key < keys.size()) survivors.push_back({uint16_t(query + bit / L), uint16_t(key)});
    }
  }
}

bool RunSketches(const SketchScreen& screen, const uint8_t* panels, const int32_t* signatures,
                 Range keys, int64_t limit, std::vector<Survivor>& survivors) {
  assert(keys.begin % L == 0);
  for (int64_t query = 0; query < screen.count;) {
    if (query + kTileQueries <= screen.count) {
      TestKeys<kTileQueries>(screen, query, panels, signatures, keys, survivors);
      query += kTileQueries;
    } else {
      TestKeys<1>(screen, query++, panels, signatures, keys, survivors);
    }
    if (static_cast<int64_t>(survivors.size()) > limit) return false;
  }
  return true;
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(SketchKeyRows);
void SketchKeys(const CodeSpace& space, const Axes& axes, const float* keys, int64_t count,
                uint8_t* rows) {
  assert(axes.Fit(space.length));
  HWY_DYNAMIC_DISPATCH(SketchKeyRows)(space, axes, keys, count, rows);
}

HWY_EXPORT(SketchQueries);
void SketchScreen::Load(const float* queries, int64_t query_count) {
  assert(axes.Fit(space.length));
  count = query_count;
  Reset(count);
  rows.resize(count * axes.width);
  rests.resize(count);
  HWY_DYNAMIC_DISPATCH(SketchQueries)(*this, queries);
}

HWY_EXPORT(RunSketches);
bool SketchScreen::Run(const uint8_t* panels, const int32_t* signatures, Range keys, int64_t limit,
                       std::vector<Survivor>& survivors) const {
  assert(keys.size() <= std::numeric_limits<uint16_t>::max());
  survivors.clear();
  return HWY_DYNAMIC_DISPATCH(RunSketches)(*this, panels, signatures, keys, limit, survivors);
}

double SketchScreen::MaxSurvivingShare() const {
  // In the time that Screen::Run takes for one coordinate of one pair. For few queries that has no
  // tiles either, and a survivor costs more only because its codes lie apart from the others'.
  const double length = space.length;
  const double survivor_cost = count <= Screen::kFewQueries ? 2 * length : 3 * length + 600;
  return (length - axes.width) / survivor_cost;
}

}  // namespace normops::cpu
#endif
