#include "cc/cpu/thread_pool.h"

#include <algorithm>
#include <memory>
#include <new>
#include <thread>

namespace normops::cpu {

void RunWorkers(const ThreadPool& pool, int threads, int64_t tasks,
                const std::function<void(TaskQueue&)>& work) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
    std::atomic<bool> out_of_memory{false};
  };
  // A helper that wakes after the loop has ended finds no task, and so touches only `progress`.
  const auto progress = std::make_shared<Progress>();
  const auto take_part = [progress, tasks, threads, work = &work] {
    TaskQueue queue(progress->claimed, tasks, threads);
    if (queue.empty()) return;
    try {
      (*work)(queue);
    } catch (const std::bad_alloc&) {
      progress->out_of_memory = true;
      while (!queue.empty()) queue.pop();
    }
    progress->finished.fetch_add(queue.finished(), std::memory_order_release);
  };
  try {
    for (int64_t helper = 1; helper < std::min<int64_t>(threads, tasks); ++helper) {
      pool.schedule(take_part);
    }
  } catch (const std::bad_alloc&) {
    // Leaving now would pull `work` from under the helpers so far. The loop needs no more of them.
  }
  take_part();
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

}  // namespace normops::cpu
