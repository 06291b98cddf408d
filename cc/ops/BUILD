load("//bazel:cuda.bzl", "if_cuda")
load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "ops",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//cc/kernels:__pkg__"],
    # CUDA comes first on the link line: libtensorflow_framework exports stubs of its runtime.
    deps = if_cuda(["//cc/cuda"]) + [
        "//cc/core",
        "//cc/cpu",
        "@tensorflow//:framework",
    ],
    alwayslink = True,
)
