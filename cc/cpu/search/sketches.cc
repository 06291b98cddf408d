// Makes sketches and tests them, as sketches.h explains.

// As in screen.cc.
#ifdef NORMOPS_UNUSED_TARGETS
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS NORMOPS_UNUSED_TARGETS
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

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
    if (has_no_direction) {
      tail = kNoDirection.tail;
      return kNoDirection.norm;
    }
    tail.rest = length;
    tail.residual += error;
    return std::sqrt(norm * norm + double{tail.rest} * tail.rest);
  }

  double length;
  double error;  // of all of S; NaN if nothing can be said of the vector
  bool has_no_direction = false;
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
    if (square < 0x1p-60f) return RowIsZero(point, length) ? 0 : NAN;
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
    if (square == 0 && space_.form == CodeForm::kDirection) return {0, 0, true};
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
  KeyLanes(const uint8_t* panels, uint64_t first_key, int64_t width)
      : words_(panels + first_key / kPanelSketches * kPanelSketches * CodeBytes(width) +
               first_key % kPanelSketches * 4),
        width_(width) {}

  // Those of a later vector, where a vector is a whole panel.
  HWY_INLINE KeyLanes Next(int vectors) const {
    KeyLanes next = *this;
    next.words_ += vectors * kPanelSketches * (width_ + sizeof(CodeTail));
    return next;
  }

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

// A tile is some queries, whose quads are broadcast, against SIMD vectors of keys. With VNNI it
// needs many sums that do not wait for each other. Without, the quads of a chunk take up registers
// too.
constexpr bool kHasVnni = HWY_ARCH_X86 && kHasQuadProducts;
constexpr int kTileQueries = kHasVnni ? 4 : 8;
constexpr int kTileVectors = kHasVnni ? 4 : L == kPanelSketches ? 2 : 1;

// What it costs a large batch to put a survivor through the screen by itself, in pairs of the
// screen's tiles. The faster those multiply, the more it is.
double SurvivorCostInABatch() { return L == kPanelSketches ? 10 : 5; }

// Calls visit(q, v, product, keys) with the products of query q and vector v of the keys.
template <int kQueries, int kVectors, class Visitor>
HWY_INLINE void MultiplyTile(const SketchScreen& screen, int64_t query, const uint8_t* panels,
                             int64_t key, Visitor visit) {
  const int64_t width = screen.axes.width;
  const int8_t* const rows = &screen.rows[query * width];
  static_assert(kVectors == 1 || L == kPanelSketches);
  const KeyLanes keys(panels, key, width);
  Sums sums[kQueries * kVectors];
  HWY_UNROLL(16)
  for (int i = 0; i < kQueries * kVectors; ++i) {
    sums[i] = hn::Set(d32, screen.offsets[query + i / kVectors]);
  }
  constexpr int kQuads = kHasVnni && kVectors > 1 ? 1 : kChunkQuads;
  for (int64_t c = 0; c < width; c += 4 * kQuads) {
    KeyBytes quads[kVectors * kQuads];
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors * kQuads; ++i) {
      quads[i] = keys.Next(i / kQuads).Word(c + 4 * (i % kQuads));
      if (kQueries == 1) keys.PrefetchAhead(c + 4 * i);  // a batch has them in cache
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kQueries * kVectors; ++i) {
      const int8_t* const row = rows + i / kVectors * width + c;
      sums[i] = AddQuads<kQuads>(
          [&](int quad) HWY_ATTR { return quads[i % kVectors * kQuads + quad]; },
          [&](int quad) HWY_ATTR { return BroadcastQuad(query_bytes, row + 4 * quad); }, sums[i]);
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kQueries * kVectors; ++i) {
    visit(i / kVectors, i % kVectors, hn::ConvertTo(d, sums[i]), keys.Next(i % kVectors));
  }
}

// Calls visit(a tile's queries, its vectors, its first query, its first key) for all pairs, until
// go_on() is false. The first two are constants.
template <class Visitor, class GoOn>
HWY_INLINE bool ForEachTile(int64_t queries, Range keys, Visitor visit, GoOn go_on) {
  assert(keys.begin % L == 0);
  using std::integral_constant;
  const int64_t tiled_queries = queries - queries % kTileQueries;
  for (int64_t first = keys.begin; first < keys.end; first += kCachedKeys) {
    const int64_t end = RoundUp(std::min(first + kCachedKeys, keys.end), L);
    for (int64_t query = 0; query < tiled_queries; query += kTileQueries) {
      int64_t key = first;
      for (; key + kTileVectors * L <= end; key += kTileVectors * L) {
        visit(integral_constant<int, kTileQueries>(), integral_constant<int, kTileVectors>(), query,
              key);
      }
      for (; kTileVectors > 1 && key < end; key += L) {
        visit(integral_constant<int, kTileQueries>(), integral_constant<int, 1>(), query, key);
      }
    }
    int64_t query = tiled_queries;
    for (; kTileQueries > 4 && query + 4 <= queries; query += 4) {
      for (int64_t key = first; key < end; key += L) {
        visit(integral_constant<int, 4>(), integral_constant<int, 1>(), query, key);
      }
    }
    for (; query < queries; ++query) {
      for (int64_t key = first; key < end; key += L) {
        visit(integral_constant<int, 1>(), integral_constant<int, 1>(), query, key);
      }
    }
    if (!go_on()) return false;
  }
  return true;
}

HWY_INLINE auto Mismatches(const SketchScreen& screen, int64_t query, const int32_t* signatures) {
  const Sums differences =
      hn::Xor(hn::LoadU(d32, signatures), hn::Set(d32, screen.pattern_bits[query]));
  const Sums wrong = hn::And(differences, hn::Set(d32, screen.pattern_masks[query]));
  return hn::RebindMask(d, hn::Ne(wrong, hn::Zero(d32)));
}

// Some of a tile's pairs, with a bit for each. Bit 0 is that of `first`. The keys follow it, and
// after 2^row_shift of them the next query.
struct PairBits {
  HWY_INLINE Survivor TakeLowest() {
    const int bit = hwy::Num0BitsBelowLS1Bit_Nonzero64(bits), row = bit >> row_shift;
    bits &= bits - 1;
    return {uint16_t(first.query + row), uint16_t(first.key + bit - (row << row_shift))};
  }

  uint64_t bits;
  Survivor first;
  int row_shift;
};

// Appends the words of a tile that have a pair which is not ruled out. It takes no branch on that,
// since about half of them do.
template <int kQueries, int kVectors>
HWY_INLINE PairBits* TestTile(const SketchScreen& screen, int64_t query, const uint8_t* panels,
                              const int32_t* signatures, int64_t first_key, int64_t place,
                              PairBits* kept) {
  constexpr int kRowBits = kVectors * L, kWordQueries = std::min(64 / kRowBits, kQueries);
  const float *const a = &screen.a[query], *const b = &screen.b[query], *const c = &screen.c[query];
  const float* const rests = &screen.rests[query];
  uint64_t out[kQueries / kWordQueries] = {};
  const auto mark = [&](int q, int v, hn::Mask<Tag<float>> mask) HWY_ATTR {
    out[q / kWordQueries] |= hn::BitsFromMask(d, mask) << (q % kWordQueries * kRowBits + v * L);
  };
  const auto test = [&](int q, int v, Vec<float> product, KeyLanes keys) HWY_ATTR {
    Vec<float> reach = hn::Mul(hn::Set(d, b[q]), keys.Tail(offsetof(CodeTail, size)));
    reach = hn::MulAdd(hn::Set(d, a[q]), keys.Tail(offsetof(CodeTail, residual)), reach);
    reach = hn::MulAdd(hn::Set(d, rests[q]), keys.Tail(offsetof(CodeTail, rest)), reach);
    reach = hn::MulAdd(product, keys.Tail(offsetof(CodeTail, step)), reach);
    mark(q, v, hn::Lt(reach, hn::Set(d, c[q])));
  };
  MultiplyTile<kQueries, kVectors>(screen, query, panels, first_key + place, test);
  if (signatures != nullptr) {
    HWY_UNROLL(16)
    for (int i = 0; i < kQueries * kVectors; ++i) {
      const int q = i / kVectors, v = i % kVectors;
      mark(q, v, Mismatches(screen, query + q, signatures + place + v * L));
    }
  }
  HWY_UNROLL(4)
  for (int word = 0; word < kQueries / kWordQueries; ++word) {
    const uint64_t bits = ~out[word] & ~uint64_t{0} >> (64 - kWordQueries * kRowBits);
    *kept = {bits,
             {uint16_t(query + word * kWordQueries), uint16_t(place)},
             int(hwy::FloorLog2(kRowBits))};
    kept += bits != 0;
  }
  return kept;
}

HWY_FLATTEN bool RunSketches(const SketchScreen& screen, const uint8_t* panels,
                             const int32_t* signatures, Range keys, int64_t limit,
                             std::vector<Survivor>& survivors) {
  Scratch<PairBits> words(screen.count * (kCachedKeys / L) + 1);
  PairBits* kept = words.data();
  const auto test = [&](auto queries, auto vectors, int64_t query, int64_t key) HWY_ATTR {
    kept = TestTile<queries, vectors>(screen, query, panels, signatures, keys.begin,
                                      key - keys.begin, kept);
  };
  // Each round takes one pair from every word that is left. A loop over one word's pairs would end
  // where the processor cannot foresee it.
  const auto list_survivors = [&]() HWY_ATTR {
    while (kept > words.data()) {
      const PairBits* const end = std::exchange(kept, words.data());
      const size_t listed = survivors.size();
      survivors.resize(listed + (end - kept));
      Survivor* next = &survivors[listed];
      for (const PairBits* from = words.data(); from < end; ++from) {
        PairBits word = *from;
        const Survivor pair = word.TakeLowest();
        *next = pair;
        next += pair.key < keys.size();
        *kept = word;
        kept += word.bits != 0;
      }
      survivors.resize(next - survivors.data());
    }
    return static_cast<int64_t>(survivors.size()) <= limit;
  };
  return ForEachTile(screen.count, keys, test, list_survivors);
}

HWY_FLATTEN void NominateKeys(const SketchScreen& screen, const uint8_t* panels,
                              const int32_t* signatures, Range keys, Nominees& nominees) {
  const auto nominate = [&](auto queries, auto vectors, int64_t query, int64_t key) HWY_ATTR {
    const auto offer = [&](int q, int v, Vec<float> product, KeyLanes lanes) HWY_ATTR {
      const int64_t first = key + v * L;
      const int64_t place = nominees.PlaceOf(query + q, first);
      // The rests are taken as orthogonal. The residual only brings in its NaN, if it has one.
      Vec<float> score = hn::Mul(hn::Zero(d), lanes.Tail(offsetof(CodeTail, residual)));
      score =
          hn::MulAdd(hn::Set(d, screen.b[query + q]), lanes.Tail(offsetof(CodeTail, size)), score);
      score = hn::MulAdd(product, lanes.Tail(offsetof(CodeTail, step)), score);
      const Vec<float> best = hn::Load(d, &nominees.scores[place]);
      auto is_better = hn::Gt(score, best);
      if (signatures != nullptr) {
        is_better =
            hn::AndNot(Mismatches(screen, query + q, signatures + first - keys.begin), is_better);
      }
      hn::Store(hn::IfThenElse(is_better, score, best), d, &nominees.scores[place]);
      int32_t* const rounds = &nominees.rounds[place];
      const Sums round = hn::Set(d32, first >> nominees.place_bits);
      hn::Store(hn::IfThenElse(hn::RebindMask(d32, is_better), round, hn::Load(d32, rounds)), d32,
                rounds);
    };
    MultiplyTile<queries, vectors>(screen, query, panels, key, offer);
  };
  ForEachTile(screen.count, keys, nominate, [] { return true; });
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

HWY_EXPORT(NominateKeys);
void SketchScreen::Nominate(const uint8_t* panels, const int32_t* signatures, Range keys,
                            Nominees& nominees) const {
  assert(keys.size() % kPanelSketches == 0);
  HWY_DYNAMIC_DISPATCH(NominateKeys)(*this, panels, signatures, keys, nominees);
}

HWY_EXPORT(SurvivorCostInABatch);
// Python weighs the widths by it.
extern "C" double tf_normops_survivor_cost() {
  return HWY_DYNAMIC_DISPATCH(SurvivorCostInABatch)();
}

double SketchScreen::MaxSurvivingShare() const {
  // In the time that Screen::Run takes for one pair. For few queries that has no tiles either, and
  // a survivor costs more only because its codes lie apart from the others'.
  if (count <= Screen::kFewQueries)
    return (1 - 1.0 * axes.width / space.length) / (1.5 + count / 2.0);
  // The screen's tiles take as long with some lanes empty.
  const double filled = 1.0 * count / RoundUp(count, Screen::kPanelQueries);
  const double own_cost = filled * (axes.width + 2 * sizeof(CodeTail)) / space.length;
  // In a small batch, few survivors find their key's codes in cache.
  const double survivor_cost = tf_normops_survivor_cost() * (count < 128 ? 1.5 : 1);
  return (1 - own_cost) / std::max(filled * survivor_cost, 4.0);
}

}  // namespace normops::cpu
#endif
