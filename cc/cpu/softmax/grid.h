// Note [Squares, cells and blocks]
//
// A softmax works on *squares* of up to kSide queries and kSide keys, each of which stays in cache
// from one step to the next. It has sums along both sides, and none may depend on the threads. So
// the keys are cut into fixed *groups* and the queries into fixed *bands*. A task is a *cell*: one
// band against one group. It has its own part of each sum, and the parts are added in order.
//
// A *block* is as many bands as are worked on at once. A query's sums are complete when its block
// is done. So a cross-entropy can keep the exponentials of just one block, and make the gradients
// from them at once, which takes three matrix products where a second sweep would take four.
#ifndef NORMOPS_CPU_SOFTMAX_GRID_H_
#define NORMOPS_CPU_SOFTMAX_GRID_H_

#include <algorithm>
#include <cassert>
#include <cstdint>

#include "cc/core/softmax_args.h"
#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/thread_pool.h"

namespace normops::cpu {

// It holds whole SIMD vectors, and whole tiles of rows.
inline constexpr int64_t kSide = 96;

// Piece `index` of [0, count), when that is cut at the multiples of kSide.
inline Range SideOf(int64_t index, int64_t count) {
  return {index * kSide, std::min((index + 1) * kSide, count)};
}

// A square's values are stored key by key, so the lanes of a SIMD vector run along the queries.
struct Square {
  int64_t stride() const { return RoundUp(queries.size(), kMaxLanes); }

  Range queries, keys;
  int64_t slot;  // the number of its queries' piece, within the block
  int64_t band, group;
};

class Grid {
 public:
  Grid(const SoftmaxPairs& pairs, const ThreadPool& pool)
      : pool_(pool),
        queries_(pairs.x_rows),
        keys_(pairs.y_rows),
        query_pieces_(CeilDiv(queries_, kSide)),
        key_pieces_(CeilDiv(keys_, kSide)),
        threads_(ThreadsForPairs(1.0 * queries_ * keys_, pairs.length, pool)) {
    assert(queries_ > 0 && keys_ > 0);
    // Each cell's parts of the gradients must be added up, so cells are large and about square.
    const double size = 1.0 * queries_ * keys_;
    const int64_t cells = std::clamp<double>(
        std::max(size / (128 << 10), std::min(size / (16 << 10), 4.0)), 1, kManyThreads);
    bands_ = std::min(CeilDiv(cells, std::clamp<int64_t>(keys_ / 512, 1, cells)), query_pieces_);
    groups_ = std::min(CeilDiv(cells, bands_), key_pieces_);
    // A taller band reads the keys less often, and a shorter one keeps fewer exponentials.
    const int64_t affordable = (256 << 20) / (sizeof(float) * kSide * keys_ * bands_);
    const int64_t band_pieces =
        std::clamp<int64_t>(std::min(pairs.length / 64 + 2, affordable), 1, 6);
    blocks_ = std::min(CeilDiv(query_pieces_, bands_ * band_pieces), query_pieces_ / bands_);
  }

  int64_t blocks() const { return blocks_; }
  int64_t bands() const { return bands_; }  // in each block
  int64_t groups() const { return groups_; }
  int64_t key_pieces() const { return key_pieces_; }
  int64_t max_slots() const { return CeilDiv(query_pieces_, blocks_); }
  int64_t widest_stride() const { return std::min(kSide, RoundUp(queries_, kMaxLanes)); }

  // Calls visit(slot, queries) for each piece of the block's queries, in parallel.
  template <class Visitor>
  void ForEachSlot(int64_t block, const Visitor& visit) const {
    const int64_t first = FirstPiece(block, 0);
    ParallelFor(pool_, threads_, FirstPiece(block + 1, 0) - first,
                [&](int64_t slot) { visit(slot, SideOf(first + slot, queries_)); });
  }

  // Calls visit(piece) for each piece of [0, count), in parallel.
  template <class Visitor>
  void ForEachPiece(int64_t count, const Visitor& visit) const {
    ParallelFor(pool_, threads_, CeilDiv(count, kSide),
                [&](int64_t piece) { visit(SideOf(piece, count)); });
  }

  // Each thread makes one Worker(pass), and calls Run(square) on it for the squares of its cells.
  template <class Worker, class Pass>
  void ForEachSquare(int64_t block, Pass& pass) const {
    RunWorkers(pool_, threads_, groups_ * bands_, [&](TaskQueue& queue) {
      for (Worker worker(pass); !queue.empty(); queue.pop()) {
        const int64_t group = queue.front() / bands_, band = queue.front() % bands_;
        for (int64_t k = FirstKeyPiece(group); k < FirstKeyPiece(group + 1); ++k) {
          pool_.ThrowIfCancelled();
          for (int64_t q = FirstPiece(block, band); q < FirstPiece(block, band + 1); ++q) {
            worker.Run(Square{SideOf(q, queries_), SideOf(k, keys_), q - FirstPiece(block, 0), band,
                              group});
          }
        }
      }
    });
  }

  // Whether the square is the first to add to its part of its queries' sums, or of its keys'.
  bool StartsGroup(const Square& square) const {
    return square.keys.begin == FirstKeyPiece(square.group) * kSide;
  }
  bool StartsBand(const Square& square) const {
    return square.queries.begin == FirstPiece(0, square.band) * kSide;
  }

 private:
  int64_t FirstPiece(int64_t block, int64_t band) const {
    return query_pieces_ * (block * bands_ + band) / (blocks_ * bands_);
  }
  int64_t FirstKeyPiece(int64_t group) const { return key_pieces_ * group / groups_; }

  const ThreadPool& pool_;
  const int64_t queries_, keys_, query_pieces_, key_pieces_;
  const int threads_;
  int64_t bands_, groups_, blocks_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SOFTMAX_GRID_H_
