// CUDA's execution model on one host thread: each thread of a block is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does a thread within a warp. That
// is the schedule least kind to a missing barrier, and reversing it then changes the result.
#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

// Saves the x86-64 callee-saved registers, and goes on from another stack. swapcontext would make
// a system call each time.
extern "C" void SwitchStacks(void** save, void* load);
asm(R"(
  .pushsection .text
SwitchStacks:
  .irp r, rbx, rbp, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbp, rbx
  pop %\r
  .endr
  ret
  .popsection
)");

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Settings settings = {0, 4, 0x7fffffff, 1024, 0};

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackWords = 16 << 10;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* stack_pointer;
  State state;
  int line;  // where it waits
  uint64_t offered, received;
  int distance;
};

Fiber fibers[kMaxThreads];
alignas(16) void* stacks[kMaxThreads][kStackWords];
void* scheduler;
const std::function<void()>* running_kernel;

uint64_t Wait(State state, int line, uint64_t offered) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.line = line;
  fiber.offered = offered;
  SwitchStacks(&fiber.stack_pointer, scheduler);
  return fiber.received;
}

void FiberMain() {
  (*running_kernel)();
  Wait(State::kDone, 0, 0);
}

unsigned Ordered(unsigned i, unsigned count) { return settings.reversed ? count - 1 - i : i; }

bool Together(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.state == first->state && fiber.line == first->line;
  });
}

// Runs a warp to its next barrier or its end.
bool RunWarp(unsigned first) {
  Fiber* const warp = fibers + first;
  while (true) {
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + Ordered(i, kWarp);
      SwitchStacks(&scheduler, fibers[threadIdx.x].stack_pointer);
    }
    if (!Together(warp, kWarp)) return false;
    if (warp->state != State::kAtShuffle) return true;
    for (unsigned i = 0; i < kWarp; ++i) warp[i].received = warp[i ^ warp[i].distance].offered;
  }
}

bool RunBlock() {
  const unsigned threads = blockDim.x, warps = threads / kWarp;
  for (unsigned i = 0; i < threads; ++i) {
    // Six registers to pop, the address to return to, and a word that keeps the stack aligned.
    void** const top = stacks[i] + kStackWords - 8;
    top[6] = reinterpret_cast<void*>(FiberMain);
    fibers[i] = {top, State::kReady, 0, 0, 0, 0};
  }
  while (true) {
    bool converged = true;
    for (unsigned i = 0; i < warps && converged; ++i)
      converged = RunWarp(Ordered(i, warps) * kWarp);
    if (!converged || !Together(fibers, threads)) {
      ASAN_UNPOISON_MEMORY_REGION(stacks, threads * sizeof stacks[0]);  // of the abandoned frames
      return false;
    }
    if (fibers->state == State::kDone) return true;
    const bool any =
        std::any_of(fibers, fibers + threads, [](const Fiber& f) { return f.offered; });
    for (unsigned i = 0; i < threads; ++i) fibers[i].received = any;
  }
}

}  // namespace

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  ++settings.launches;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || int64_t{gridDim.x} > settings.max_blocks || blockDim.x == 0 ||
      int64_t{blockDim.x} > settings.max_threads || blockDim.x % kWarp != 0) {
    return cudaErrorInvalidConfiguration;
  }
  running_kernel = &kernel;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = Ordered(i, gridDim.x);
    if (!RunBlock()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

uint64_t ShuffleXor(uint64_t bits, int distance, int line) {
  fibers[threadIdx.x].distance = distance;
  return Wait(State::kAtShuffle, line, bits);
}

}  // namespace emulator

int __syncthreads_or(int predicate, int line) {
  return emulator::Wait(emulator::State::kAtBarrier, line, predicate != 0);
}

extern "C" emulator::Settings* emulator_settings() { return &emulator::settings; }
