load("//bazel:cuda.bzl", "if_cuda")
load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "xla",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = if_cuda(["//cc/cuda"]) + [
        "//cc/cpu",
        "//cc/ops",
        "@tensorflow//:xla",
    ],
    alwayslink = True,
)
