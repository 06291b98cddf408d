// For tests of the paths that change only the speed: how often each ran, and a way to force one.
#ifndef NORMOPS_CPU_BASE_COUNTERS_H_
#define NORMOPS_CPU_BASE_COUNTERS_H_

#include <atomic>
#include <cstdint>

namespace normops::cpu {

inline std::atomic<int64_t> streamed_tasks{0};  // that stored their outputs past the cache
inline std::atomic<int64_t> screened_tasks{0};  // of a search, in which int8 codes ruled keys out

// Whether every block of keys that can have codes goes through the screen, even where it is slower.
inline std::atomic<bool> screen_is_forced{false};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_COUNTERS_H_
