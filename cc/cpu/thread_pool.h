// Parallel loops on a borrowed thread pool.
#ifndef NORMOPS_CPU_THREAD_POOL_H_
#define NORMOPS_CPU_THREAD_POOL_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace normops::cpu {

// TensorFlow's intra-op pool, or XLA's.
struct ThreadPool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

// One thread's view of the tasks of a parallel loop.
//
// It claims a share of what is left at a time. So threads mostly work far apart, on long runs of
// memory and on huge pages of their own, and still finish together.
class TaskQueue {
 public:
  TaskQueue(std::atomic<int64_t>& next, int64_t tasks, int threads)
      : next_(next), tasks_(tasks), threads_(threads) {
    Claim();
  }

  bool empty() const { return task_ >= tasks_; }
  int64_t front() const { return task_; }
  void pop() {
    ++finished_;
    if (++task_ == end_) Claim();
  }
  int64_t finished() const { return finished_; }

 private:
  void Claim() {
    const int64_t left = tasks_ - next_.load(std::memory_order_relaxed);
    const int64_t share = std::max<int64_t>(left / (2 * threads_), 1);
    task_ = next_.fetch_add(share, std::memory_order_relaxed);
    end_ = task_ + share;
  }

  std::atomic<int64_t>& next_;
  const int64_t tasks_, threads_;
  int64_t task_, end_, finished_ = 0;
};

// Runs `work` on up to `threads` threads, the caller among them; each must drain its queue.
//
// The caller waits only for tasks that have begun, never for a helper to wake. So a short loop does
// not pay for the wake-up, and a loop started from inside the pool cannot deadlock.
// If any thread throws std::bad_alloc, so does the caller, once all have stopped.
void RunWorkers(const ThreadPool& pool, int threads, int64_t tasks,
                const std::function<void(TaskQueue&)>& work);

// For tasks that keep nothing from one to the next.
template <class Task>
void ParallelFor(const ThreadPool& pool, int threads, int64_t tasks, const Task& task) {
  RunWorkers(pool, threads, tasks, [&](TaskQueue& queue) {
    for (; !queue.empty(); queue.pop()) task(queue.front());
  });
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_THREAD_POOL_H_
