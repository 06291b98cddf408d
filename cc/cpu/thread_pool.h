// Parallel loops on a borrowed thread pool.
#ifndef NORMOPS_CPU_THREAD_POOL_H_
#define NORMOPS_CPU_THREAD_POOL_H_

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
class TaskQueue {
 public:
  TaskQueue(std::atomic<int64_t>& next, int64_t tasks) : next_(next), tasks_(tasks) { Claim(); }

  bool empty() const { return task_ >= tasks_; }
  int64_t front() const { return task_; }
  void pop() {
    ++finished_;
    Claim();
  }
  int64_t finished() const { return finished_; }

 private:
  void Claim() { task_ = next_.fetch_add(1, std::memory_order_relaxed); }

  std::atomic<int64_t>& next_;
  const int64_t tasks_;
  int64_t task_, finished_ = 0;
};

// Runs `work` on up to `threads` threads, the caller among them; each must drain its queue.
//
// The caller waits only for tasks that have begun, never for a helper to wake. So a short loop does
// not pay for the wake-up, and a loop started from inside the pool cannot deadlock.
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
