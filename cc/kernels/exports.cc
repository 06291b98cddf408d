// The thin library's only exported symbols, which Python calls through ctypes.
#include "cc/kernels/interrupt.h"

#ifndef NORMOPS_CUDA_ARCHITECTURES
#define NORMOPS_CUDA_ARCHITECTURES ""
#endif

extern "C" {

const char* tf_normops_tensorflow_version() { return NORMOPS_TF_VERSION; }
const char* tf_normops_cuda_architectures() { return NORMOPS_CUDA_ARCHITECTURES; }

void tf_normops_stop_on_interrupt(bool (*would_raise)()) { normops::StopOnInterrupt(would_raise); }

}  // extern "C"
