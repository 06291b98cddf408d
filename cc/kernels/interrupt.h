// Lets Ctrl-C stop a long op.
//
// Python's own handler only sets a flag, which it reads once TensorFlow has returned. So while an
// op runs long, a handler of ours stands in front of Python's: it notes the signal and passes it
// on.
#ifndef NORMOPS_KERNELS_INTERRUPT_H_
#define NORMOPS_KERNELS_INTERRUPT_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

namespace normops {

// Until this is called, no handler is touched. After a signal, would_raise() says whether Python is
// about to raise KeyboardInterrupt; a program that handles the signal itself gets its result.
void StopOnInterrupt(bool (*would_raise)());

// Lives as long as one run of an op.
class InterruptWatch {
 public:
  ~InterruptWatch();

  // To be called now and then, from any thread.
  bool Interrupted();

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::once_flag began_;
  bool watching_ = false;
  std::atomic<int64_t> signals_seen_{0};
  std::atomic<bool> interrupted_{false};
};

}  // namespace normops

#endif  // NORMOPS_KERNELS_INTERRUPT_H_
