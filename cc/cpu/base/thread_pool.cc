#include "cc/cpu/base/thread_pool.h"

#include <algorithm>
#include <cassert>
#include <exception>
#include <memory>
#include <new>
#include <thread>

namespace normops::cpu {

void TaskQueue::Claim() {
  for (; !empty(); ++drained_) {
    Range& range = ranges_[(own_ + drained_) % ranges_.size()];
    task_ = range.next.fetch_add(1, std::memory_order_relaxed);
    if (task_ < range.end) return;
  }
}

void RunWorkers(const ThreadPool& pool, int threads, int64_t tasks,
                const std::function<void(TaskQueue&)>& work) {
  assert(threads > 0 && tasks > 0);
  struct Progress {
    explicit Progress(int64_t workers) : ranges(workers) {}

    std::vector<TaskQueue::Range> ranges;
    std::atomic<int64_t> finished{0};
    std::atomic<bool> failed{false};
    std::exception_ptr first_failure;
  };
  const int64_t workers = std::min<int64_t>(threads, tasks);
  // A helper that wakes after the loop has ended finds no task, and so touches only `progress`.
  const auto progress = std::make_shared<Progress>(workers);
  for (int64_t i = 0; i < workers; ++i) {
    progress->ranges[i].next = FirstTask(i, workers, tasks);
    progress->ranges[i].end = FirstTask(i + 1, workers, tasks);
  }
  const auto take_part = [progress, work = &work](int64_t worker) {
    TaskQueue queue(progress->ranges, worker);
    if (queue.empty()) return;
    try {
      (*work)(queue);
    } catch (...) {
      if (!progress->failed.exchange(true)) progress->first_failure = std::current_exception();
      while (!queue.empty()) queue.pop();
    }
    progress->finished.fetch_add(queue.finished(), std::memory_order_release);
  };
  try {
    for (int64_t i = 1; i < workers; ++i) pool.schedule([take_part, i] { take_part(i); });
  } catch (const std::bad_alloc&) {
    // Leaving now would pull `work` from under the helpers so far. The loop needs no more of them.
  }
  take_part(0);
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
  if (progress->failed) std::rethrow_exception(progress->first_failure);
}

}  // namespace normops::cpu
