load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "ops",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//cc/kernels:__pkg__"],
    deps = [
        "//cc:backends",
        "//cc/core",
        "@tensorflow//:framework",
    ],
    alwayslink = True,
)
