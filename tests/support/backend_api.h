// The ops of a back end as C functions, which binding.py calls. Each returns an error or null.
// Whoever includes this defines RunBackend, and the device_ functions on memory.
#ifndef NORMOPS_TESTS_SUPPORT_BACKEND_API_H_
#define NORMOPS_TESTS_SUPPORT_BACKEND_API_H_

#include "cc/core/pair_args.h"
#include "cc/core/vector_args.h"

using Allocate = void* (*)(int64_t);

template <class Args>
const char* RunBackend(const Args& args, void* stream, Allocate allocate);

#define NORMOPS_ENTRY(name, Args)                                                           \
  extern "C" const char* name(const normops::Args* args, void* stream, Allocate allocate) { \
    return RunBackend(*args, stream, allocate);                                             \
  }

NORMOPS_ENTRY(normalize, NormalizeArgs)
NORMOPS_ENTRY(normalize_grad, NormalizeGradArgs)
NORMOPS_ENTRY(distance, DistanceArgs)
NORMOPS_ENTRY(distance_grad, DistanceGradArgs)
NORMOPS_ENTRY(cosine, CosineArgs)
NORMOPS_ENTRY(cosine_grad, CosineGradArgs)
NORMOPS_ENTRY(pairwise, PairwiseArgs)
NORMOPS_ENTRY(pull, PullArgs)
NORMOPS_ENTRY(neighbors, NeighborArgs)

#endif  // NORMOPS_TESTS_SUPPORT_BACKEND_API_H_
