// What the thin library says of its build. Python asks through ctypes.

#ifndef NORMOPS_CUDA_ARCHITECTURES
#define NORMOPS_CUDA_ARCHITECTURES ""
#endif

extern "C" {

const char* tf_normops_tensorflow_version() { return NORMOPS_TF_VERSION; }
const char* tf_normops_cuda_architectures() { return NORMOPS_CUDA_ARCHITECTURES; }

}  // extern "C"
