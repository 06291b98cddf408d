load("//bazel:rules.bzl", "normops_library")

package(default_visibility = [
    "//cc:__subpackages__",
    "//tests/cuda:__pkg__",
])

normops_library(
    name = "core",
    hdrs = [":headers"],
)

filegroup(
    name = "headers",
    srcs = glob(["*.h"]),
)
