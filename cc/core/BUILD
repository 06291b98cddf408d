load("//bazel:rules.bzl", "normops_library")

normops_library(
    name = "core",
    hdrs = glob(["*.h"]),
    visibility = ["//cc:__subpackages__"],
)
