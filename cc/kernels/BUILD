load("//bazel:cuda.bzl", "if_cuda")
load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "devices",
    hdrs = ["devices.h"],
    visibility = ["//cc/xla:__pkg__"],
    # CUDA comes first on the link line: libtensorflow_framework exports stubs of its runtime.
    deps = if_cuda(["//cc/cuda"]) + [
        "//cc/cpu",
        "@tensorflow//:framework",
    ],
)

normops_library(
    name = "kernels",
    srcs = glob(["*.cc"]),
    visibility = ["//:__pkg__"],
    deps = [
        ":devices",
        "//cc/ops",
        "@tensorflow//:framework",
    ],
    alwayslink = True,
)
