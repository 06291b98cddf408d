load("//bazel:rules.bzl", "shared_library")

# The thin library: all that includes TensorFlow, and so fits one minor version of it.
shared_library(
    name = "libtf_normops.so",
    linkopts = ["-Wl,-rpath,$$ORIGIN"],
    deps = [
        "//cc/kernels",
        "//cc/xla",
    ],
)
