// The k nearest of the keys seen so far.
#ifndef NORMOPS_CORE_NEAREST_H_
#define NORMOPS_CORE_NEAREST_H_

#include <limits>

#include "cc/core/pair_args.h"

namespace normops {

// A heap with the worst on top, kept in the arrays that will be the result. Its order is total (by
// distance, NaN last, then by index), so the result does not depend on the order of the offers.
template <class F>
struct Nearest {
  // Fills it with places that any key beats.
  NORMOPS_HOST_DEVICE void Clear() const {
    for (int64_t i = 0; i < k; ++i) {
      distances[i] = std::numeric_limits<F>::quiet_NaN();
      indices[i] = kNoKey;
    }
  }

  // A key at this distance or beyond can only get in by a lower index. NaN until the heap is full.
  NORMOPS_HOST_DEVICE F bound() const { return distances[0]; }

  NORMOPS_HOST_DEVICE bool Admits(F distance, int64_t index) const {
    return Before(distance, index, distances[0], indices[0]);
  }

  NORMOPS_HOST_DEVICE void Offer(F distance, int64_t index) const {
    if (Admits(distance, index)) Replace(0, distance, index, k);
  }

  // The same, for a heap that holds at most one key of each of these ids.
  void OfferDistinct(F distance, int64_t index, const int64_t* ids) const {
    if (!Admits(distance, index)) return;
    int64_t rival = 0;  // the key of the same id, or else the worst
    for (int64_t i = 0; i < k; ++i) {
      if (indices[i] != kNoKey && ids[indices[i]] == ids[index]) rival = i;
    }
    if (Before(distance, index, distances[rival], indices[rival]))
      Replace(rival, distance, index, k);
  }

  NORMOPS_HOST_DEVICE void Merge(const Nearest& other) const {
    for (int64_t i = 0; i < k; ++i) Offer(other.distances[i], other.indices[i]);
  }

  // Nearest first. It is no heap afterwards.
  NORMOPS_HOST_DEVICE void Sort() const {
    for (int64_t last = k - 1; last > 0; --last) {
      const F distance = distances[last];
      const int64_t index = indices[last];
      Move(0, last);
      Replace(0, distance, index, last);
    }
  }

  F* distances;
  int64_t* indices;
  int64_t k;

 private:
  static constexpr int64_t kNoKey = std::numeric_limits<int64_t>::max();

  NORMOPS_HOST_DEVICE static bool Before(F a, int64_t i, F b, int64_t j) {
    if (a < b || b < a) return a < b;
    return (a != a) == (b != b) ? i < j : b != b;
  }

  NORMOPS_HOST_DEVICE void Move(int64_t from, int64_t to) const {
    distances[to] = distances[from];
    indices[to] = indices[from];
  }

  // With a better key, in a heap of this size.
  NORMOPS_HOST_DEVICE void Replace(int64_t hole, F distance, int64_t index, int64_t size) const {
    for (int64_t child = 2 * hole + 1; child < size; child = 2 * hole + 1) {
      const int64_t right = child + 1;
      if (right < size &&
          Before(distances[child], indices[child], distances[right], indices[right])) {
        child = right;
      }
      if (!Before(distance, index, distances[child], indices[child])) break;
      Move(child, hole);
      hole = child;
    }
    distances[hole] = distance;
    indices[hole] = index;
  }
};

// With few queries the keys are searched in several parts at once, each with heaps of its own. The
// first part's are the outputs.
template <class F>
struct NearestParts {
  NORMOPS_HOST_DEVICE Nearest<F> At(int64_t part, int64_t query) const {
    if (part == 0) {
      return {static_cast<F*>(args.distances) + query * args.k, args.indices + query * args.k,
              args.k};
    }
    const int64_t offset = ((part - 1) * args.x_rows + query) * args.k;
    return {spare_distances + offset, spare_indices + offset, args.k};
  }

  int64_t spare_size() const { return (parts - 1) * args.x_rows * args.k; }

  NeighborArgs args;
  int64_t parts;
  F* spare_distances = nullptr;
  int64_t* spare_indices = nullptr;
};

}  // namespace normops

#endif  // NORMOPS_CORE_NEAREST_H_
