// How often a path ran that changes only the speed. Nothing else could tell a test that it did.
#ifndef NORMOPS_CPU_BASE_COUNTERS_H_
#define NORMOPS_CPU_BASE_COUNTERS_H_

#include <atomic>
#include <cstdint>

namespace normops::cpu {

inline std::atomic<int64_t> streamed_tasks{0};  // that stored their outputs past the cache
inline std::atomic<int64_t> screened_tasks{0};  // of a search, in which int8 codes ruled keys out

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_COUNTERS_H_
