load("//bazel:rules.bzl", "normops_library")

package(default_visibility = [
    "//cc:__subpackages__",
    "//tests:__subpackages__",
])

normops_library(
    name = "core",
    hdrs = [":headers"],
)

filegroup(
    name = "headers",
    srcs = glob(["*.h"]),
)
