load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "xla",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        "//cc/kernels",
        "@tensorflow//:xla",
    ],
    alwayslink = True,
)
