// For tests of the paths that change only the speed: how often each ran, and a way to force one.
#ifndef NORMOPS_CPU_BASE_COUNTERS_H_
#define NORMOPS_CPU_BASE_COUNTERS_H_

#include <atomic>
#include <cstdint>

namespace normops::cpu {

inline std::atomic<int64_t> streamed_tasks{0};  // that stored their outputs past the cache
inline std::atomic<int64_t> screened_tasks{0};  // of a search, in which int8 codes ruled keys out
inline std::atomic<int64_t> sketched_tasks{0};  // in which sketches did so before the codes
inline std::atomic<int64_t> selected_searches{0};  // that copied the few keys which pass a filter
inline std::atomic<int64_t> deep_searches{0};      // that sorted whole rows
inline std::atomic<int64_t> bfloat16_sweeps{0};    // of a softmax, by the bfloat16 dot instruction
// The runs of a cross-entropy or a mining loss, with the gradients of its points and without.
inline std::atomic<int64_t> gradient_sweeps{0}, value_sweeps{0};

// Whether every block of keys that can have codes goes through the screen, even where it is slower.
inline std::atomic<bool> screen_is_forced{false};

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_COUNTERS_H_
