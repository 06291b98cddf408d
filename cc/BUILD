load("//bazel:cuda.bzl", "if_cuda")
load("//bazel:rules.bzl", "shared_library")

# It includes no TensorFlow, and so serves every version.
shared_library(
    name = "libtf_normops_backends.so",
    linkopts = ["-Wl,-soname,libtf_normops_backends.so"],
    deps = ["//cc/cpu"] + if_cuda(["//cc/cuda"]),
)

cc_library(
    name = "backends",
    srcs = [":libtf_normops_backends.so"],
    visibility = [
        "//cc/kernels:__pkg__",
        "//cc/ops:__pkg__",
        "//tests/stress:__pkg__",
    ],
    deps = ["//cc/cpu:interface"] + if_cuda(["//cc/cuda:interface"]),
)
