// The CPU back end. Each call runs on the best SIMD target of this machine and returns when done.
//
// The calling thread and the pool's must agree on flushing subnormals, or the bits would depend on
// which of them took a task. A call throws std::bad_alloc if it cannot get its working memory.
#ifndef NORMOPS_CPU_BACKEND_H_
#define NORMOPS_CPU_BACKEND_H_

#include "cc/cpu/base/thread_pool.h"

namespace normops::cpu {

// Each op's source file defines this for its own arguments.
template <class Args>
void Run(const Args& args, const ThreadPool& pool);

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BACKEND_H_
