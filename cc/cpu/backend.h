// The CPU back end. Each call runs on the best SIMD target of this machine and returns when done.
//
// The calling thread and the pool's must agree on flushing subnormals, or the bits would depend on
// which of them took a task. A call throws std::bad_alloc if it cannot get its working memory.
#ifndef NORMOPS_CPU_BACKEND_H_
#define NORMOPS_CPU_BACKEND_H_

#include "cc/core/args.h"
#include "cc/cpu/thread_pool.h"

namespace normops::cpu {

void Run(const NormalizeArgs& args, const ThreadPool& pool);
void Run(const NormalizeGradArgs& args, const ThreadPool& pool);
void Run(const DistanceArgs& args, const ThreadPool& pool);
void Run(const DistanceGradArgs& args, const ThreadPool& pool);
void Run(const CosineArgs& args, const ThreadPool& pool);
void Run(const CosineGradArgs& args, const ThreadPool& pool);
void Run(const PairwiseArgs& args, const ThreadPool& pool);
void Run(const PullArgs& args, const ThreadPool& pool);
void Run(const NeighborArgs& args, const ThreadPool& pool);

// Highway's name for the target that Run uses, such as "AVX2".
const char* SimdTarget();

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BACKEND_H_
