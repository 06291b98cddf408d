load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "kernels",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    linkopts = ["-pthread"],
    visibility = [
        "//:__pkg__",
        "//cc/xla:__pkg__",
    ],
    deps = [
        "//cc:backends",
        "//cc/ops",
        "@tensorflow//:framework",
    ],
    alwayslink = True,
)
