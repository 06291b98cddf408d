// A C interface to cc/cpu, for ctypes.
#include <fenv.h>

#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "cc/core/logsumexp_args.h"
#include "cc/core/mining_args.h"
#include "cc/core/search_args.h"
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

// Calls take one thread and seven in turn, so each check's two runs must agree across that too.
template <class Args>
const char* RunBackend(const Args& args, void*, Allocate) {
  static int calls = 0;
  fenv_t mode;
  fegetenv(&mode);
  FlushSubnormals(mode);
  std::vector<std::thread> helpers;
  normops::cpu::Run(args, {++calls % 2 ? 1 : 7, [&](auto task) { helpers.emplace_back(task); }});
  for (std::thread& helper : helpers) helper.join();
  fesetenv(&mode);
  return nullptr;
}

NORMOPS_ENTRY(mining, MiningArgs)
NORMOPS_ENTRY(mining_grad, MiningGradArgs)
NORMOPS_ENTRY(logsumexp, LogSumExpArgs)
NORMOPS_ENTRY(logsumexp_grad, LogSumExpGradArgs)
NORMOPS_ENTRY(search, SearchArgs)
NORMOPS_ENTRY(encode, EncodeArgs)

extern "C" {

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
