// Parallel loops on a borrowed thread pool.
#ifndef NORMOPS_CPU_BASE_THREAD_POOL_H_
#define NORMOPS_CPU_BASE_THREAD_POOL_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace normops::cpu {

struct Cancelled {};

// TensorFlow's intra-op pool, or XLA's.
struct ThreadPool {
  // For a loop that may run long to call now and then, from any thread.
  void ThrowIfCancelled() const {
    if (is_cancelled && is_cancelled()) throw Cancelled();
  }

  int threads;
  std::function<void(std::function<void()>)> schedule;
  std::function<bool()> is_cancelled = nullptr;
};

// Where the order of a sum fixes how it is cut into tasks, a large one is cut for so many threads.
inline constexpr int64_t kManyThreads = 32;

// As many as are worth waking for a pass over so many elements.
inline int ThreadsForElements(int64_t elements, int pool_threads) {
  return std::clamp<int64_t>(elements / (32 << 10), 1, pool_threads);
}

// As many as are worth waking for so many pairs of points.
inline int ThreadsForPairs(double pairs, int64_t length, const ThreadPool& pool) {
  return std::clamp<double>(pairs * (length + 8) / (256 << 10), 1, pool.threads);
}

// Where a worker's own range begins.
inline int64_t FirstTask(int64_t worker, int64_t workers, int64_t tasks) {
  return tasks * worker / workers;
}

// One thread's view of the tasks of a parallel loop.
//
// Each thread begins on a range of its own, and then helps with the others. So threads work far
// apart, on long runs of memory, and the caller meets the same part of a tensor in every op, which
// may still be in its cache.
class TaskQueue {
 public:
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  TaskQueue(std::vector<Range>& ranges, size_t own) : ranges_(ranges), own_(own) { Claim(); }

  bool empty() const { return drained_ == ranges_.size(); }
  int64_t front() const { return task_; }
  void pop() {
    ++finished_;
    Claim();
  }
  int64_t finished() const { return finished_; }

 private:
  void Claim();

  std::vector<Range>& ranges_;
  const size_t own_;
  size_t drained_ = 0;
  int64_t task_ = 0, finished_ = 0;
};

// Runs `work` on up to `threads` threads, the caller among them; each must drain its queue.
//
// The caller waits only for tasks that have begun, never for a helper to wake. So a short loop does
// not pay for the wake-up, and a loop started from inside the pool cannot deadlock.
// If any thread throws, so does the caller, once all have stopped.
void RunWorkers(const ThreadPool& pool, int threads, int64_t tasks,
                const std::function<void(TaskQueue&)>& work);

// For tasks that keep nothing from one to the next.
template <class Task>
void ParallelFor(const ThreadPool& pool, int threads, int64_t tasks, const Task& task) {
  RunWorkers(pool, threads, tasks, [&](TaskQueue& queue) {
    for (; !queue.empty(); queue.pop()) task(queue.front());
  });
}

// For a second pass. Each thread begins at the end of its range, which may still be in its cache.
template <class Task>
void ParallelForBackwards(const ThreadPool& pool, int threads, int64_t tasks, const Task& task) {
  const int64_t workers = std::min<int64_t>(threads, tasks);
  ParallelFor(pool, threads, tasks, [&](int64_t i) {
    const int64_t worker = ((i + 1) * workers - 1) / tasks;
    task(FirstTask(worker, workers, tasks) + FirstTask(worker + 1, workers, tasks) - 1 - i);
  });
}

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_BASE_THREAD_POOL_H_
