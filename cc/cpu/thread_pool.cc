#include "cc/cpu/thread_pool.h"

#include <algorithm>
#include <memory>
#include <thread>

namespace normops::cpu {

void RunWorkers(const ThreadPool& pool, int threads, int64_t tasks,
                const std::function<void(TaskQueue&)>& work) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  // A helper that wakes after the loop has ended finds no task, and so touches only `progress`.
  const auto progress = std::make_shared<Progress>();
  const auto take_part = [progress, tasks, work = &work] {
    TaskQueue queue(progress->claimed, tasks);
    if (queue.empty()) return;
    (*work)(queue);
    progress->finished.fetch_add(queue.finished(), std::memory_order_release);
  };
  for (int64_t helper = 1; helper < std::min<int64_t>(threads, tasks); ++helper) {
    pool.schedule(take_part);
  }
  take_part();
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
}

}  // namespace normops::cpu
