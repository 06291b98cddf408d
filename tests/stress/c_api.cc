// A C interface to cc/cpu, for ctypes.
#include <fenv.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cc/core/mining_args.h"
#include "cc/core/moment_args.h"
#include "cc/core/search_args.h"
#include "cc/core/softmax_args.h"
#include "cc/cpu/backend.h"
#include "tests/support/backend_api.h"

// As TensorFlow does. New threads inherit it.
static void FlushSubnormals(fenv_t mode) {
#ifdef __aarch64__
  mode.__fpcr |= 1 << 24;
#else
  mode.__mxcsr |= 0x8040;
#endif
  fesetenv(&mode);
}

// Counts the threads that have work at once. Each loop over pairs asks whether it is cancelled as
// it starts a task. That waits here until every thread has either come too or found nothing to do.
class RollCall {
 public:
  void Change(int running, int arrived) {
    const std::lock_guard lock(mutex_);
    running_ += running;
    arrived_ += arrived;
    if (count_ == 0 && arrived_ == running_) count_ = arrived_;
    changed_.notify_all();
  }
  int Wait() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::minutes(1), [&] { return count_ > 0; });
    return count_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int running_ = 1, arrived_ = 0, count_ = 0;
};

// If this is not null, the next call stops at its first loop over pairs, and counts threads into
// it.
static int* busy_threads = nullptr;

// Calls take one thread and many in turn, so each check's two runs must agree across that too.
template <class Args>
const char* RunBackend(const Args& args, void*, Allocate) {
  static int calls = 0;
  fenv_t mode;
  fegetenv(&mode);
  FlushSubnormals(mode);
  std::vector<std::thread> helpers;
  RollCall roll;
  normops::cpu::ThreadPool pool{++calls % 2 ? 1 : 37, [&](auto task) {
                                  roll.Change(1, 0);
                                  helpers.emplace_back([&roll, task] {
                                    task();
                                    roll.Change(-1, 0);
                                  });
                                }};
  if (busy_threads != nullptr) {
    pool.threads = normops::cpu::kManyThreads;
    pool.is_cancelled = [&] {
      roll.Change(0, 1);
      roll.Wait();
      return true;
    };
  }
  try {
    normops::cpu::Run(args, pool);
  } catch (const normops::cpu::Cancelled&) {
    *std::exchange(busy_threads, nullptr) = roll.Wait();
  }
  for (std::thread& helper : helpers) helper.join();
  fesetenv(&mode);
  return nullptr;
}

NORMOPS_ENTRY(layer_norm, LayerNormArgs)
NORMOPS_ENTRY(layer_norm_grad, LayerNormGradArgs)
NORMOPS_ENTRY(rms_norm, RmsNormArgs)
NORMOPS_ENTRY(rms_norm_grad, RmsNormGradArgs)
NORMOPS_ENTRY(group_norm, GroupNormArgs)
NORMOPS_ENTRY(group_norm_grad, GroupNormGradArgs)
NORMOPS_ENTRY(batch_moments, BatchMomentsArgs)
NORMOPS_ENTRY(batch_norm, BatchNormArgs)
NORMOPS_ENTRY(batch_norm_grad, BatchNormGradArgs)
NORMOPS_ENTRY(cross_entropy, CrossEntropyArgs)
NORMOPS_ENTRY(cross_entropy_grad, CrossEntropyGradArgs)
NORMOPS_ENTRY(mining, MiningArgs)
NORMOPS_ENTRY(mining_grad, MiningGradArgs)
NORMOPS_ENTRY(logsumexp, LogSumExpArgs)
NORMOPS_ENTRY(logsumexp_grad, LogSumExpGradArgs)
NORMOPS_ENTRY(search, SearchArgs)
NORMOPS_ENTRY(within, WithinArgs)
NORMOPS_ENTRY(encode, EncodeArgs)

extern "C" {

const char* count_threads_into(int* count) {
  busy_threads = count;
  return nullptr;
}

const char* device_allocate(void** data, size_t bytes) {
  return (*data = std::malloc(bytes)) ? nullptr : "out of memory";
}
const char* device_free(void* data) {
  std::free(data);
  return nullptr;
}
const char* device_copy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return nullptr;
}

}  // extern "C"
