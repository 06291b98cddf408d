// What tf_normops.build_info() reports. These are the library's only exported symbols.
#include "cc/cpu/backend.h"

#ifndef NORMOPS_CUDA_ARCHITECTURES
#define NORMOPS_CUDA_ARCHITECTURES ""
#endif

#pragma GCC visibility push(default)
extern "C" {

const char* tf_normops_tensorflow_version() { return NORMOPS_TF_VERSION; }
const char* tf_normops_cuda_architectures() { return NORMOPS_CUDA_ARCHITECTURES; }
const char* tf_normops_simd_target() { return normops::cpu::SimdTarget(); }

}  // extern "C"
#pragma GCC visibility pop
