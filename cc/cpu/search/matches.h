// What a search within a radius finds, which has no bound for each query.
#ifndef NORMOPS_CPU_SEARCH_MATCHES_H_
#define NORMOPS_CPU_SEARCH_MATCHES_H_

#include <algorithm>
#include <mutex>
#include <tuple>
#include <vector>

#include "cc/core/search_args.h"

namespace normops::cpu {

template <class F>
class Matches {
 public:
  struct Match {
    int64_t query;
    F distance;
    int64_t key;
  };
  struct TooMany {};

  explicit Matches(const WithinArgs& args) : args_(args) {}

  // As a distance, so that less is better.
  F radius() const { return (args_.by_product ? -1 : 1) * *static_cast<const F*>(args_.radius); }

  // Takes what one thread has found, and empties that. It throws TooMany past `max_pairs`.
  void Add(std::vector<Match>& found) {
    const std::lock_guard lock(mutex_);
    total_ += found.size();
    if (total_ > args_.max_pairs) throw TooMany();
    if (total_ <= args_.k) all_.insert(all_.end(), found.begin(), found.end());
    found.clear();
  }

  void Present() {
    *args_.total = total_ > args_.max_pairs ? args_.max_pairs + 1 : total_;
    std::fill_n(args_.row_lengths, args_.x_rows, 0);
    std::fill_n(static_cast<F*>(args_.distances), args_.k, 0);
    std::fill_n(args_.indices, args_.k, 0);
    if (total_ > std::min(args_.k, args_.max_pairs)) return;
    std::sort(all_.begin(), all_.end(), [](const Match& a, const Match& b) {
      return std::tie(a.query, a.distance, a.key) < std::tie(b.query, b.distance, b.key);
    });
    for (int64_t i = 0; i < total_; ++i) {
      ++args_.row_lengths[all_[i].query];
      static_cast<F*>(args_.distances)[i] = args_.by_product ? -all_[i].distance : all_[i].distance;
      args_.indices[i] = all_[i].key;
    }
  }

 private:
  const WithinArgs& args_;
  std::mutex mutex_;
  int64_t total_ = 0;
  std::vector<Match> all_;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_MATCHES_H_
