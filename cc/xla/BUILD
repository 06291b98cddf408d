load("//bazel:rules.bzl", "normops_library")

# TensorFlow 2.19's headers include two of LLVM's that its wheel lacks. They serve one class,
# TmaDescriptor, which our code never meets, so any types of those names will do.
normops_library(
    name = "stand_ins",
    hdrs = glob(["stand_ins/**"]),
    includes = ["stand_ins"],
)

normops_library(
    name = "xla",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//:__pkg__"],
    deps = [
        ":stand_ins",
        "//cc/kernels",
        "@tensorflow//:xla",
    ],
    alwayslink = True,
)
