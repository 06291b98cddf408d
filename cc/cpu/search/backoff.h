// When to try a shortcut that pays on most data.
#ifndef NORMOPS_CPU_SEARCH_BACKOFF_H_
#define NORMOPS_CPU_SEARCH_BACKOFF_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/base/counters.h"

namespace normops::cpu {

// While the heaps fill, and on data that defeats the shortcut, it is tried less and less often.
class Backoff {
 public:
  explicit Backoff(int64_t first_pause) : pause_(first_pause) {}

  // Returns whether `shortcut` was called and has returned true.
  template <class Shortcut>
  bool Try(Shortcut shortcut) {
    if (pause_-- > 0 && !screen_is_forced) return false;
    if (shortcut()) {
      pause_ = 0;
      next_pause_ = 1;
      has_paid_ = true;
      return true;
    }
    pause_ = next_pause_;
    next_pause_ = std::min(next_pause_ + next_pause_ / 2 + 1, kLongestPause);
    return false;
  }

  bool has_paid() const { return has_paid_; }

 private:
  static constexpr int64_t kLongestPause = 32;

  int64_t pause_, next_pause_ = 1;
  bool has_paid_ = false;
};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_SEARCH_BACKOFF_H_
