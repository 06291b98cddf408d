#include "cc/kernels/interrupt.h"

#include <signal.h>

#include <future>

namespace normops {
namespace {

// A shorter op is not worth the system calls.
constexpr std::chrono::milliseconds kLongOp{10};

std::atomic<bool (*)()> would_raise{nullptr};
std::atomic<int64_t> signals{0};

std::mutex watchers_mutex;
int watchers = 0;
struct sigaction python_action;

void NoteSignal(int number) {
  python_action.sa_handler(number);
  ++signals;
}

void AddWatcher() {
  const std::lock_guard lock(watchers_mutex);
  struct sigaction action;
  if (watchers++ > 0 || sigaction(SIGINT, nullptr, &action) != 0) return;
  const auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN ||
      handler == NoteSignal)
    return;
  python_action = action;
  action.sa_handler = NoteSignal;
  sigaction(SIGINT, &action, nullptr);
}

void RemoveWatcher() {
  const std::lock_guard lock(watchers_mutex);
  struct sigaction action;
  if (--watchers > 0 || sigaction(SIGINT, nullptr, &action) != 0) return;
  // Unless the program has set another handler meanwhile.
  if (action.sa_handler == NoteSignal) sigaction(SIGINT, &python_action, nullptr);
}

}  // namespace

void StopOnInterrupt(bool (*callback)()) { would_raise = callback; }

InterruptWatch::~InterruptWatch() {
  if (watching_) RemoveWatcher();
}

bool InterruptWatch::Interrupted() {
  const auto ask_python = would_raise.load();
  if (ask_python == nullptr || std::chrono::steady_clock::now() - start_ < kLongOp) return false;
  std::call_once(began_, [&] {
    signals_seen_ = signals.load();
    AddWatcher();
    watching_ = true;
  });
  const int64_t count = signals;
  if (count != signals_seen_ && signals_seen_.exchange(count) != count) {
    // On a new thread: on the main one, Python would raise the interrupt inside the callback, and
    // lose it.
    if (std::async(std::launch::async, ask_python).get()) interrupted_ = true;
  }
  return interrupted_;
}

}  // namespace normops
