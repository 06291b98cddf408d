// The keys whose sketches promise most, for each of a block of queries.
//
// A search rules out little, and measures many keys that will not stay, until it has met some good
// ones. So it first measures these, and starts from the distance that they reach.
#ifndef NORMOPS_CPU_SEARCH_NOMINEES_H_
#define NORMOPS_CPU_SEARCH_NOMINEES_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "cc/cpu/base/partition.h"
#include "cc/cpu/base/scratch.h"

namespace normops::cpu {

// The keys are dealt to a query's *places* in rounds, and each place keeps its best one. That needs
// no branch. With three places for each key that is wanted, few good keys lose to a better one.
struct Nominees {
  static constexpr float kNone = -std::numeric_limits<float>::infinity();

  void Reset(int64_t queries, int64_t wanted) {
    for (place_bits = 0; places() < std::max(3 * wanted, kMaxLanes);) ++place_bits;
    scores.assign(queries * places(), kNone);
    rounds.assign(queries * places(), 0);
  }

  int64_t places() const { return int64_t{1} << place_bits; }
  int64_t PlaceOf(int64_t query, int64_t key) const {
    return (query << place_bits) + (key & (places() - 1));
  }

  // Sets `keys` to those of a query, the best first.
  void List(int64_t query, std::vector<int64_t>& keys) const {
    keys.clear();
    for (int64_t place = 0; place < places(); ++place) {
      const int64_t i = PlaceOf(query, place);
      if (scores[i] > kNone) keys.push_back((int64_t{rounds[i]} << place_bits) + place);
    }
    std::sort(keys.begin(), keys.end(), [&](int64_t first, int64_t second) {
      return scores[PlaceOf(query, first)] > scores[PlaceOf(query, second)];
    });
  }

  int place_bits = 0;
  Scratch<float> scores;
  Scratch<int32_t> rounds;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_NOMINEES_H_
