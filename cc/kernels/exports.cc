// The library's only exported symbols, which Python calls through ctypes.
#include "cc/cpu/backend.h"
#include "cc/cpu/base/counters.h"
#include "cc/kernels/interrupt.h"

#ifndef NORMOPS_CUDA_ARCHITECTURES
#define NORMOPS_CUDA_ARCHITECTURES ""
#endif

#pragma GCC visibility push(default)
extern "C" {

const char* tf_normops_tensorflow_version() { return NORMOPS_TF_VERSION; }
const char* tf_normops_cuda_architectures() { return NORMOPS_CUDA_ARCHITECTURES; }
const char* tf_normops_simd_target() { return normops::cpu::SimdTarget(); }

void tf_normops_stop_on_interrupt(bool (*would_raise)()) { normops::StopOnInterrupt(would_raise); }

int64_t tf_normops_streamed_tasks() { return normops::cpu::streamed_tasks; }
int64_t tf_normops_screened_tasks() { return normops::cpu::screened_tasks; }

}  // extern "C"
#pragma GCC visibility pop
